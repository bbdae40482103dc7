//! A cluster's jobs as a server runs them: changed by request and not by a file, and with no
//! socket, lock or thread of their own, since one process may hold thousands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_runtime::{Filter, Plugin, PluginSource};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use super::control::{Control, Listening};
use super::event::Event;
use super::flush::{Flush, Flushed};
use super::reload::{Outcome, Swap, provider_version};
use super::running::{Context, Mode};
use super::status::JobStatus;
use super::supervisor::{Hint, Source, Supervisor, Unstarted};
use super::update::{Rigour, Update};
use crate::config::JobConfig;
use crate::{Cluster, Config, Error, ErrorKind, Result, registry};

/// How often a tenant's cluster looks for nodes while it has none and expects none.
const IDLE_POLL: Duration = Duration::from_secs(15);
/// How long nodes are expected after a launch.
const EXPECTATION: Duration = Duration::from_secs(120);
/// Jobs that were replaced, and are in their last flush. No quota counts them.
const MOST_RETIRING: usize = 128;

/// The jobs run until this is dropped. Its holder must make one change at a time.
pub struct Hosted {
    supervisor: Arc<Supervisor>,
    /// Whether it is a user's own and not a tenant's. Its jobs are then a part of that user's `flush`,
    /// `status` and `down`, and the config file's jobs and other processes' are a part of this one's.
    is_shared: bool,
    listening: Mutex<Option<Listening>>,
    launched: Arc<Notify>,
    _running: DropGuard,
}

/// A change that has passed every check. Nothing has happened until it is applied.
#[must_use]
pub struct Change {
    supervisor: Arc<Supervisor>,
    config: Config,
    /// If the provider differs: a cluster that holds the new one, and when it began to load.
    provider: Option<(Arc<Cluster>, Instant)>,
    updates: Vec<Update>,
    /// Whether `config` stands for every job, those that could not start too.
    is_whole: bool,
}

impl Hosted {
    /// Runs no job yet. Everything ends at once if `halt` is cancelled.
    pub fn new(
        cluster: Arc<Cluster>,
        halt: &CancellationToken,
        events: impl Fn(Event) + Send + Sync + 'static,
    ) -> Self {
        let (halt, launched) = (halt.child_token(), Arc::new(Notify::new()));
        let is_shared = cluster.host().environment().tenant().is_none();
        let context = Context { cluster, mode: Mode::Watch, events: Box::new(events), halt: halt.clone() };
        let supervisor = Supervisor::new(context, Source::Requests);
        let following = follow_nodes(Arc::clone(&supervisor), Arc::clone(&launched), is_shared);
        tokio::spawn(halt.clone().run_until_cancelled_owned(following).in_current_span());
        Self { supervisor, is_shared, listening: Mutex::default(), launched, _running: halt.drop_guard() }
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.supervisor.context.cluster
    }

    /// Says that nodes are about to come, so that an idle cluster looks for them more often.
    pub fn expect_nodes(&self) {
        self.launched.notify_one();
    }

    pub fn runs(&self, job: &str) -> bool {
        self.supervisor.jobs.lock().contains_key(job)
    }

    /// The provider, and the policy of each job.
    pub fn plugins(&self) -> Vec<Plugin> {
        let versions = self.supervisor.entries().into_iter().filter_map(|entry| entry.version);
        let policies = versions.map(|version| version.policy.plugin().clone());
        [self.cluster().provider().plugin().clone()].into_iter().chain(policies).collect()
    }

    /// Starts jobs again, even one whose policy keeps failing. One that cannot start holds up no
    /// other: its status says why, and so does every flush. Returns the reasons that are new.
    pub async fn resume(&self, jobs: Vec<(String, Result<JobConfig>)>) -> Vec<(String, Error)> {
        let mut change = self.change_to(Config::clone(&self.cluster().config()));
        let mut news = Vec::new();
        for (name, job) in jobs {
            let checked = match &job {
                Ok(job) => self.supervisor.check_update(&name, job, &change.config, Rigour::Resuming).await,
                Err(error) => Err(error.clone()),
            };
            match checked {
                Ok(update) => {
                    change.updates.push(update);
                    change.config.sync.extend(job.map(|job| (name, job)));
                }
                Err(error) => {
                    let now = Unstarted::new(&name, job.as_ref().ok(), error.to_string());
                    let before = self.supervisor.unstarted.lock().insert(name.clone(), now.clone());
                    news.extend((before != Some(now)).then_some((name, error)));
                }
            }
        }
        change.apply().await;
        news
    }

    /// Checks the first start of the jobs of the cluster's config.
    pub async fn offer_start(&self) -> Result<Change> {
        self.check_jobs(Config::clone(&self.cluster().config()), |_, _| true).await
    }

    /// Checks a whole new config. Jobs that it lacks will be flushed and stopped.
    pub async fn offer_config(&self, config: Config) -> Result<Change> {
        for source in config.sync.values().map(|job| &job.policy.plugin).chain([&config.provider.plugin]) {
            if let PluginSource::Registry(name) = source {
                registry::ask_again(self.cluster().host().environment(), &name.parse()?);
            }
        }
        let provider = self.check_provider(&config).await?;
        if let Some((other, _)) = &provider {
            self.check_none_is_left_behind(other).await?;
        }
        Ok(Change { provider, is_whole: true, ..self.check_jobs(config, |_, _| true).await? })
    }

    /// Checks a new or changed job, and leaves the others alone.
    pub async fn offer_job(&self, name: &str, job: JobConfig) -> Result<Change> {
        let mut config = Config::clone(&self.cluster().config());
        if config.sync.insert(name.to_owned(), job).is_some() && !self.runs(name) {
            let message = format!("the config file has a job named {name} already. Choose another name");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.check_jobs(config, |other, _| other == name).await
    }

    /// Checks what `source` stands for now, wherever it is used.
    pub async fn offer_plugin(&self, source: &PluginSource) -> Result<Change> {
        let config = Config::clone(&self.cluster().config());
        let provider =
            if config.provider.plugin == *source { self.check_provider(&config).await? } else { None };
        Ok(Change { provider, ..self.check_jobs(config, |_, job| job.policy.plugin == *source).await? })
    }

    async fn check_provider(&self, config: &Config) -> Result<Option<(Arc<Cluster>, Instant)>> {
        let (cluster, started) = (self.cluster(), Instant::now());
        let plugin = cluster.host().load_plugin(&config.provider.plugin, config).await?;
        if provider_version(config, plugin.digest()) == self.supervisor.provider_version() {
            return Ok(None);
        }
        let other = Cluster::open(Arc::clone(cluster.host()), config.clone()).await?;
        if !cluster.has_same_nodes(&other) {
            let message = format!(
                "that is another cluster than the {} that is here: its namespace, endpoint or pool differs. \
                 Delete this one first, or choose another name",
                cluster.name()
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        other.nodes(Filter::default()).await?;
        Ok(Some((other, started)))
    }

    /// Nobody would terminate a node that the new provider does not list. One that fails can be replaced.
    async fn check_none_is_left_behind(&self, other: &Cluster) -> Result<()> {
        let cluster = self.cluster();
        if cluster.provider().is_read_only() || cluster.config().provider == other.config().provider {
            return Ok(());
        }
        let living = cluster.nodes(Filter::default()).await.unwrap_or_default();
        let known = other.nodes(Filter { include_terminated: true, ..Filter::default() }).await?;
        let Some(node) = living.iter().find(|node| known.iter().all(|known| known.id != node.id)) else {
            return Ok(());
        };
        let message = format!(
            "the new provider does not list node {}, which would be left behind. Take the cluster down first",
            node.id
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    async fn check_jobs(
        &self,
        config: Config,
        is_concerned: impl Fn(&str, &JobConfig) -> bool,
    ) -> Result<Change> {
        if self.supervisor.forget_retired() >= MOST_RETIRING {
            let message = "too many earlier jobs are still in their last flush. Flush, and try again";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let mut change = self.change_to(config);
        for (name, job) in &change.config.sync {
            if is_concerned(name, job) {
                self.listen()?;
                let update =
                    self.supervisor.check_update(name, job, &change.config, Rigour::Strict(None)).await;
                change.updates.push(update.map_err(|error| error.context(format_args!("job {name}")))?);
            }
        }
        Ok(change)
    }

    fn change_to(&self, config: Config) -> Change {
        let supervisor = Arc::clone(&self.supervisor);
        Change { supervisor, config, provider: None, updates: Vec::new(), is_whole: false }
    }

    fn listen(&self) -> Result<()> {
        let mut listening = self.listening.lock();
        if self.is_shared && listening.is_none() {
            *listening = Some(Control::of(self.cluster())?.listen(&self.supervisor, false)?);
        }
        Ok(())
    }

    /// Stops a job at once, with no flush.
    pub fn stop(&self, name: &str) {
        self.supervisor.unstarted.lock().remove(name);
        let Some(entry) = self.supervisor.jobs.lock().remove(name) else { return };
        entry.job.abort();
        self.cluster().amend(|config| _ = config.sync.remove(name));
        self.supervisor.announce(&entry.stopped());
    }

    /// Stops every job at once, whoever still holds this.
    pub fn halt(&self) {
        self.supervisor.context.halt.cancel();
    }

    /// Flushes only the jobs that were given to this.
    pub async fn flush_own(&self, flush: &Flush) -> Vec<Flushed> {
        self.supervisor.flush_or_fail(flush).await
    }

    pub async fn flush(&self, flush: &Flush) -> Result<Vec<Flushed>> {
        let config = self.cluster().config();
        let exists =
            |name| config.sync.contains_key(name) || self.supervisor.unstarted.lock().contains_key(name);
        if let Some(name) = flush.jobs.iter().flatten().find(|name| !exists(*name)) {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("cluster {} has no job {name}", config.cluster),
            ));
        }
        if !self.is_shared || flush.jobs.as_ref().is_some_and(|jobs| jobs.iter().all(|job| self.runs(job))) {
            return Ok(self.flush_own(flush).await);
        }
        Control::of(self.cluster())?.flush(Some(self.cluster()), flush).await
    }

    /// Asks each hop that nobody follows what it has outstanding.
    pub async fn status(&self) -> Result<Vec<JobStatus>> {
        if !self.is_shared {
            return Ok(self.supervisor.status().await);
        }
        let mut idle: BTreeMap<_, _> = self.cluster().config().sync.clone();
        idle.retain(|name, _| !self.runs(name));
        Control::of(self.cluster())?.status_of(Some(self.cluster()), Some(idle)).await
    }

    /// How the jobs that run here stand, from memory alone.
    pub fn glance(&self) -> Vec<JobStatus> {
        self.supervisor.glance()
    }

    /// Returns the jobs whose policies heard it.
    pub async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        match self.supervisor.hint(hint.clone()).await {
            Err(error) if self.is_shared && error.kind() == ErrorKind::Usage => {
                Control::of(self.cluster())?.hint(hint).await.map_err(|_| error)
            }
            heard => heard,
        }
    }
}

/// A user's other processes launch nodes unseen, so a shared cluster always expects some.
async fn follow_nodes(supervisor: Arc<Supervisor>, launched: Arc<Notify>, is_shared: bool) {
    let (mut was_listed, mut last_launch) = (true, None::<Instant>);
    loop {
        let expects_nodes = is_shared || last_launch.is_some_and(|time| time.elapsed() < EXPECTATION);
        if !expects_nodes
            && !supervisor.has_members().await
            && tokio::time::timeout(IDLE_POLL, launched.notified()).await.is_ok()
        {
            last_launch = Some(Instant::now());
        }
        was_listed = supervisor.poll_nodes(was_listed).await;
    }
}

impl Change {
    /// A provider that is unchanged is left out of the result.
    pub async fn apply(self) -> Vec<Swap> {
        let Self { supervisor, config, provider, updates, is_whole } = self;
        let cluster = &supervisor.context.cluster;
        let mut swaps = Vec::from_iter(provider.map(|(other, started)| {
            cluster.trade(&other);
            supervisor.provider_swapped(started)
        }));
        let stopped = supervisor.retire_all_but(&config.sync);
        supervisor.unstarted.lock().retain(|name, _| !is_whole && !config.sync.contains_key(name));
        cluster.amend(|current| *current = config);
        swaps.extend(supervisor.apply(updates).await);
        swaps.extend(stopped);
        swaps
            .iter()
            .filter(|swap| swap.outcome != Outcome::Unchanged)
            .for_each(|swap| supervisor.announce(swap));
        swaps
    }
}
