//! Where a cluster and its jobs are held: in this process, or on a server. A command asks its
//! [`Site`] and prints the answer, so it prints the same for both.

mod here;
mod job_file;
mod server;
mod summary;

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use nodeferry_base::Result;
use nodeferry_cluster::Fleet;
use nodeferry_cluster::checkpoints::{Listed, Restored};
use nodeferry_cluster::config::JobConfig;
use nodeferry_jobs::{Down, Downed, Event, Flushed, Hint, JobStatus, Rollback, Swap};
use tokio::sync::broadcast;

pub(crate) use self::here::Here;
pub(crate) use self::server::OnServer;
pub(crate) use self::summary::PluginSummary;

#[async_trait(?Send)]
pub(crate) trait Site {
    async fn cluster(&self) -> Result<Arc<dyn Fleet>>;

    /// The same, for a command that a server is to audit.
    async fn cluster_to_run(&self, _program: &str) -> Result<Arc<dyn Fleet>> {
        self.cluster().await
    }

    /// The cluster as its config file now describes it.
    async fn cluster_to_grow(&self) -> Result<Arc<dyn Fleet>> {
        self.cluster().await
    }

    /// Fails if it is plain already that no node may be terminated.
    async fn cluster_to_shrink(&self) -> Result<Arc<dyn Fleet>> {
        self.cluster().await
    }

    /// Terminates the nodes that are safe after a flush.
    async fn down(&self, down: Down) -> Result<Downed>;

    /// Runs the config's jobs or else `only` this one, or follows those that a server runs.
    async fn watch(
        &self,
        only: Option<JobConfig>,
        events: broadcast::Sender<Event>,
        stop: LocalBoxFuture<'static, ()>,
    ) -> Result<Watching>;

    async fn status(&self) -> Result<Vec<JobStatus>>;

    async fn flush(&self) -> Result<Vec<Flushed>>;

    /// Those of the jobs' folders and buckets.
    async fn checkpoints(&self) -> Result<Vec<Listed>>;

    /// Restores for each job that has `restore` set.
    async fn restore(&self) -> Result<Vec<Restored>>;

    async fn reload(&self) -> Result<Vec<Swap>>;

    async fn roll_back(&self, which: Rollback) -> Result<Vec<Swap>>;

    /// Returns the jobs whose policies heard it.
    async fn hint(&self, hint: Hint) -> Result<Vec<String>>;

    /// One that cannot be loaded hides no other.
    async fn plugins(&self) -> Result<Vec<Result<PluginSummary>>>;
}

pub(crate) struct Watching {
    pub(crate) jobs: Vec<String>,
    /// Waits for the stop, and then flushes.
    pub(crate) work: LocalBoxFuture<'static, Result<Vec<Flushed>>>,
}
