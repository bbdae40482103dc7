//! Keeps a cluster's jobs running, and brings them into line with what is wanted.
//!
//! There is one [`Controller`], and every change to it is an [`Offer`](offer::Offer). `watch` feeds it
//! from a `file`, and a server from its `requests`.

mod commands;
pub(crate) mod control;
mod file;
pub(crate) mod hint;
pub(crate) mod hosted;
mod linger;
pub(crate) mod offer;
mod requests;
mod update;
pub(crate) mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use nodeferry_base::{Error, Result};
use nodeferry_cluster::checkpoints::Restored;
use nodeferry_cluster::config::{JobConfig, PluginConfig};
use nodeferry_cluster::{Cluster, Config};
use nodeferry_runtime::{Limits, Policy, policy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::file::FileFeed;
use crate::event::Event;
use crate::flush::{Flush, Flushed};
use crate::job::flush::flush_jobs;
use crate::job::{Context, Job, Mode};
use crate::members::Members;
use crate::plan::Plan;
use crate::status::{JobStatus, LaneId};
use crate::swap::{Swap, SwapOutcome};

const NODE_POLL: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct FlushReply {
    flushed: Vec<Flushed>,
    /// The [`coverage`] of each job.
    covered: Vec<String>,
}

/// Equal for two jobs only if a flush of one does for the other: the same nodes, and the same files.
fn coverage(config: &Config, job: &JobConfig) -> String {
    let JobConfig {
        from,
        to,
        upload,
        exclude,
        include,
        gitignore,
        ..
    } = job;
    let text = format!(
        "{} {} {:?}",
        config.provider.plugin,
        config.provider.config,
        (from, to, upload, exclude, include, gitignore)
    );
    blake3::hash(text.as_bytes()).to_string()
}

struct Controller {
    context: Arc<Context>,
    source: Source,
    jobs: Mutex<BTreeMap<String, Entry>>,
    unstarted: Mutex<BTreeMap<String, Unstarted>>,
    /// Jobs that the config has lost, and that are in their last flush.
    retiring: Mutex<Vec<Arc<Job>>>,
    members: tokio::sync::Mutex<Members>,
    /// Held for each reload and rollback.
    feed: tokio::sync::Mutex<FileFeed>,
    /// Held while pods are asked whether their commands have ended, and flushed for that.
    releasing: Arc<tokio::sync::Mutex<()>>,
}

/// Where a controller's jobs come from.
enum Source {
    Config,
    /// These run in place of the config's jobs.
    Only(BTreeMap<String, JobConfig>),
    /// A server's, which nothing else may change.
    Requests,
}

/// A job that is wanted, and could not be started.
#[derive(Clone, PartialEq)]
struct Unstarted {
    policy: String,
    hop: policy::Hop,
    error: String,
}

impl Unstarted {
    fn new(name: &str, config: Option<&JobConfig>, error: String) -> Self {
        let policy = config
            .map(|config| config.policy().plugin.to_string())
            .unwrap_or_default();
        let hop = config.and_then(|config| Some(Plan::new(name, config).ok()?.first_hop()));
        Self {
            policy,
            hop: hop.unwrap_or(policy::Hop::NodeToDriver),
            error,
        }
    }
}

#[derive(Clone)]
struct Entry {
    job: Arc<Job>,
    /// None only for a flush whose policy does not load, and for a status.
    version: Option<Version>,
    refused: Option<String>,
}

impl Entry {
    fn stopped(&self) -> Swap {
        Swap::of(
            Some(self.job.plan.name()),
            &self.job.plan.config.policy().plugin,
            SwapOutcome::Stopped,
        )
    }

    fn status(self) -> JobStatus {
        let Self {
            job,
            version,
            refused,
        } = self;
        let policy = version
            .as_ref()
            .map_or(job.plan.config.policy(), |version| &version.config);
        let policy_digest = version
            .as_ref()
            .map(|version| version.policy.plugin().digest().to_owned());
        JobStatus {
            policy: policy.plugin.to_string(),
            policy_digest,
            refused,
            ..job.status()
        }
    }
}

/// A policy, as it was loaded.
#[derive(Clone)]
struct Version {
    config: PluginConfig,
    limits: Limits,
    policy: Policy,
    /// How long the swap to it took.
    swap_seconds: Option<f64>,
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        (&self.config, &self.limits, self.policy.plugin().digest())
            == (&other.config, &other.limits, other.policy.plugin().digest())
    }
}

impl Controller {
    fn new(context: Context, source: Source) -> Arc<Self> {
        Arc::new(Self {
            context: Arc::new(context),
            source,
            jobs: Mutex::default(),
            unstarted: Mutex::default(),
            retiring: Mutex::default(),
            members: Default::default(),
            feed: Default::default(),
            releasing: Arc::default(),
        })
    }

    /// Everything stops when the guard is dropped.
    async fn start(
        cluster: &Arc<Cluster>,
        only: Option<BTreeMap<String, JobConfig>>,
        mode: Mode,
        events: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<(Arc<Self>, DropGuard)> {
        let halt = CancellationToken::new();
        let context = Context {
            cluster: Arc::clone(cluster),
            mode,
            events: Box::new(events),
            halt: halt.clone(),
        };
        let this = Self::new(context, only.map_or(Source::Config, Source::Only));
        let guard = halt.drop_guard();

        let config = cluster.config();
        for (name, wanted) in this.wanted(&config) {
            let entry = this.prepare(&name, &wanted, &config).await;
            let entry = entry.map_err(|error| error.context(format_args!("job {name}")))?;
            this.jobs.lock().insert(name, entry);
        }
        match (this.follow_nodes().await, mode) {
            (Err(error), Mode::Watch) => return Err(error),
            (Err(error), Mode::Status) => {
                tracing::warn!("{error}. Showing the nodes as they last were")
            }
            // A flush asks again, and reports it.
            _ => {}
        }
        let mut trials = Vec::new();
        for Entry { job, version, .. } in this.entries() {
            let Some(Version { policy, .. }) = version else {
                continue;
            };
            match job.try_policy(&policy).await {
                // A policy that only fails is run all the same: after a restart, copying must go on.
                Err(error)
                    if mode == Mode::Watch && error.kind() == nodeferry_base::ErrorKind::Usage =>
                {
                    return Err(error.context(format_args!("job {}", job.plan.name())));
                }
                trial => trials.push((job, policy, trial)),
            }
        }
        for (job, policy, trial) in trials {
            job.install(policy, trial).await;
        }
        Ok((this, guard))
    }

    async fn prepare(&self, name: &str, config: &JobConfig, whole: &Config) -> Result<Entry> {
        let plan = Plan::new(name, config)?;
        let version = match self.context.mode {
            Mode::Watch => Some(self.load(config.policy(), whole).await?),
            Mode::Flush | Mode::FlushBesideWatch => {
                let warn =
                    |error: &Error| tracing::warn!("job {name}: {error}. Flushing without it");
                self.load(config.policy(), whole)
                    .await
                    .inspect_err(warn)
                    .ok()
            }
            Mode::Status => None,
        };
        Ok(Entry {
            job: Job::start(&self.context, plan)?,
            version,
            refused: None,
        })
    }

    async fn load(&self, config: &PluginConfig, whole: &Config) -> Result<Version> {
        let policy = self
            .context
            .cluster
            .host()
            .load_policy(config, whole)
            .await?;
        Ok(Version {
            config: config.clone(),
            limits: whole.limits.clone(),
            policy,
            swap_seconds: None,
        })
    }

    fn wanted(&self, config: &Config) -> BTreeMap<String, JobConfig> {
        match &self.source {
            Source::Only(jobs) => jobs.clone(),
            Source::Config | Source::Requests => config.sync.clone(),
        }
    }

    fn entries(&self) -> Vec<Entry> {
        self.jobs.lock().values().cloned().collect()
    }

    async fn follow_nodes(&self) -> Result<()> {
        let mut members = self.members.lock().await;
        let entries = self.entries();
        let (jobs, wanted): (Vec<_>, Vec<_>) = entries
            .iter()
            .filter_map(|Entry { job, .. }| Some((job, &job.plan.nodes.as_ref()?.0)))
            .unzip();
        let found = members.refresh(&self.context.cluster, &wanted).await;
        let found =
            found.inspect_err(|error| jobs.iter().for_each(|job| job.listing_failed(error)))?;
        jobs.into_iter()
            .zip(found)
            .try_for_each(|(job, members)| job.set_members(&members))
    }

    async fn has_members(&self) -> bool {
        !self.members.lock().await.is_empty()
    }

    async fn keep_following_nodes(self: Arc<Self>) {
        let mut was_listed = true;
        loop {
            was_listed = self.poll_nodes(was_listed).await;
        }
    }

    /// Rests, and then lists the nodes. Of failures in a row, only the first is reported.
    async fn poll_nodes(self: &Arc<Self>, was_listed: bool) -> bool {
        tokio::time::sleep(NODE_POLL).await;
        self.forget_retired();
        let listed = self.follow_nodes().await;
        if let (Err(error), true) = (&listed, was_listed) {
            tracing::warn!("cannot list the nodes: {error}. Going on with those that are known");
        }
        self.flush_lingering();
        listed.is_ok()
    }

    async fn flush(&self, flush: &Flush) -> Vec<Flushed> {
        let listed = self.follow_nodes().await;
        let mut jobs: Vec<_> = self.entries().into_iter().map(|entry| entry.job).collect();
        jobs.extend(
            self.retiring
                .lock()
                .iter()
                .filter(|job| !job.stop.is_cancelled())
                .cloned(),
        );
        jobs.retain(|job| flush.takes(job.plan.name()));
        let ended = self.lingering(flush).await;
        let mut flushed = flush_jobs(&jobs, flush).await;
        self.let_exit(&ended, &flushed).await;
        if let Err(error) = listed {
            for plan in jobs
                .iter()
                .map(|job| &job.plan)
                .filter(|plan| plan.nodes.is_some())
            {
                let error = format!("cannot list the nodes, so some may be left out: {error}");
                let failure = |hop: &_| {
                    Flushed::failure(
                        plan.name(),
                        LaneId {
                            hop: *hop,
                            node: None,
                        },
                        error,
                    )
                };
                if !flushed
                    .iter()
                    .any(|hop| hop.job == plan.name() && hop.is_unlisted())
                {
                    flushed.extend(plan.job.hops.first().map(failure));
                }
            }
        }
        flushed
    }

    async fn restore(&self) -> Result<Vec<Restored>> {
        let mut jobs: Vec<_> = self.entries().into_iter().map(|entry| entry.job).collect();
        jobs.retain(|job| job.plan.config.restore);
        if !jobs.is_empty() {
            self.follow_nodes().await?;
        }
        let restore = async |job: &Arc<Job>| {
            job.restore()
                .await
                .map_err(|error| error.context(format_args!("job {}", job.plan.name())))
        };
        join_all(jobs.iter().map(restore))
            .await
            .into_iter()
            .collect()
    }

    /// Flushes, with word of what it covered, since the asker's config may not be this one's.
    async fn flush_for_another(&self, flush: &Flush) -> FlushReply {
        let config = self.context.cluster.config();
        let taken = self
            .entries()
            .into_iter()
            .filter(|entry| flush.takes(entry.job.plan.name()));
        let covered = taken
            .map(|entry| coverage(&config, &entry.job.plan.config))
            .collect();
        FlushReply {
            covered,
            flushed: self.flush(flush).await,
        }
    }

    /// For when nobody else will see to the jobs that could not start: they count as failed.
    async fn flush_or_fail(&self, flush: &Flush) -> Vec<Flushed> {
        let mut flushed = self.flush(flush).await;
        for (name, Unstarted { hop, error, .. }) in &*self.unstarted.lock() {
            if flush.takes(name) && (!flush.leaving || hop.is_from_nodes()) {
                flushed.push(Flushed::unstarted(name, Some(*hop), error));
            }
        }
        flushed
    }

    fn retire_all_but(&self, wanted: &BTreeSet<String>) -> Vec<Swap> {
        let unwanted: Vec<_> = self
            .jobs
            .lock()
            .extract_if(.., |name, _| !wanted.contains(name))
            .collect();
        unwanted
            .iter()
            .for_each(|(_, entry)| self.retire(Arc::clone(&entry.job)));
        unwanted.iter().map(|(_, entry)| entry.stopped()).collect()
    }

    /// Returns how many are still in their last flush.
    fn forget_retired(&self) -> usize {
        let mut retiring = self.retiring.lock();
        retiring.retain(|job| !job.stop.is_cancelled());
        retiring.len()
    }

    /// Flushes a job whose source no other job takes over, and then stops it.
    fn retire(&self, job: Arc<Job>) {
        self.retiring.lock().push(Arc::clone(&job));
        Arc::clone(&job).spawn(async move {
            for hop in flush_jobs(std::slice::from_ref(&job), &Flush::default()).await {
                hop.error
                    .iter()
                    .chain(&hop.warnings)
                    .for_each(|text| tracing::warn!("{hop}: in its last flush: {text}"));
            }
            job.stop.cancel();
        });
    }

    fn announce(&self, swap: &Swap) {
        (self.context.events)(Event::Swap(swap.clone()));
    }

    async fn status(&self) -> Vec<JobStatus> {
        join_all(self.entries().iter().map(|entry| entry.job.check_lanes())).await;
        self.known_status()
    }

    fn known_status(&self) -> Vec<JobStatus> {
        let mut jobs: Vec<_> = self.entries().into_iter().map(Entry::status).collect();
        jobs.extend(
            self.unstarted
                .lock()
                .iter()
                .map(|(name, Unstarted { policy, error, .. })| JobStatus {
                    job: name.clone(),
                    policy: policy.clone(),
                    refused: Some(error.clone()),
                    ..JobStatus::default()
                }),
        );
        jobs
    }
}
