//! This process opens the cluster itself, and reaches its jobs in the processes that run them.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use nodeferry_base::{Error, Result};
use nodeferry_cluster::checkpoints::{Listed, Restored};
use nodeferry_cluster::config::{JobConfig, ProviderConfig};
use nodeferry_cluster::place::Place;
use nodeferry_cluster::{Cluster, Fleet, checkpoints};
use nodeferry_jobs::{Control, Event, Flush, Flushed, Hint, JobStatus, Rollback, Swap, Watch};
use nodeferry_runtime::PluginSource;
use serde_json::json;
use tokio::sync::{OnceCell, broadcast};

use super::summary::with_built_ins;
use super::{Down, Downed, PluginSummary, Site, Watching};
use crate::session::Session;

pub(crate) struct Here<'a> {
    session: &'a Session,
    cluster: OnceCell<Arc<Cluster>>,
}

impl<'a> Here<'a> {
    pub(crate) fn new(session: &'a Session) -> Self {
        Self {
            session,
            cluster: OnceCell::new(),
        }
    }

    async fn open(&self) -> Result<Arc<Cluster>> {
        self.cluster
            .get_or_try_init(|| self.session.cluster())
            .await
            .cloned()
    }

    /// The way to the running jobs. A watch outlives a broken config, so with one running there may
    /// be no cluster to return.
    async fn control(&self) -> Result<(Control, Option<Arc<Cluster>>)> {
        match (self.open().await, self.session.file()) {
            (Ok(cluster), _) => Ok((Control::of(&cluster)?, Some(cluster))),
            (Err(error), Some(file)) => {
                let namespace = self.session.selection().namespace;
                let control =
                    Control::of_file(&*self.session.host()?, file, namespace.as_deref()).await;
                Ok((control.ok_or(error)?, None))
            }
            (Err(error), None) => Err(error),
        }
    }

    /// A job between the driver and a bucket needs no Kubernetes, which is the default without a config.
    async fn cluster_for(&self, only: Option<&JobConfig>) -> Result<Arc<Cluster>> {
        let mut config = self.session.config()?;
        let has_no_nodes = |job: &JobConfig| {
            ![&job.from, &job.to]
                .iter()
                .any(|place| matches!(place, Place::Node { .. }))
        };
        if config.file.is_none() && only.is_some_and(has_no_nodes) {
            let plugin = PluginSource::typed("local", &self.session.environment);
            config.provider = ProviderConfig {
                plugin,
                config: json!({}),
                grants: None,
                state_name: None,
            };
        }
        Cluster::open(self.session.host()?, config).await
    }
}

#[async_trait(?Send)]
impl Site for Here<'_> {
    async fn cluster(&self) -> Result<Arc<dyn Fleet>> {
        Ok(self.open().await?)
    }

    async fn cluster_to_shrink(&self) -> Result<Arc<dyn Fleet>> {
        self.open().await?.managing("terminate")?;
        self.cluster().await
    }

    async fn down(&self, down: Down) -> Result<Downed> {
        let cluster = &self.open().await?;
        down.run(cluster, |flush| async move {
            Control::of(cluster)?.flush(Some(cluster), &flush).await
        })
        .await
    }

    async fn watch(
        &self,
        only: Option<JobConfig>,
        events: broadcast::Sender<Event>,
        stop: LocalBoxFuture<'static, ()>,
    ) -> Result<Watching> {
        let watch = Watch::start(&self.cluster_for(only.as_ref()).await?, only, events).await?;
        let jobs = watch.jobs();
        let work = Box::pin(async {
            stop.await;
            Ok(watch.finish().await)
        });
        Ok(Watching { jobs, work })
    }

    async fn status(&self) -> Result<Vec<JobStatus>> {
        let (control, cluster) = self.control().await?;
        control.status(cluster.as_ref()).await
    }

    async fn flush(&self) -> Result<Vec<Flushed>> {
        let (control, cluster) = self.control().await?;
        control.flush(cluster.as_ref(), &Flush::default()).await
    }

    async fn checkpoints(&self) -> Result<Vec<Listed>> {
        let places = self.session.config()?.checkpoint_places();
        if places.is_empty() {
            return Err(Error::usage(
                "no job brings results from nodes. Name a folder or a bucket",
            ));
        }
        let host = self.session.host()?;
        let listed = futures::future::try_join_all(
            places
                .iter()
                .map(|place| checkpoints::list(place, &host, None)),
        );
        Ok(listed.await?.concat())
    }

    async fn restore(&self) -> Result<Vec<Restored>> {
        let cluster = self.open().await?;
        Control::of(&cluster)?.restore(&cluster).await
    }

    async fn reload(&self) -> Result<Vec<Swap>> {
        self.control().await?.0.reload().await
    }

    async fn roll_back(&self, which: Rollback) -> Result<Vec<Swap>> {
        self.control().await?.0.roll_back(which).await
    }

    async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        self.control().await?.0.hint(hint).await
    }

    async fn plugins(&self) -> Result<Vec<Result<PluginSummary>>> {
        Ok(with_built_ins(&*self.session.host()?, &self.session.config()?).await)
    }
}
