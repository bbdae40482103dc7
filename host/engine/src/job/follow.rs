//! Keeps a lane's outstanding set true, for a policy that wants to hear of changes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use nodeferry_sync::{ChangeKind, Touched, Watcher};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::event::Event;
use super::lane::Lane;
use super::outstanding::Outstanding;
use super::paths::Paths;
use super::pilot::Mail;
use super::queue::backoff;
use super::running::Job;
use super::sightings::Sight;
use super::status::Time;
use crate::node::NodeError;
use crate::{Error, Result};

/// Between two looks, so that a writer that never pauses does not keep both ends scanning.
const REST: Duration = Duration::from_millis(15);
const BUCKET_POLL: Duration = Duration::from_secs(10);

impl Job {
    /// Starts or stops watching a lane's source.
    pub(super) fn set_following(self: &Arc<Self>, lane: &Arc<Lane>, wanted: bool) {
        let mut state = lane.state.lock();
        state.caught_up = state.complete_until();
        if !wanted {
            (state.following, state.look_failed) = (None, false);
        } else if state.following.is_none() {
            let stop = lane.stop.child_token();
            state.following = Some(stop.clone().drop_guard());
            (state.outstanding, state.is_surveyed) = Default::default();
            let following = Arc::clone(self).follow(Arc::clone(lane));
            tokio::spawn(stop.run_until_cancelled_owned(following).in_current_span());
        }
    }

    async fn follow(self: Arc<Self>, lane: Arc<Lane>) {
        let mut failures = 0u32;
        loop {
            let Err(error) = self.watch(&lane).await;
            let first = {
                let mut state = lane.state.lock();
                state.caught_up = state.complete_until();
                !std::mem::replace(&mut state.look_failed, true)
            };
            failures = if first { 1 } else { failures.saturating_add(1) };
            lane.state.lock().failed(&error);
            self.save_soon();
            // Where only tar works nothing can be watched, so the backoff serves as a timer.
            let is_polled = NodeError::unfit(&error).is_some();
            if is_polled {
                lane.bulk.ask_for_everything();
            }
            // Once is no news: a node that was terminated fails before it is seen to be gone.
            if failures == 5 {
                let (job, error) = (self.plan.name(), format!("cannot follow it: {error}. Still trying"));
                if is_polled {
                    tracing::warn!("{job}: {}: {error}", lane.id);
                } else {
                    self.report(Event::PassFailed { job: job.to_owned(), lane: lane.id.clone(), error });
                }
            }
            sleep(backoff(failures)).await;
        }
    }

    async fn watch(&self, lane: &Arc<Lane>) -> Result<Infallible> {
        let watcher = lane.link.watch(self.plan.options.excludes.clone()).await?;
        let mut listener = watcher.map(|watcher| Listener::start(watcher, Arc::clone(lane))).transpose()?;
        // A watcher asks for a look once nothing can slip past it, but says nothing of a missing folder.
        lane.state.lock().touched = Paths::All;
        let mut reminders = Reminders::default();
        loop {
            let (touched, mut paths) = {
                let mut state = lane.state.lock();
                (std::mem::take(&mut state.touched), std::mem::take(&mut state.to_recheck))
            };
            paths.add(touched.clone());
            if !paths.is_empty() {
                self.look(lane, paths, &touched).await?;
                sleep(REST).await;
            }
            let reminder = OptionFuture::from(
                self.plan.options.delete.then(|| reminders.next(lane)).flatten().map(sleep_until),
            );
            let poll = OptionFuture::from(listener.is_none().then(|| sleep(BUCKET_POLL)));
            let ended = OptionFuture::from(listener.as_mut().map(|listener| &mut listener.ended));
            tokio::select! {
                () = lane.look_wanted.notified() => {}
                Some(()) = poll => lane.state.lock().touched = Paths::All,
                Some(()) = reminder => {
                    reminders.sent();
                    self.announce(lane, Outstanding::retell_removals);
                    // A bucket would otherwise not be listed for as long as reminders come more often.
                    if listener.is_none() {
                        lane.state.lock().touched = Paths::All;
                    }
                }
                Some(error) = ended => return Err(error.unwrap_or_else(|_| Error::failure("the watcher ended"))),
            }
        }
    }

    /// Finds all that is outstanding on a lane. A failure shows in the lane's status.
    pub(super) async fn survey(&self, lane: &Arc<Lane>) {
        if let Err(error) = self.look(lane, Paths::All, &Paths::All).await {
            let mut state = lane.state.lock();
            state.look_failed = true;
            state.failed(&error);
        }
    }

    pub(super) async fn look(&self, lane: &Arc<Lane>, paths: Paths, touched: &Paths) -> Result<()> {
        let began = Time::now();
        let found = lane.link.outstanding(self.work_on(lane, paths.clone())).await?;
        {
            let mut state = lane.state.lock();
            state.source_missing = found.is_none();
            state.is_surveyed |= paths == Paths::All;
            state.look_failed = false;
            if paths == Paths::All && found.as_ref().is_none_or(Vec::is_empty) {
                state.caught_up = Some(began);
            }
        }
        // What a vanished source had not sent stays on record.
        if let Some(found) = found {
            self.source_was_found(lane);
            let present = found.iter().filter(|change| change.kind != ChangeKind::Removed);
            self.note_sighting(Sight::Look, lane, present.map(|change| &change.path));
            self.announce(lane, |outstanding| outstanding.update(&paths, found, touched));
        }
        self.save_soon();
        Ok(())
    }

    /// Changes a lane's outstanding set, and has the policy told of any news in it.
    pub(super) fn announce(&self, lane: &Arc<Lane>, change: impl FnOnce(&mut Outstanding)) {
        let mut state = lane.state.lock();
        let is_mailed = state.outstanding.has_untold();
        change(&mut state.outstanding);
        let is_news = !is_mailed && state.outstanding.has_untold();
        drop(state);
        if is_news {
            self.post(Mail::Changes(Arc::clone(lane)));
        }
    }
}

/// Tells the policy again of deletions that had to wait, once nothing else is outstanding.
#[derive(Default)]
struct Reminders {
    sent: u32,
    due: Option<Instant>,
}

impl Reminders {
    fn next(&mut self, lane: &Lane) -> Option<Instant> {
        let state = lane.state.lock();
        if !state.outstanding.has_removals() {
            *self = Self::default();
            return None;
        }
        let due = *self.due.get_or_insert_with(|| Instant::now() + backoff(self.sent + 1));
        state.outstanding.has_only_removals_and_logs().then_some(due)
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
    fn start(mut watcher: Watcher, lane: Arc<Lane>) -> Result<Self> {
        let (end, ended) = oneshot::channel();
        let stopper = watcher.stopper();
        let listen = move || {
            let error = loop {
                let touched = match watcher.next() {
                    Ok(Touched::Paths(paths)) => paths.into_iter().collect(),
                    Ok(Touched::Everything) => Paths::All,
                    Err(error) => break error,
                };
                lane.state.lock().touched.add(touched);
                lane.look_wanted.notify_one();
            };
            _ = end.send(error.into());
        };
        let thread = std::thread::Builder::new().name("listener".into()).spawn(listen);
        thread.map_err(|error| Error::failure(format!("cannot start a thread: {error}")))?;
        Ok(Self { stop: Box::new(move || stopper.cancel()), ended })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        (self.stop)();
    }
}
