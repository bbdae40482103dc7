//! What commands ask of a cluster's jobs. They reach the processes that run them, or else start a
//! controller of their own.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::Cluster;
use nodeferry_cluster::checkpoints::Restored;
use nodeferry_cluster::config::JobConfig;
use serde::de::DeserializeOwned;

use super::control::{Control, ControlRequest};
use super::hint::Hint;
use super::{Controller, FlushReply, coverage};
use crate::flush::{Flush, Flushed};
use crate::job::Mode;
use crate::status::JobStatus;
use crate::swap::{Rollback, Swap};

enum Reached<T> {
    Watch(T),
    Nobody(File),
}

impl Control {
    /// Asks the watch, or takes the lock if none runs. In between, a watch is starting or stopping,
    /// or a flush is at work by itself.
    async fn reach<T: DeserializeOwned>(&self, request: &ControlRequest) -> Result<Reached<T>> {
        let mut tries = 0u32;
        loop {
            if let Some(answer) = self.ask_watch(request).await? {
                return Ok(Reached::Watch(answer));
            }
            if let Some(lock) = self.try_lock()? {
                return Ok(Reached::Nobody(lock));
            }
            tries = tries.saturating_add(1);
            if tries == 100 {
                tracing::warn!(
                    "waiting for another nodeferry, which is starting or flushing this cluster's jobs"
                );
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub(super) async fn lock_for_watch(&self, cluster: &Cluster) -> Result<File> {
        if cluster.config().sync.is_empty() {
            return Err(Error::usage(
                "there is no job to run. Add one under `sync` in nodeferry.yaml, or use `nodeferry sync --watch`",
            ));
        }
        match self.reach(&ControlRequest::Ping).await? {
            Reached::Nobody(lock) => Ok(lock),
            Reached::Watch(()) => Err(Error::failure(format!(
                "a watch is already running on cluster {}. See `nodeferry status`, or stop it first",
                cluster.name()
            ))),
        }
    }

    /// Flushes the jobs that other processes run, and then itself those of `cluster` that none of
    /// them covered: a watch may have another config, or other nodes, or have refused a job.
    pub async fn flush(
        &self,
        cluster: Option<&Arc<Cluster>>,
        flush: &Flush,
    ) -> Result<Vec<Flushed>> {
        let request = ControlRequest::Flush(flush.clone());
        let (others, reached) = futures::try_join!(
            self.ask_others::<FlushReply>(&request),
            self.reach::<FlushReply>(&request)
        )?;
        let (mut flushed, mut covered, mode, _lock) = match reached {
            Reached::Watch(reply) => (reply.flushed, reply.covered, Mode::FlushBesideWatch, None),
            Reached::Nobody(_) if cluster.is_none() => return Err(no_watch()),
            Reached::Nobody(lock) => (Vec::new(), Vec::new(), Mode::Flush, Some(lock)),
        };
        if let Some(cluster) = cluster {
            let config = cluster.config();
            let mut left = config.sync.clone();
            covered.extend(others.iter().flat_map(|reply| reply.covered.clone()));
            left.retain(|name, job| {
                flush.takes(name) && !covered.contains(&coverage(&config, job))
            });
            let (controller, _running) = Controller::start(cluster, Some(left), mode, drop).await?;
            flushed.extend(controller.flush(flush).await);
        }
        flushed.extend(others.into_iter().flat_map(|reply| reply.flushed));
        Ok(flushed)
    }

    /// With no watch, the jobs of `cluster` are shown from their records and a look at each hop.
    pub async fn status(&self, cluster: Option<&Arc<Cluster>>) -> Result<Vec<JobStatus>> {
        self.status_of(cluster, None).await
    }

    pub(super) async fn status_of(
        &self,
        cluster: Option<&Arc<Cluster>>,
        only: Option<BTreeMap<String, JobConfig>>,
    ) -> Result<Vec<JobStatus>> {
        let own = match (self.ask_watch(&ControlRequest::Status).await?, cluster) {
            (Some(jobs), _) => jobs,
            (None, Some(cluster)) => {
                let (controller, _running) =
                    Controller::start(cluster, only, Mode::Status, drop).await?;
                controller.status().await
            }
            (None, None) => return Err(no_watch()),
        };
        Ok([
            own,
            self.ask_others::<Vec<_>>(&ControlRequest::Status)
                .await?
                .concat(),
        ]
        .concat())
    }

    /// Restores for each job of `cluster` that has `restore` set: through the watch, or else by itself.
    pub async fn restore(&self, cluster: &Arc<Cluster>) -> Result<Vec<Restored>> {
        let mut jobs = cluster.config().sync.clone();
        jobs.retain(|_, job| job.restore);
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        let (mut restored, mode, _lock): (Vec<Restored>, _, _) =
            match self.reach(&ControlRequest::Restore).await? {
                Reached::Watch(restored) => (restored, Mode::FlushBesideWatch, None),
                Reached::Nobody(lock) => (Vec::new(), Mode::Flush, Some(lock)),
            };
        jobs.retain(|name, _| restored.iter().all(|it| it.job.as_ref() != Some(name)));
        if !jobs.is_empty() {
            let (controller, _running) = Controller::start(cluster, Some(jobs), mode, drop).await?;
            restored.extend(controller.restore().await?);
        }
        Ok(restored)
    }

    pub async fn reload(&self) -> Result<Vec<Swap>> {
        let mut answers = self.ask_others::<Vec<_>>(&ControlRequest::Reload).await?;
        if let Reached::Watch(swaps) = self.reach(&ControlRequest::Reload).await? {
            answers.insert(0, swaps);
        }
        if answers.is_empty() {
            Err(no_watch())
        } else {
            Ok(answers.concat())
        }
    }

    pub async fn roll_back(&self, which: Rollback) -> Result<Vec<Swap>> {
        self.ask_watch_or_others(&ControlRequest::Rollback(which))
            .await
    }

    /// Returns the jobs whose policies heard it.
    pub async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        Ok(self
            .ask_watch_or_others::<Vec<_>>(&ControlRequest::Hint(hint))
            .await?
            .concat())
    }

    async fn ask_watch_or_others<T: DeserializeOwned>(
        &self,
        request: &ControlRequest,
    ) -> Result<Vec<T>> {
        let answers = match self.reach(request).await? {
            Reached::Watch(answer) => vec![answer],
            Reached::Nobody(_) => self.ask_others(request).await?,
        };
        if answers.is_empty() {
            Err(no_watch())
        } else {
            Ok(answers)
        }
    }
}

fn no_watch() -> Error {
    Error::failure("no watch is running on this cluster. Start one with `nodeferry watch`")
}
