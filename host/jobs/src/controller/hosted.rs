//! A cluster's jobs as a server runs them: changed by request and not by a file, and with no
//! socket, lock or thread of their own, since one process may hold thousands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::Cluster;
use nodeferry_cluster::checkpoints::Restored;
use nodeferry_runtime::Plugin;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use super::control::{Control, Listening};
use super::hint::Hint;
use super::{Controller, Source};
use crate::event::Event;
use crate::flush::{Flush, Flushed};
use crate::job::{Context, Mode};
use crate::status::JobStatus;

/// How often a tenant's cluster looks for nodes while it has none and expects none.
const IDLE_POLL: Duration = Duration::from_secs(15);
/// How long nodes are expected after a launch.
const EXPECTATION: Duration = Duration::from_secs(120);

/// The jobs run until this is dropped. Its holder must make one change at a time.
pub struct Hosted {
    pub(super) controller: Arc<Controller>,
    /// Whether it is a user's own and not a tenant's. Its jobs are then a part of that user's `flush`,
    /// `status` and `down`, and the config file's jobs and other processes' are a part of this one's.
    is_shared: bool,
    listening: Mutex<Option<Listening>>,
    launched: Arc<Notify>,
    _running: DropGuard,
}

impl Hosted {
    /// Runs no job yet. Everything ends at once if `halt` is cancelled.
    pub fn new(
        cluster: Arc<Cluster>,
        halt: &CancellationToken,
        events: impl Fn(Event) + Send + Sync + 'static,
    ) -> Self {
        let halt = halt.child_token();
        let launched = Arc::new(Notify::new());
        let is_shared = cluster.host().environment().tenant().is_none();
        let context = Context {
            cluster,
            mode: Mode::Watch,
            events: Box::new(events),
            halt: halt.clone(),
        };
        let controller = Controller::new(context, Source::Requests);
        let following = follow_nodes(Arc::clone(&controller), Arc::clone(&launched), is_shared);
        tokio::spawn(
            halt.clone()
                .run_until_cancelled_owned(following)
                .in_current_span(),
        );
        Self {
            controller,
            is_shared,
            listening: Mutex::default(),
            launched,
            _running: halt.drop_guard(),
        }
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.controller.context.cluster
    }

    /// Says that nodes are about to come, so that an idle cluster looks for them more often.
    pub fn expect_nodes(&self) {
        self.launched.notify_one();
    }

    pub fn runs(&self, job: &str) -> bool {
        self.controller.jobs.lock().contains_key(job)
    }

    /// The provider, and the policy of each job.
    pub fn plugins(&self) -> Vec<Plugin> {
        let versions = self
            .controller
            .entries()
            .into_iter()
            .filter_map(|entry| entry.version);
        let policies = versions.map(|version| version.policy.plugin().clone());
        [self.cluster().provider().plugin().clone()]
            .into_iter()
            .chain(policies)
            .collect()
    }

    pub(super) fn listen(&self) -> Result<()> {
        let mut listening = self.listening.lock();
        if self.is_shared && listening.is_none() {
            *listening = Some(Control::of(self.cluster())?.listen(&self.controller, false)?);
        }
        Ok(())
    }

    /// Stops a job at once, with no flush.
    pub fn stop(&self, name: &str) {
        self.controller.unstarted.lock().remove(name);
        let Some(entry) = self.controller.jobs.lock().remove(name) else {
            return;
        };
        entry.job.abort();
        self.cluster().amend(|config| _ = config.sync.remove(name));
        self.controller.announce(&entry.stopped());
    }

    /// Stops every job at once, whoever still holds this.
    pub fn halt(&self) {
        self.controller.context.halt.cancel();
    }

    /// Flushes only the jobs that were given to this.
    pub async fn flush_own(&self, flush: &Flush) -> Vec<Flushed> {
        self.controller.flush_or_fail(flush).await
    }

    pub async fn flush(&self, flush: &Flush) -> Result<Vec<Flushed>> {
        let config = self.cluster().config();
        let exists = |name| {
            config.sync.contains_key(name) || self.controller.unstarted.lock().contains_key(name)
        };
        if let Some(name) = flush.jobs.iter().flatten().find(|name| !exists(*name)) {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("cluster {} has no job {name}", config.cluster),
            ));
        }
        if !self.is_shared
            || flush
                .jobs
                .as_ref()
                .is_some_and(|jobs| jobs.iter().all(|job| self.runs(job)))
        {
            return Ok(self.flush_own(flush).await);
        }
        Control::of(self.cluster())?
            .flush(Some(self.cluster()), flush)
            .await
    }

    /// Restores for each job that has `restore` set.
    pub async fn restore(&self) -> Result<Vec<Restored>> {
        let is_all_here = self
            .cluster()
            .config()
            .sync
            .iter()
            .all(|(name, job)| !job.restore || self.runs(name));
        if !self.is_shared || is_all_here {
            return self.controller.restore().await;
        }
        Control::of(self.cluster())?.restore(self.cluster()).await
    }

    /// Asks each hop that nobody follows what it has outstanding.
    pub async fn status(&self) -> Result<Vec<JobStatus>> {
        if !self.is_shared {
            return Ok(self.controller.status().await);
        }
        let mut idle: BTreeMap<_, _> = self.cluster().config().sync.clone();
        idle.retain(|name, _| !self.runs(name));
        Control::of(self.cluster())?
            .status_of(Some(self.cluster()), Some(idle))
            .await
    }

    /// How the jobs that run here stand, from memory alone.
    pub fn known_status(&self) -> Vec<JobStatus> {
        self.controller.known_status()
    }

    /// Returns the jobs whose policies heard it.
    pub async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        match self.controller.hint(hint.clone()).await {
            Err(error) if self.is_shared && error.kind() == ErrorKind::Usage => {
                Control::of(self.cluster())?
                    .hint(hint)
                    .await
                    .map_err(|_| error)
            }
            heard => heard,
        }
    }
}

/// A user's other processes launch nodes unseen, so a shared cluster always expects some.
async fn follow_nodes(controller: Arc<Controller>, launched: Arc<Notify>, is_shared: bool) {
    let mut was_listed = true;
    let mut last_launch = None::<Instant>;
    loop {
        let expects_nodes =
            is_shared || last_launch.is_some_and(|time| time.elapsed() < EXPECTATION);
        if !expects_nodes
            && !controller.has_members().await
            && tokio::time::timeout(IDLE_POLL, launched.notified())
                .await
                .is_ok()
        {
            last_launch = Some(Instant::now());
        }
        was_listed = controller.poll_nodes(was_listed).await;
    }
}
