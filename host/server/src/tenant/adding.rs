//! Changes that may add jobs, and never stop one: others may depend on the jobs that are there.

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::config::{JobConfig, check_name};
use nodeferry_jobs::Swap;
use serde_json::{Map, Value};

use super::Tenant;

impl Tenant {
    /// As [`Self::put_cluster`], but jobs that the config lacks stay, and none is pointed elsewhere.
    pub(crate) async fn put_cluster_keeping_jobs(
        &self,
        name: &str,
        config: Map<String, Value>,
    ) -> Result<Vec<Swap>> {
        check_name(name)?;
        let _turn = self.turns.take(name).await;
        let before = self.record(name).unwrap_or_default();
        let after = before.with_config_keeping_jobs(config)?;
        let rights = self.rights();
        for (job, stored) in &before.jobs {
            let read = |config: &Map<String, Value>| rights.job(&config.clone().into()).ok();
            // A stored job that cannot be read does not run, and a new one that cannot is refused below.
            let wanted = after.jobs.get(job).and_then(|wanted| read(&wanted.config));
            if let Some((stored, wanted)) = read(&stored.config).zip(wanted)
                && !stored.copies_the_same(&wanted)
            {
                return Err(other_job(job));
            }
        }
        self.replace(name, after, None).await
    }

    /// Starts a job, unless the cluster has one that copies the same. The result is empty if it has.
    pub(crate) async fn ensure_job(
        &self,
        cluster: &str,
        name: &str,
        job: Map<String, Value>,
        may_add: bool,
    ) -> Result<Vec<Swap>> {
        check_name(name)?;
        let open = self.cluster(cluster).await?;
        let _turn = self.turns.take(cluster).await;
        let record = self.record(cluster)?;
        let rights = self.rights();
        let read = |config: &Map<String, Value>| -> Result<JobConfig> {
            open.job_with_plain_ids(rights.job(&config.clone().into())?)
        };
        let wanted = read(&job)?;
        // The config has the jobs of an owner's file, and the record has those that could not start.
        let mut known = open.config().sync.clone();
        for (name, stored) in &record.jobs {
            known.extend(read(&stored.config).ok().map(|job| (name.clone(), job)));
        }
        if known.values().any(|job| job.copies_the_same(&wanted)) {
            return Ok(Vec::new());
        }
        if known.contains_key(name) {
            return Err(other_job(name));
        }
        if !may_add {
            return Err(Error::new(
                ErrorKind::Denied,
                format!(
                    "the server lacks this job, and a token that is held to cluster {cluster} cannot add one. Use \
                     a token for the whole tenant, or take the job out of the file"
                ),
            ));
        }
        self.replace(cluster, record.with_job_of_config(name, job), Some(name))
            .await
    }
}

fn other_job(name: &str) -> Error {
    let message = format!(
        "the server has a job {name} with another `from`, `to`, `upload` or `exclude`. Give yours another name, \
         or replace the server's with `nodeferry reload`"
    );
    Error::new(ErrorKind::Conflict, message)
}
