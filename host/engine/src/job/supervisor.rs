//! All the jobs that one process runs on a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use nodeferry_runtime::policy::{self, JobPath};
use nodeferry_runtime::{Limits, NodeId, Policy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::event::Event;
use super::flush::{Flush, Flushed};
use super::members::Members;
use super::plan::Plan;
use super::reload::History;
use super::running::{Context, Job, Mode};
use super::status::{JobStatus, LaneId};
use crate::config::{JobConfig, PluginConfig};
use crate::{Cluster, Config, Error, Result};

const NODE_POLL: Duration = Duration::from_secs(2);
/// The name of a job that was given on the command line.
const AD_HOC: &str = "sync";

/// Word from the application, for a policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hint {
    pub name: String,
    pub path: Option<Vec<u8>>,
    pub node: Option<NodeId>,
    /// If none, every job that has the node.
    pub job: Option<String>,
}

pub(super) struct Supervisor {
    pub context: Arc<Context>,
    /// Runs in place of the config's jobs.
    only: Option<JobConfig>,
    pub jobs: Mutex<BTreeMap<String, Entry>>,
    members: tokio::sync::Mutex<Members>,
    /// Held for each reload and rollback.
    pub history: tokio::sync::Mutex<History>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub job: Arc<Job>,
    /// None only for a flush whose policy does not load, and for a status.
    pub version: Option<Version>,
    pub refused: Option<String>,
}

/// A policy, as it was loaded.
#[derive(Clone)]
pub(super) struct Version {
    pub config: PluginConfig,
    pub limits: Limits,
    pub policy: Policy,
    /// How long the swap to it took.
    pub swap_seconds: Option<f64>,
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        (&self.config, &self.limits, self.policy.plugin().digest())
            == (&other.config, &other.limits, other.policy.plugin().digest())
    }
}

impl Supervisor {
    /// Everything stops when the guard is dropped.
    pub(super) async fn start(
        cluster: &Arc<Cluster>,
        only: Option<JobConfig>,
        mode: Mode,
        events: broadcast::Sender<Event>,
    ) -> Result<(Arc<Self>, DropGuard)> {
        let halt = CancellationToken::new();
        let context = Arc::new(Context { cluster: Arc::clone(cluster), mode, events, halt: halt.clone() });
        let (jobs, members, history) = Default::default();
        let (this, guard) = (Arc::new(Self { context, only, jobs, members, history }), halt.drop_guard());

        let config = cluster.config();
        for (name, wanted) in this.wanted(&config) {
            let entry = this.prepare(&name, &wanted, &config.limits).await;
            let entry = entry.map_err(|error| error.context(format_args!("job {name}")))?;
            this.jobs.lock().insert(name, entry);
        }
        match (this.follow_nodes().await, mode) {
            (Err(error), Mode::Watch) => return Err(error),
            (Err(error), Mode::Status) => tracing::warn!("{error}. Showing the nodes as they last were"),
            // A flush asks again, and reports it.
            _ => {}
        }
        let mut trials = Vec::new();
        for Entry { job, version, .. } in this.entries() {
            let Some(Version { policy, .. }) = version else { continue };
            match job.try_policy(&policy).await {
                // A policy that only fails is run all the same: after a restart, copying must go on.
                Err(error) if mode == Mode::Watch && error.kind() == crate::ErrorKind::Usage => {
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

    async fn prepare(&self, name: &str, config: &JobConfig, limits: &Limits) -> Result<Entry> {
        let plan = Plan::new(name, config)?;
        let version = match self.context.mode {
            Mode::Watch => Some(self.load(&config.policy, limits).await?),
            Mode::Flush => {
                let warn = |error: &Error| tracing::warn!("job {name}: {error}. Flushing without it");
                self.load(&config.policy, limits).await.inspect_err(warn).ok()
            }
            Mode::Status => None,
        };
        Ok(Entry { job: Job::start(&self.context, plan)?, version, refused: None })
    }

    pub(super) async fn load(&self, config: &PluginConfig, limits: &Limits) -> Result<Version> {
        let plugin = self.context.cluster.host().runtime().load(&config.plugin).await?;
        let policy = Policy::new(plugin, config.config.clone(), limits.clone())?;
        Ok(Version { config: config.clone(), limits: limits.clone(), policy, swap_seconds: None })
    }

    pub(super) fn wanted(&self, config: &Config) -> BTreeMap<String, JobConfig> {
        self.only.clone().map_or_else(|| config.sync.clone(), |job| [(AD_HOC.to_owned(), job)].into())
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        self.jobs.lock().values().cloned().collect()
    }

    pub(super) async fn follow_nodes(&self) -> Result<()> {
        let mut members = self.members.lock().await;
        let entries = self.entries();
        let (jobs, wanted): (Vec<_>, Vec<_>) =
            entries.iter().filter_map(|Entry { job, .. }| Some((job, &job.plan.nodes.as_ref()?.0))).unzip();
        let found = members.refresh(&self.context.cluster, &wanted).await?;
        jobs.into_iter().zip(found).try_for_each(|(job, members)| job.set_members(&members))
    }

    pub(super) async fn keep_following_nodes(self: Arc<Self>) {
        let mut was_listed = true;
        loop {
            tokio::time::sleep(NODE_POLL).await;
            let listed = self.follow_nodes().await;
            if let (Err(error), true) = (&listed, was_listed) {
                tracing::warn!("cannot list the nodes: {error}. Going on with those that are known");
            }
            was_listed = listed.is_ok();
        }
    }

    pub(super) async fn flush(&self, flush: &Flush) -> Vec<Flushed> {
        let listed = self.follow_nodes().await;
        let entries = self.entries();
        let mut flushed = join_all(entries.iter().map(|entry| entry.job.flush(flush))).await.concat();
        if let Err(error) = listed {
            for plan in entries.iter().map(|entry| &entry.job.plan).filter(|plan| plan.nodes.is_some()) {
                let error = format!("cannot list the nodes, so some may be left out: {error}");
                let failure =
                    |hop: &_| Flushed::failure(plan.name(), LaneId { hop: *hop, node: None }, error);
                flushed.extend(plan.job.hops.first().map(failure));
            }
        }
        flushed
    }

    pub(super) async fn status(&self) -> Vec<JobStatus> {
        let status = async |Entry { job, version, refused }| {
            let policy = version.map_or_else(|| job.plan.config.policy.clone(), |version| version.config);
            job.status(policy.plugin.to_string(), refused).await
        };
        join_all(self.entries().into_iter().map(status)).await
    }

    /// Returns the jobs whose policies heard it.
    pub(super) async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        let path = hint.path.as_deref().map(JobPath::from_bytes).transpose();
        let path = path.map_err(|error| Error::usage(error.to_string()))?;
        let has_node =
            |job: &Job| hint.node.is_none() || job.lanes().iter().any(|lane| lane.id.node == hint.node);
        if !self.entries().iter().any(|entry| has_node(&entry.job)) {
            self.follow_nodes().await?;
        }
        let mut heard = Vec::new();
        for Entry { job, .. } in self.entries() {
            let name = job.plan.name();
            if hint.job.as_ref().is_some_and(|wanted| wanted != name) || !has_node(&job) {
                continue;
            }
            let event = policy::Event::Hint(policy::Hint {
                name: hint.name.clone(),
                path: path.clone(),
                node: hint.node.clone(),
            });
            // Twice, since a swap may take the first with it.
            if !job.ask(event.clone()).await && !job.ask(event).await {
                return Err(Error::failure(format!(
                    "the policy of job {name} is failing, and did not hear. See `nodeferry status`"
                )));
            }
            heard.push(name.to_owned());
        }
        if heard.is_empty() {
            return Err(Error::usage(
                "no running job has that name and that node. `nodeferry status` lists them",
            ));
        }
        Ok(heard)
    }
}
