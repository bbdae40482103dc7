//! Watches a lane's source, and takes the looks that the state asks for. That is for a policy that wants to hear of changes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use nodeferry_base::jittered;
use nodeferry_base::{Error, Result};
use nodeferry_cluster::node::NodeError;
use nodeferry_sync::{Change, Touched, Watcher};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::Job;
use super::lane::Lane;
use crate::event::Event;
use crate::paths::Paths;
use crate::state::LaneState;
use crate::state::looks::Look;
use crate::state::queue::backoff;

/// Between two looks, so that a writer that never pauses does not keep both ends scanning.
const REST: Duration = Duration::from_millis(15);
const BUCKET_POLL: Duration = Duration::from_secs(10);

impl Job {
    /// Starts or stops watching a lane's source.
    pub(super) fn set_following(self: &Arc<Self>, lane: &Arc<Lane>, wanted: bool) {
        let mut following = lane.following.lock();
        self.update(|state, now| state.set_followed(lane.key, wanted, now));
        if !wanted {
            *following = None;
        } else if following.is_none() {
            let stop = lane.stop.child_token();
            *following = Some(stop.clone().drop_guard());
            let following = Arc::clone(self).follow(Arc::clone(lane));
            tokio::spawn(stop.run_until_cancelled_owned(following).in_current_span());
        }
    }

    async fn follow(self: Arc<Self>, lane: Arc<Lane>) {
        let mut failures = 0u32;
        loop {
            let Err(error) = self.watch(&lane).await;
            let is_first = self.update(|state, now| state.look_failed(lane.key, &error, now));
            failures = if is_first {
                1
            } else {
                failures.saturating_add(1)
            };
            // Where only tar works nothing can be watched, so the backoff serves as a timer.
            let is_polled = NodeError::unfit(&error).is_some();
            if is_polled {
                self.update(|state, _| state.request_everything(lane.key));
            }
            // Report only the fifth failure in a row: a terminated node fails a few times while it is still listed.
            if failures == 5 {
                let job = self.plan.name();
                let error = format!("cannot follow it: {error}. Still trying");
                if is_polled {
                    tracing::warn!("{job}: {}: {error}", lane.id);
                } else {
                    self.report(Event::PassFailed {
                        job: job.to_owned(),
                        lane: lane.id.clone(),
                        error,
                    });
                }
            }
            sleep(jittered(backoff(failures))).await;
        }
    }

    async fn watch(self: &Arc<Self>, lane: &Arc<Lane>) -> Result<Infallible> {
        let watcher = lane.link.watch(self.plan.options.excludes.clone()).await?;
        let mut listener = watcher
            .map(|watcher| Listener::start(watcher, Arc::clone(self), Arc::clone(lane)))
            .transpose()?;
        let touch_everything =
            || self.update(|state, now| state.touched(lane.key, Paths::All, Vec::new(), now));
        // A watcher asks for the first look itself, once nothing can slip past it.
        if listener.is_none() {
            touch_everything();
        }
        let mut reminders = Reminders::default();
        loop {
            if let Some(look) = self.update(|state, now| state.next_look(lane.key, now)) {
                self.look(lane, look).await?;
                sleep(REST).await;
            }
            let reminder = self
                .read(|state, _| reminders.next(state.lane(lane.key)))
                .filter(|_| self.plan.options.delete);
            let reminder = OptionFuture::from(reminder.map(sleep_until));
            let poll = OptionFuture::from(listener.is_none().then(|| sleep(BUCKET_POLL)));
            let ended = OptionFuture::from(listener.as_mut().map(|listener| &mut listener.ended));
            tokio::select! {
                () = lane.look_wanted.notified() => {}
                Some(()) = poll => touch_everything(),
                Some(()) = reminder => {
                    reminders.sent();
                    self.update(|state, _| state.remind_of_removals(lane.key));
                    // A bucket would otherwise not be listed for as long as reminders come more often.
                    if listener.is_none() {
                        touch_everything();
                    }
                }
                Some(error) = ended => return Err(error.unwrap_or_else(|_| Error::failure("the watcher ended"))),
            }
        }
    }

    pub(super) async fn look_at(&self, lane: &Lane, paths: Paths) -> Result<()> {
        self.look(lane, self.update(|state, now| state.look_at(paths, now)))
            .await
    }

    async fn look(&self, lane: &Lane, look: Look) -> Result<()> {
        let found = lane
            .link
            .outstanding(self.work_on(lane, look.paths.clone()))
            .await?;
        self.update(|state, now| state.looked(lane.key, look, found, now));
        Ok(())
    }
}

/// Tells the policy again of deletions that had to wait, once nothing else is outstanding.
#[derive(Default)]
struct Reminders {
    sent: u32,
    due: Option<Instant>,
}

impl Reminders {
    fn next(&mut self, lane: &LaneState) -> Option<Instant> {
        if !lane.outstanding().has_removals() {
            *self = Self::default();
            return None;
        }
        let due = *self
            .due
            .get_or_insert_with(|| Instant::now() + backoff(self.sent + 1));
        lane.outstanding()
            .has_only_removals_and_logs()
            .then_some(due)
    }

    fn sent(&mut self) {
        self.sent = self.sent.saturating_add(1).min(u32::MAX - 1);
        self.due = None;
    }
}

/// A thread that waits on a watcher, until this is dropped.
struct Listener {
    stop: Box<dyn Fn() + Send + Sync>,
    ended: oneshot::Receiver<Error>,
}

impl Listener {
    fn start(mut watcher: Watcher, job: Arc<Job>, lane: Arc<Lane>) -> Result<Self> {
        let (end, ended) = oneshot::channel();
        if lane.id.hop.is_from_nodes() {
            watcher.share(lane.seen.clone());
        }
        let stopper = watcher.stopper();
        let span = tracing::Span::current();
        let listen = move || {
            let error = loop {
                let (paths, files) = match watcher.next() {
                    Ok(Touched::Paths { paths, files }) => (
                        paths.into_iter().collect(),
                        files.iter().map(Change::copy).collect(),
                    ),
                    Ok(Touched::Everything) => (Paths::All, Vec::new()),
                    Err(error) => break error,
                };
                span.in_scope(|| {
                    job.update(|state, now| state.touched(lane.key, paths, files, now))
                });
            };
            _ = end.send(error.into());
        };
        let thread = std::thread::Builder::new()
            .name("listener".into())
            .spawn(listen);
        thread.map_err(|error| Error::failure(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            stop: Box::new(move || stopper.cancel()),
            ended,
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        (self.stop)();
    }
}
