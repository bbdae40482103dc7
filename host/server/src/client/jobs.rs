//! A server's cluster: its config, its jobs and their events.

use http::Method;
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::checkpoints::{Listed, Restored};
use nodeferry_jobs::{Event, Flushed, Hint, JobStatus, Rollback, Swap};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{CUT_OFF, RemoteCluster};
use crate::api::checkpoints::RestoreOrder;
use crate::api::clusters::{Changed, Whole};
use crate::api::jobs;

/// A line of the events. Besides those of jobs there are the server's own, and newer kinds may come.
#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    OfJob(Event),
    Trouble { error: String },
}

impl RemoteCluster {
    /// Makes or changes the cluster, and its jobs with it. Nothing changes if any part is refused.
    pub async fn configure(&self, config: &Value) -> Result<Vec<Swap>> {
        Ok(self.call::<Changed>(Method::PUT, &[], config).await?.swaps)
    }

    /// The same, but it stops no job: those that the config lacks run on.
    pub async fn configure_keeping_jobs(&self, config: &Value) -> Result<Vec<Swap>> {
        let request = self
            .client
            .request(Method::PUT, &self.path(&[]), &[("keep_jobs", "true")]);
        Ok(self
            .client
            .send_json::<Changed>(request, config)
            .await?
            .swaps)
    }

    /// Starts a job, unless the cluster has one that copies the same. The result is empty if it has.
    pub async fn ensure_job(&self, name: &str, job: &Value) -> Result<Vec<Swap>> {
        self.call(Method::POST, &["jobs", name], job).await
    }

    pub async fn job_names(&self) -> Result<Vec<String>> {
        Ok(self.get::<Whole>(&[], &[]).await?.summary.jobs)
    }

    pub async fn status(&self) -> Result<Vec<JobStatus>> {
        self.get(&["jobs"], &[]).await
    }

    pub async fn flush(&self) -> Result<Vec<Flushed>> {
        self.call(Method::POST, &["flush"], &jobs::FlushOrder::default())
            .await
    }

    pub async fn checkpoints(&self) -> Result<Vec<Listed>> {
        self.get(&["checkpoints"], &[]).await
    }

    /// Restores for each job that has `restore` set.
    pub async fn restore(&self) -> Result<Vec<Restored>> {
        self.call(Method::POST, &["restore"], &RestoreOrder::default())
            .await
    }

    pub async fn hint(
        &self,
        Hint {
            name,
            path,
            node,
            job,
            value,
        }: Hint,
    ) -> Result<Vec<String>> {
        let path = path.map(String::from_utf8).transpose();
        let path = path.map_err(|_| Error::usage("with a server, a hint's path must be UTF-8"))?;
        let hint = jobs::Hint {
            name,
            path,
            node: node.map(|id| id.to_string()),
            job,
            value,
        };
        self.call(Method::POST, &["hint"], &hint).await
    }

    pub async fn roll_back(&self, which: Rollback) -> Result<Vec<Swap>> {
        let (job, provider) = match which {
            Rollback::Latest => (None, false),
            Rollback::Job(job) => (Some(job), false),
            Rollback::Provider => (None, true),
        };
        self.call(
            Method::POST,
            &["rollback"],
            &jobs::Rollback { job, provider },
        )
        .await
    }

    /// The result shows `tell` each event from now on, and ends only when the server stops sending.
    pub async fn follow<F: Fn(Event)>(
        &self,
        tell: F,
    ) -> Result<impl Future<Output = Error> + use<F>> {
        let query = [("cluster", self.name.as_str()), ("follow", "true")];
        let events = self
            .client
            .stream(self.client.request(Method::GET, &["events"], &query))
            .await?;
        let mut lines = BufReader::new(events).lines();
        let address = self.client.address.clone();
        Ok(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                match serde_json::from_str(&line) {
                    Ok(Line::OfJob(event)) => tell(event),
                    Ok(Line::Trouble { error }) => tracing::warn!("{error}"),
                    Err(_) => {}
                }
            }
            let message = format!("{address} stopped sending events: {CUT_OFF}");
            Error::new(
                ErrorKind::Unavailable,
                format!("{message}. `nodeferry status` tells how the jobs stand"),
            )
        })
    }
}
