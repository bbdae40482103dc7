//! A live tenant: its clusters and their jobs, its uploaded plugins, and what has lately happened.
//!
//! What a tenant asked for is kept as the documents that it sent (`record`). What runs is made from
//! those and its rights (`opening`), and made afresh when the rights change. Each change (`changes`,
//! `plugins`) is checked, then stored, and only then put in force: so one that is refused leaves no
//! trace, and one that is acknowledged outlives the process.

mod abandoned;
mod adding;
mod all;
mod changes;
mod events;
mod opening;
mod pins;
mod plugins;
mod shelf;
pub(crate) mod shown;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::checkpoints::Restored;
use nodeferry_cluster::{Cluster, Config, Host};
use nodeferry_jobs::{Flush, Flushed, Hint, Hosted, JobStatus};
use nodeferry_runtime::{Plugin, waiting};
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub(crate) use self::all::{Reloaded, Tenants};
pub(crate) use self::changes::check_flushed;
pub(crate) use self::events::{Event, Events};
pub use self::plugins::{Activation, ClusterSwap};
use self::shelf::Shelf;
use self::shown::Shown;
use self::turns::Turns;
use crate::quota::Quota;
pub(crate) use crate::store::record::ClusterRecord;
pub use crate::store::record::{PluginRecord, Version};
use crate::terms::Rights;

pub(crate) struct Tenant {
    name: String,
    home: Home,
    quota: Quota,
    events: Arc<Events>,
    records: RwLock<BTreeMap<String, Arc<ClusterRecord>>>,
    generation: RwLock<Arc<Generation>>,
    turns: Turns,
    /// Held to store a change and to end a generation, so that none is stored under rights that are gone.
    /// Nothing that a tenant can slow down happens under it.
    committing: tokio::sync::Mutex<()>,
}

enum Home {
    /// Nothing is stored. The config is that of the command line.
    Owner(Box<Result<Config>>),
    Server(Arc<Shelf>),
}

/// All that runs under one set of rights.
#[derive(Clone)]
struct Generation {
    rights: Arc<Rights>,
    host: Arc<Host>,
    /// Each cluster that has been tried.
    clusters: Arc<RwLock<BTreeMap<String, Result<Arc<Hosted>>>>>,
    /// Ends its jobs.
    halt: CancellationToken,
    /// Ends its requests and streams. It outlasts a change of keys, and ends before a last flush.
    access: CancellationToken,
}

/// A cluster, from memory alone.
pub(crate) struct ClusterOverview {
    pub(crate) name: String,
    /// None until it is open.
    pub(crate) cluster: Option<Arc<Cluster>>,
    /// Why it could not be opened.
    pub(crate) error: Option<String>,
    pub(crate) jobs: Vec<JobStatus>,
    pub(crate) plugins: Vec<Plugin>,
}

impl Generation {
    fn new(rights: Arc<Rights>, host: Arc<Host>) -> Arc<Self> {
        Arc::new(Self {
            rights,
            host,
            clusters: Arc::default(),
            halt: CancellationToken::new(),
            access: CancellationToken::new(),
        })
    }

    fn open(&self, cluster: &str) -> Option<Arc<Hosted>> {
        self.clusters.read().get(cluster)?.as_ref().ok().cloned()
    }

    fn all_open(&self) -> Vec<Arc<Hosted>> {
        self.clusters.read().values().flatten().cloned().collect()
    }

    /// Gives `work` up if the generation ends.
    async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.halt
            .run_until_cancelled(work)
            .await
            .unwrap_or_else(|| Err(generation_ended()))
    }
}

/// A config that cannot be read fails only the requests for its cluster.
fn name_of(config: &Result<Config>) -> &str {
    config.as_ref().map_or("default", |config| &config.cluster)
}

pub(crate) fn generation_ended() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        "the operator has changed this tenant's rights meanwhile. Try again",
    )
}

impl Tenant {
    /// The one user of `serve --owner`. No cluster is opened until it is asked for.
    pub(crate) fn owner(host: Arc<Host>, default: Result<Config>) -> Arc<Self> {
        let rights = Arc::new(Rights::of_owner(host.environment().clone()));
        Arc::new(Self {
            name: "owner".to_owned(),
            quota: Quota::default(),
            events: Events::new(Arc::clone(&rights)),
            records: RwLock::new([(name_of(&default).to_owned(), Arc::default())].into()),
            home: Home::Owner(Box::new(default)),
            generation: Generation::new(rights, host).into(),
            turns: Turns::default(),
            committing: Default::default(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The cluster that the owner's command line stands for.
    pub(crate) fn default_cluster(&self) -> Option<&str> {
        match &self.home {
            Home::Owner(default) => Some(name_of(default)),
            Home::Server(_) => None,
        }
    }

    pub(crate) fn rights(&self) -> Arc<Rights> {
        Arc::clone(&self.generation.read().rights)
    }

    pub(crate) fn host(&self) -> Arc<Host> {
        Arc::clone(&self.generation.read().host)
    }

    pub(crate) fn quota(&self) -> &Quota {
        &self.quota
    }

    pub(crate) fn events(&self) -> &Arc<Events> {
        &self.events
    }

    /// Is cancelled when the rights that it has now are changed or taken away.
    pub(crate) fn halt(&self) -> CancellationToken {
        self.generation.read().access.clone()
    }

    fn generation(&self) -> Arc<Generation> {
        Arc::clone(&self.generation.read())
    }

    fn span(&self, cluster: &str) -> tracing::Span {
        tracing::info_span!(parent: None, "cluster", tenant = self.name, cluster)
    }

    pub(crate) fn record(&self, cluster: &str) -> Result<Arc<ClusterRecord>> {
        self.records.read().get(cluster).cloned().ok_or_else(|| {
            let message =
                format!("there is no cluster {cluster}. Send its config, as `nodeferry up` does");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    fn cluster_names(&self) -> Vec<String> {
        self.records.read().keys().cloned().collect()
    }

    pub(crate) async fn cluster(&self, name: &str) -> Result<Arc<Cluster>> {
        Ok(Arc::clone(self.hosted(name).await?.cluster()))
    }

    pub(crate) fn open_clusters(&self) -> Vec<Arc<Cluster>> {
        self.generation()
            .all_open()
            .iter()
            .map(|hosted| Arc::clone(hosted.cluster()))
            .collect()
    }

    /// Says that nodes were launched, so that the cluster's jobs find them soon.
    pub(crate) fn expect_nodes(&self, cluster: &str) {
        self.generation()
            .open(cluster)
            .iter()
            .for_each(|hosted| hosted.expect_nodes());
    }

    pub(crate) fn overview(&self) -> Vec<ClusterOverview> {
        self.cluster_names()
            .into_iter()
            .map(|name| self.overview_of(name))
            .collect()
    }

    pub(crate) fn overview_of(&self, name: String) -> ClusterOverview {
        let Generation {
            rights, clusters, ..
        } = &*self.generation();
        let tried = clusters.read().get(&name).cloned();
        let unopened = ClusterOverview {
            name,
            cluster: None,
            error: None,
            jobs: Vec::new(),
            plugins: Vec::new(),
        };
        match tried {
            None => unopened,
            Some(Err(error)) => ClusterOverview {
                error: Some(rights.show(&error.to_string())),
                ..unopened
            },
            Some(Ok(hosted)) => ClusterOverview {
                cluster: Some(Arc::clone(hosted.cluster())),
                jobs: hosted.known_status().shown(rights),
                plugins: hosted.plugins(),
                ..unopened
            },
        }
    }

    /// The digest of each plugin that a cluster is using, with the plugin as its config names it.
    pub(crate) fn plugins_of(&self, cluster: &str) -> BTreeMap<String, String> {
        let plugins = self
            .generation()
            .open(cluster)
            .map(|hosted| hosted.plugins())
            .unwrap_or_default();
        plugins
            .iter()
            .map(|plugin| (plugin.digest().to_owned(), plugin.source().to_string()))
            .collect()
    }

    pub(crate) async fn jobs(&self, cluster: &str) -> Result<Vec<JobStatus>> {
        self.with_jobs(cluster, |hosted| async move { hosted.status().await })
            .await
    }

    pub(crate) async fn flush(&self, cluster: &str, flush: &Flush) -> Result<Vec<Flushed>> {
        // It is a job's work, which a quota may delay but must not lose.
        waiting(self.with_jobs(cluster, |hosted| async move { hosted.flush(flush).await })).await
    }

    /// Returns the jobs whose policies heard it.
    pub(crate) async fn restore(&self, cluster: &str) -> Result<Vec<Restored>> {
        self.with_jobs(cluster, |hosted| async move { hosted.restore().await })
            .await
    }

    pub(crate) async fn hint(&self, cluster: &str, hint: Hint) -> Result<Vec<String>> {
        self.with_jobs(cluster, |hosted| async move { hosted.hint(hint).await })
            .await
    }

    async fn with_jobs<T: Shown, Work: Future<Output = Result<T>>>(
        &self,
        cluster: &str,
        work: impl FnOnce(Arc<Hosted>) -> Work,
    ) -> Result<T> {
        let generation = self.generation();
        let hosted = self.hosted(cluster).await?;
        Ok(generation
            .during(work(hosted))
            .instrument(self.span(cluster))
            .await?
            .shown(&generation.rights))
    }

    /// Flushes every job that runs here, logs what fails, and stops.
    pub(crate) async fn finish(&self) -> Vec<Flushed> {
        let flush = |name: String| {
            let span = self.span(&name);
            let flush = async move {
                // A cluster may still be opening, if the server has only just started.
                let jobs = self
                    .record(&name)
                    .map(|record| record.job_names())
                    .unwrap_or_default();
                let hosted = if jobs.is_empty() {
                    Ok(self.generation().open(&name)?)
                } else {
                    self.hosted(&name).await
                };
                let flushed = match hosted {
                    Ok(hosted) => hosted.flush_own(&Flush::default()).await,
                    Err(error) => jobs
                        .iter()
                        .map(|job| Flushed::unstarted(job, None, &error))
                        .collect(),
                };
                for (hop, error) in flushed
                    .iter()
                    .filter_map(|hop| Some((hop, hop.error.as_ref()?)))
                {
                    tracing::error!("{hop}: not flushed: {error}");
                }
                Some(flushed)
            };
            flush.instrument(span)
        };
        let flushed = join_all(self.cluster_names().into_iter().map(flush)).await;
        self.stop().await;
        flushed.into_iter().flatten().flatten().collect()
    }

    /// Ends its jobs and streams at once.
    async fn stop(&self) {
        let _committing = self.committing.lock().await;
        self.generation().access.cancel();
        self.generation().halt.cancel();
    }
}
