//! The jobs of the config file at hand, which a server must run before a flush can speak for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nodeferry_base::{Environment, Error, Result};
use nodeferry_cluster::config::JobConfig;
use nodeferry_cluster::config::document::Fault;
use nodeferry_jobs::Flushed;
use nodeferry_server::SECRET_KEY;
use nodeferry_server::client::RemoteCluster;
use serde_json::Value;

use crate::output;
use crate::session::Finder;

pub(super) struct JobFile {
    /// As the user named it.
    shown: PathBuf,
    finder: Finder,
    beside: Environment,
}

impl JobFile {
    pub(super) fn new(file: &Path, finder: Finder) -> Self {
        let beside = finder.environment.within(file.parent().unwrap_or(file));
        Self {
            shown: file.to_owned(),
            finder,
            beside,
        }
    }

    /// Expands only `sync`, so that a flush needs none of the variables that the rest includes.
    fn jobs(&self) -> Result<BTreeMap<String, Value>> {
        let document = self.finder.document(&self.shown)?;
        let read = || {
            let Some(jobs) = document.get("sync") else {
                return Ok(BTreeMap::new());
            };
            // Only here are the lines known.
            jobs.clone()
                .expanded(&self.beside)?
                .0
                .decode::<BTreeMap<String, JobConfig>>()?;
            jobs.expanded_and_marked(&self.beside, SECRET_KEY)?.decode()
        };
        read().map_err(|fault: Fault| fault.in_file(&self.shown))
    }

    /// Has the server start each job that it lacks. Returns those that it refused, with the reasons.
    async fn start_missing(&self, cluster: &RemoteCluster) -> Result<Vec<(String, Error)>> {
        let mut refused = Vec::new();
        for (name, job) in self.jobs()? {
            match cluster.ensure_job(&name, &job).await {
                Ok(swaps) if swaps.is_empty() => {}
                Ok(_) => output::note(format_args!(
                    "{name}: started on the server, from {}",
                    self.shown.display()
                )),
                Err(error) => refused.push((name, error)),
            }
        }
        Ok(refused)
    }

    /// Fails unless the server now has every job.
    pub(super) async fn require_on(&self, cluster: &RemoteCluster) -> Result<()> {
        match self.start_missing(cluster).await?.into_iter().next() {
            Some((name, error)) => {
                Err(error.context(format_args!("job {name} of {}", self.shown.display())))
            }
            None => Ok(()),
        }
    }
}

/// Flushes the server's jobs and the file's. One that the server refuses fails, and holds up no other.
pub(super) async fn flush(cluster: &RemoteCluster, file: Option<&JobFile>) -> Result<Vec<Flushed>> {
    let mut refused = Vec::new();
    if let Some(file) = file {
        refused = file.start_missing(cluster).await?;
    }
    let mut flushed = cluster.flush().await?;
    flushed.extend(
        refused
            .iter()
            .map(|(job, error)| Flushed::unstarted(job, None, error)),
    );
    Ok(flushed)
}
