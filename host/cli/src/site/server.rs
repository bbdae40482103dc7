//! A server holds the cluster, with its config and credentials, and runs its jobs.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use nodeferry_base::{Environment, Error, ErrorKind, Result};
use nodeferry_cluster::checkpoints::{Listed, Restored};
use nodeferry_cluster::config::document::Fault;
use nodeferry_cluster::config::{JobConfig, Selection};
use nodeferry_cluster::{Config, Fleet};
use nodeferry_jobs::{Event, Flushed, Hint, JobStatus, Rollback, Swap, SwapOutcome};
use nodeferry_server::SECRET_KEY;
use nodeferry_server::client::{Client, RemoteCluster};
use serde_json::Value;
use tokio::sync::{OnceCell, broadcast};

use super::job_file::{self, JobFile};
use super::summary::with_built_ins;
use super::{Down, Downed, PluginSummary, Site, Watching};
use crate::output;
use crate::session::Session;

pub(crate) struct OnServer<'a> {
    session: &'a Session,
    client: Client,
    cluster: OnceCell<RemoteCluster>,
}

impl<'a> OnServer<'a> {
    pub(crate) fn new(session: &'a Session, client: Client) -> Self {
        Self {
            session,
            client,
            cluster: OnceCell::new(),
        }
    }

    /// That of `--cluster`, or else of the config file, or else the only one.
    async fn remote(&self) -> Result<&RemoteCluster> {
        let choose = async || match (self.session.cluster_name(), self.session.file()) {
            (Some(chosen), Some(file)) if self.session.names_file() => match self.name_in(file)? {
                name if name == chosen => Ok(self.client.cluster(chosen)),
                name => Err(Error::usage(format!(
                    "--cluster names {chosen}, but {} describes cluster {name}. Leave out one of the two",
                    file.display()
                ))),
            },
            (Some(chosen), _) => Ok(self.client.cluster(chosen)),
            (None, Some(file)) => Ok(self.client.cluster(&self.name_in(file)?)),
            (None, None) => self.client.only_cluster().await,
        };
        self.cluster.get_or_try_init(choose).await
    }

    /// Reads nothing else, so that a command needs none of the variables that the file includes.
    fn name_in(&self, file: &Path) -> Result<String> {
        let document = self.session.finder().document(file)?;
        let read = || {
            let name = document.get("cluster").cloned();
            let name = name.ok_or_else(|| Fault::new("the key `cluster` is missing"))?;
            name.expanded(&self.beside(file))?.0.decode()
        };
        read().map_err(|fault: Fault| fault.in_file(file))
    }

    fn beside(&self, file: &Path) -> Environment {
        self.session
            .environment
            .within(file.parent().unwrap_or(file))
    }

    /// None if no file here describes the cluster.
    async fn config_to_send(&self) -> Result<Option<Value>> {
        let (cluster, Some(file)) = (self.remote().await?, self.session.file()) else {
            return Ok(None);
        };
        let name = self.name_in(file)?;
        if name != cluster.name() {
            output::note(format_args!(
                "{} describes cluster {name}, so it is not sent.",
                file.display()
            ));
            return Ok(None);
        }
        let document = self.session.finder().document(file)?;
        let beside = self.beside(file);
        let read = || {
            // Only here are the lines known.
            Config::decode(&document.clone().expanded(&beside)?.0)?;
            document.expanded_and_marked(&beside, SECRET_KEY)?.decode()
        };
        read().map(Some).map_err(|fault: Fault| fault.in_file(file))
    }

    /// None if no file here describes the cluster.
    async fn job_file(&self) -> Result<Option<JobFile>> {
        let Some(file) = self.session.file() else {
            return Ok(None);
        };
        let is_its_own = self.name_in(file)? == self.remote().await?.name();
        Ok(is_its_own.then(|| JobFile::new(file, self.session.finder())))
    }

    /// Replaces the cluster's config by the file's. None if no file here describes the cluster.
    async fn replace_config(&self) -> Result<Option<Vec<Swap>>> {
        let Some(config) = self.config_to_send().await? else {
            return Ok(None);
        };
        let cluster = self.remote().await?;
        // A new cluster has none, and any other failure shows in the next request.
        let before = cluster.job_names().await.unwrap_or_default();
        let swaps = cluster.configure(&config).await?;
        let started = swaps
            .iter()
            .filter(|swap| swap.outcome == SwapOutcome::Started);
        for job in started
            .filter_map(|swap| swap.job.as_ref())
            .filter(|job| before.contains(job))
        {
            output::note(format_args!(
                "{job}: stopped as it was, and replaced by the file's"
            ));
        }
        Ok(Some(swaps))
    }
}

#[async_trait(?Send)]
impl Site for OnServer<'_> {
    async fn cluster(&self) -> Result<Arc<dyn Fleet>> {
        Ok(Arc::new(self.remote().await?.clone()))
    }

    async fn cluster_to_run(&self, program: &str) -> Result<Arc<dyn Fleet>> {
        Ok(Arc::new(self.remote().await?.clone().running(program)))
    }

    async fn cluster_to_grow(&self) -> Result<Arc<dyn Fleet>> {
        if let Some(config) = self.config_to_send().await? {
            let swaps = self.remote().await?.configure_keeping_jobs(&config).await?;
            let jobs = swaps.iter().filter_map(|swap| swap.job.as_ref());
            for job in jobs.filter(|job| config["sync"].get(job.as_str()).is_none()) {
                output::note(format_args!(
                    "{job}: not in the file, and runs on. `nodeferry reload` would stop it"
                ));
            }
        }
        self.cluster().await
    }

    async fn down(&self, down: Down) -> Result<Downed> {
        if !down.force
            && let Some(file) = self.job_file().await?
        {
            file.require_on(self.remote().await?)
                .await
                .map_err(Down::stopped_by)?;
        }
        self.remote().await?.down(&down).await
    }

    async fn watch(
        &self,
        only: Option<JobConfig>,
        events: broadcast::Sender<Event>,
        stop: LocalBoxFuture<'static, ()>,
    ) -> Result<Watching> {
        if only.is_some() {
            return Err(Error::usage(
                "--watch cannot be used with a server, which runs jobs on its own files. Add the job under \
                 `sync` in the config, and send that with `nodeferry reload`",
            ));
        }
        let cluster = self.remote().await?.clone();
        let following = cluster.follow(move |event| _ = events.send(event)).await?;
        let file = self.job_file().await?;
        if let Some(file) = &file
            && self.client.may_write().await?
        {
            file.require_on(&cluster).await?;
        }
        let running = cluster
            .status()
            .await?
            .into_iter()
            .filter(|status| status.watching);
        let jobs: Vec<_> = running.map(|status| status.job).collect();
        if jobs.is_empty() {
            return Err(Error::usage(format!(
                "cluster {} runs no job. Add one under `sync` in the config, and send that with `nodeferry reload`",
                cluster.name()
            )));
        }
        let work = Box::pin(async move {
            let flush = async {
                stop.await;
                job_file::flush(&cluster, file.as_ref()).await
            };
            tokio::select! {
                flushed = flush => flushed,
                error = following => Err(error),
            }
        });
        Ok(Watching { jobs, work })
    }

    async fn status(&self) -> Result<Vec<JobStatus>> {
        self.remote().await?.status().await
    }

    async fn flush(&self) -> Result<Vec<Flushed>> {
        job_file::flush(self.remote().await?, self.job_file().await?.as_ref()).await
    }

    async fn reload(&self) -> Result<Vec<Swap>> {
        let swaps = self
            .replace_config()
            .await
            .map_err(|error| match error.kind() {
                ErrorKind::Usage | ErrorKind::Unavailable => error,
                _ => Error::usage(format!("refused, and left as it was: {error}")),
            });
        swaps?.ok_or_else(|| {
            Error::usage(
                "with a server, `reload` sends it the cluster's config file. Name that with -f",
            )
        })
    }

    async fn roll_back(&self, which: Rollback) -> Result<Vec<Swap>> {
        self.remote().await?.roll_back(which).await
    }

    async fn checkpoints(&self) -> Result<Vec<Listed>> {
        self.remote().await?.checkpoints().await
    }

    async fn restore(&self) -> Result<Vec<Restored>> {
        self.remote().await?.restore().await
    }

    async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        self.remote().await?.hint(hint).await
    }

    async fn plugins(&self) -> Result<Vec<Result<PluginSummary>>> {
        self.session
            .refuse_choice_of_cluster("all of a tenant's clusters share its plugins")?;
        let uploads = self
            .client
            .plugins()
            .await?
            .into_iter()
            .filter_map(PluginSummary::of_upload);
        let mut plugins = with_built_ins(
            &*self.session.host()?,
            &Config::without_file(Selection::default()),
        )
        .await;
        plugins.extend(uploads.map(Ok));
        Ok(plugins)
    }
}
