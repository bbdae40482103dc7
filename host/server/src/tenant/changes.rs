//! Adds, changes and removes clusters and jobs.

use std::sync::Arc;

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::Filter;
use nodeferry_cluster::config::check_name;
use nodeferry_jobs::{Flush, Flushed, Hosted, Offer, Rollback, Swap};
use nodeferry_sync::{Room, Space};
use serde_json::{Map, Value};
use tracing::Instrument;

use super::shown::Shown;
use super::{Generation, Home, Tenant, generation_ended};
use crate::quota::{Kept, weight};
use crate::store::record::ClusterRecord;

impl Tenant {
    /// Jobs that were put one by one stay, unless the config has one of the same name.
    pub(crate) async fn put_cluster(
        &self,
        name: &str,
        config: Map<String, Value>,
    ) -> Result<Vec<Swap>> {
        check_name(name)?;
        self.flush_dropped(name, &config).await?;
        let _turn = self.turns.take(name).await;
        self.replace(
            name,
            self.record(name).unwrap_or_default().with_config(config)?,
            None,
        )
        .await
    }

    /// Once a job is forgotten, nothing keeps `down` from ending a node that holds its only copy.
    async fn flush_dropped(&self, cluster: &str, config: &Map<String, Value>) -> Result<()> {
        let (Ok(before), Some(hosted)) = (self.record(cluster), self.generation().open(cluster))
        else {
            return Ok(());
        };
        let after = before.with_config(config.clone())?;
        let mut dropped = before.job_names();
        dropped.retain(|job| !after.jobs.contains_key(job) && hosted.runs(job));
        if dropped.is_empty() {
            return Ok(());
        }
        self.last_flush(cluster, dropped)
            .await
            .map(drop)
            .map_err(|error| {
                let remedy = "Keep that job and mend it, or delete it over the API with force=true";
                Error::new(
                    error.kind(),
                    format!("the config drops a job that cannot be flushed: {error}\n{remedy}"),
                )
            })
    }

    pub(crate) async fn put_job(
        &self,
        cluster: &str,
        name: &str,
        job: Map<String, Value>,
    ) -> Result<Vec<Swap>> {
        check_name(name)?;
        let _turn = self.turns.take(cluster).await;
        self.replace(
            cluster,
            self.record(cluster)?.with_job(name, Some(job)),
            Some(name),
        )
        .await
    }

    /// Undoes a swap that was made by putting a config or a job.
    pub(crate) async fn roll_back(&self, cluster: &str, which: &Rollback) -> Result<Vec<Swap>> {
        let _turn = self.turns.take(cluster).await;
        let (record, job) = self.record(cluster)?.rolled_back(which).ok_or_else(|| {
            let message =
                "there is no such swap to undo. `nodeferry plugin rollback --uploaded NAME` undoes an activation";
            Error::new(ErrorKind::Conflict, message)
        })?;
        self.replace(cluster, record, job.as_deref()).await
    }

    /// With `job`, nothing else differs in `record`. The caller has the cluster's turn.
    pub(super) async fn replace(
        &self,
        name: &str,
        record: ClusterRecord,
        job: Option<&str>,
    ) -> Result<Vec<Swap>> {
        let generation = self.generation();
        self.check_quotas(name, &record)?;
        let record = generation
            .during(self.pinned(&generation, name, record, job.is_some()))
            .await?;
        // Each leaves a file or a folder in the tenant's state, which outlasts it.
        let new = self.record(name).map_or(1 + record.job_count(), |before| {
            record.count_new_ends(&before)
        });
        let _room = self.book_disk(new as u64 * Space::ENTRY).await?;
        let offer = async {
            match job.and_then(|job| record.jobs.get_key_value(job)) {
                Some((job, wanted)) => {
                    let wanted = generation.rights.job(&wanted.config.clone().into())?;
                    let hosted = self.open(&generation, name).await?;
                    let wanted = hosted.cluster().job_with_plain_ids(wanted)?;
                    Ok((
                        hosted.offer_job(job, wanted, record.pins.clone()).await?,
                        hosted,
                    ))
                }
                None => self.offer_config(&generation, name, &record).await,
            }
        };
        let (change, hosted) = generation.during(offer).instrument(self.span(name)).await?;
        self.commit(&generation, name, Some(record)).await?;
        generation
            .clusters
            .write()
            .insert(name.to_owned(), Ok(hosted));
        Ok(self.apply(&generation, name, change).await)
    }

    /// A cluster that cannot be opened as it is gets a fresh start.
    async fn offer_config(
        &self,
        generation: &Generation,
        name: &str,
        record: &ClusterRecord,
    ) -> Result<(Offer, Arc<Hosted>)> {
        let mut config = self.config(generation, name, record.document())?;
        config.pins = record.pins.clone();
        let current = match self.home {
            Home::Owner(_) => generation.open(name),
            Home::Server(_) => self.open(generation, name).await.ok(),
        };
        match current {
            Some(hosted) => {
                let config = hosted.cluster().with_plain_ids(config)?;
                Ok((hosted.offer_config(config).await?, hosted))
            }
            None => {
                let hosted = self.host_cluster(generation, config).await?;
                Ok((hosted.offer_start().await?, hosted))
            }
        }
    }

    /// The change is stored by now. If the generation ends first, the next one puts it in force.
    pub(super) async fn apply(
        &self,
        generation: &Generation,
        cluster: &str,
        change: Offer,
    ) -> Vec<Swap> {
        let applied = generation
            .halt
            .run_until_cancelled(change.apply())
            .instrument(self.span(cluster));
        applied.await.unwrap_or_default().shown(&generation.rights)
    }

    /// Without `force`, flushes it first, and keeps it if that fails.
    pub(crate) async fn delete_job(
        &self,
        cluster: &str,
        name: &str,
        force: bool,
    ) -> Result<Vec<Flushed>> {
        if !self.record(cluster)?.jobs.contains_key(name) {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("no job {name} was put to cluster {cluster}"),
            ));
        }
        let mut flushed = Vec::new();
        if !force {
            flushed = self
                .last_flush(cluster, vec![name.to_owned()])
                .await
                .map_err(not_deleted)?;
        }
        let _turn = self.turns.take(cluster).await;
        let generation = self.generation();
        self.commit(
            &generation,
            cluster,
            Some(self.record(cluster)?.with_job(name, None)),
        )
        .await?;
        generation
            .open(cluster)
            .iter()
            .for_each(|hosted| hosted.stop(name));
        Ok(flushed)
    }

    /// Without `force`, flushes it first, and keeps it if that fails or it has nodes of its own.
    pub(crate) async fn delete_cluster(&self, name: &str, force: bool) -> Result<Vec<Flushed>> {
        let jobs = self.record(name)?.job_names();
        let mut flushed = Vec::new();
        if !force {
            self.check_has_no_nodes(name).await?;
            flushed = self.last_flush(name, jobs).await.map_err(not_deleted)?;
        }
        if force {
            self.abandon_nodes(name).await?;
        }
        let _turn = self.turns.take(name).await;
        let generation = self.generation();
        self.commit(&generation, name, None).await?;
        self.quota.set_nodes_of(name, 0);
        generation
            .clusters
            .write()
            .remove(name)
            .into_iter()
            .flatten()
            .for_each(|hosted| hosted.halt());
        Ok(flushed)
    }

    /// The owner's nodes are not the server's to lose: the user's commands still reach them.
    async fn check_has_no_nodes(&self, name: &str) -> Result<()> {
        let cluster = self.cluster(name).await.map_err(not_deleted)?;
        if matches!(self.home, Home::Owner(_)) || cluster.provider().is_read_only() {
            return Ok(());
        }
        let nodes = cluster
            .nodes(Filter::default())
            .await
            .map_err(not_deleted)?;
        let Some(node) = nodes.first() else {
            return Ok(());
        };
        let message = format!(
            "cluster {name} still has nodes, such as {}. Take it down first, or pass force=true and leave them \
             behind",
            node.id
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// Comes before the turn is taken, since it may last for hours.
    async fn last_flush(&self, cluster: &str, jobs: Vec<String>) -> Result<Vec<Flushed>> {
        let flush = Flush {
            jobs: Some(jobs),
            ..Flush::default()
        };
        let flushed = self.flush(cluster, &flush).await?;
        check_flushed(&flushed)?;
        Ok(flushed)
    }

    /// None deletes the cluster.
    async fn commit(
        &self,
        generation: &Generation,
        name: &str,
        record: Option<ClusterRecord>,
    ) -> Result<()> {
        let _committing = self.begin_commit(generation).await?;
        if let Some(record) = &record {
            self.check_quotas(name, record)?;
            if self
                .record(name)
                .is_ok_and(|current| current.revision >= record.revision)
            {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!("cluster {name} has changed meanwhile. Try again"),
                ));
            }
        }
        if let Home::Server(shelf) = &self.home {
            shelf
                .store
                .set_cluster(&self.name, name, record.as_ref())
                .await?;
            if let Some(record) = &record {
                self.reclaim_nodes(shelf, name, record).await?;
            }
        }
        let mut records = self.records.write();
        match record {
            Some(record) => records.insert(name.to_owned(), Arc::new(record)),
            None => records.remove(name),
        };
        Ok(())
    }

    pub(super) async fn begin_commit(
        &self,
        generation: &Generation,
    ) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        let committing = self.committing.lock().await;
        if generation.halt.is_cancelled() || generation.access.is_cancelled() {
            Err(generation_ended())
        } else {
            Ok(committing)
        }
    }

    pub(super) async fn book_disk(&self, bytes: u64) -> Result<Option<Room>> {
        let Some(mut room) = self.quota.room().filter(|_| bytes > 0) else {
            return Ok(None);
        };
        Ok(tokio::task::spawn_blocking(move || room.add(bytes).map(|()| Some(room))).await??)
    }

    fn check_quotas(&self, name: &str, record: &ClusterRecord) -> Result<()> {
        let records = self.records.read();
        let before = records.get(name);
        let jobs = records.values().map(|record| record.job_count()).sum();
        let replaced = before.map_or(0, |record| record.job_count());
        self.quota.check(
            Kept::Clusters,
            records.len(),
            records.len() + usize::from(before.is_none()),
        )?;
        self.quota
            .check(Kept::Jobs, jobs, jobs - replaced + record.job_count())?;
        // What is put job by job must still fit one request, or it could grow without bound.
        let json = |record: &ClusterRecord| {
            record
                .document()
                .map(|config| config.to_string())
                .unwrap_or_default()
        };
        let size = |record| weight(json(record).as_bytes());
        match self.quota.request_size() {
            Some(limit) if before.is_some_and(|before| size(record) > size(before)) => {
                let checked = limit.check_json(json(record).as_bytes());
                checked.map_err(|error| error.context("the config with all its jobs"))
            }
            _ => Ok(()),
        }
    }
}

/// Fails with every hop that failed, since a loss is reported by only one flush.
pub(crate) fn check_flushed(flushed: &[Flushed]) -> Result<()> {
    let failure = |hop: &Flushed| Some(format!("{hop}: {}", hop.error.as_ref()?));
    let failures: Vec<String> = flushed.iter().filter_map(failure).collect();
    if failures.is_empty() {
        Ok(())
    } else {
        Err(Error::failure(failures.join("\n")))
    }
}

fn not_deleted(error: Error) -> Error {
    error.context("nothing was deleted (force=true skips the checks and the flush)")
}
