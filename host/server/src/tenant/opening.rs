//! Makes a running cluster of a stored one, under the rights that its tenant has now.

use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::Result;
use nodeferry_cluster::{Cluster, Config};
use nodeferry_jobs::Hosted;
use serde_json::Value;
use tracing::Instrument;

use super::turns::StartQueue;
use super::{Generation, Home, Tenant};
use crate::store::record::ClusterRecord;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);

impl Tenant {
    pub(super) async fn hosted(&self, name: &str) -> Result<Arc<Hosted>> {
        if let Some(hosted) = self.generation().open(name) {
            return Ok(hosted);
        }
        // Boxed, since every request would else carry room for it.
        let open = async {
            let _turn = self.turns.take(name).await;
            let generation = self.generation();
            generation.during(self.open(&generation, name)).await
        };
        Box::pin(open.instrument(self.span(name))).await
    }

    /// Does nothing to one that is open. The caller has the cluster's turn.
    pub(super) async fn open(&self, generation: &Generation, name: &str) -> Result<Arc<Hosted>> {
        if let Some(hosted) = generation.open(name) {
            return Ok(hosted);
        }
        let record = self.record(name)?;
        let opened = async {
            let mut config =
                self.config(generation, name, record.config.clone().map(Value::Object))?;
            config.pins = record.pins.clone();
            let hosted = self.host_cluster(generation, config).await?;
            self.resume(generation, &hosted, &record).await;
            Ok(hosted)
        };
        let opened: Result<_> = opened.await;
        let before = generation
            .clusters
            .write()
            .insert(name.to_owned(), opened.clone());
        if let Err(error) = &opened
            && before
                .and_then(Result::err)
                .is_none_or(|before| before.to_string() != error.to_string())
        {
            self.events.start_failed(name, None, error);
        }
        opened
    }

    /// No document stands for the owner's command line, whose `-n` and `-l` apply to all of its clusters.
    pub(super) fn config(
        &self,
        generation: &Generation,
        name: &str,
        document: Option<Value>,
    ) -> Result<Config> {
        match (&self.home, document) {
            (Home::Owner(default), None) => Result::clone(default),
            (Home::Owner(default), Some(document)) => {
                let selection = default.iter().next().map(|config| config.selection.clone());
                generation
                    .rights
                    .config(name, &document)?
                    .select(selection.unwrap_or_default())
            }
            (Home::Server(_), document) => generation
                .rights
                .config(name, &document.unwrap_or_default()),
        }
    }

    /// It runs no job yet.
    pub(super) async fn host_cluster(
        &self,
        generation: &Generation,
        config: Config,
    ) -> Result<Arc<Hosted>> {
        let events = Arc::clone(&self.events);
        let name = config.cluster.clone();
        let cluster = Cluster::open(Arc::clone(&generation.host), config).await?;
        Ok(Arc::new(Hosted::new(
            cluster,
            &generation.halt,
            move |event| events.of_job(&name, event),
        )))
    }

    /// Starts the jobs that are not running, and returns whether all are now.
    async fn resume(
        &self,
        generation: &Generation,
        hosted: &Hosted,
        record: &ClusterRecord,
    ) -> bool {
        let mut jobs = Vec::new();
        for (name, job) in record.jobs.iter().filter(|(name, _)| !hosted.runs(name)) {
            let job = generation.rights.job(&job.config.clone().into());
            jobs.push((
                name.clone(),
                job.and_then(|job| hosted.cluster().job_with_plain_ids(job)),
            ));
        }
        for (job, error) in hosted.resume(jobs).await {
            self.events
                .start_failed(hosted.cluster().name(), Some(job), &error);
        }
        record.jobs.keys().all(|name| hosted.runs(name))
    }

    /// Opens every cluster in the background, and keeps trying those that fail: a registry or a
    /// file may be missing only for a while.
    pub(super) fn open_all(self: &Arc<Self>, start_queue: &Arc<StartQueue>) {
        for name in self.cluster_names() {
            let tenant = Arc::clone(self);
            let start_queue = Arc::clone(start_queue);
            let span = self.span(&name);
            let keep_trying = async move {
                let mut wait = FIRST_RETRY;
                while !start_queue.join(|| tenant.mend(&name)).await {
                    tokio::time::sleep(wait).await;
                    wait = (wait * 2).min(SLOWEST_RETRY);
                }
            };
            tokio::spawn(
                self.generation()
                    .halt
                    .clone()
                    .run_until_cancelled_owned(keep_trying)
                    .instrument(span),
            );
        }
    }

    /// Starts what is not running of a cluster. Returns whether nothing is left to start.
    pub(super) async fn mend(&self, name: &str) -> bool {
        let _turn = self.turns.take(name).await;
        let (generation, Ok(record)) = (self.generation(), self.record(name)) else {
            return true;
        };
        let mend = async {
            Ok(match generation.open(name) {
                Some(hosted) => self.resume(&generation, &hosted, &record).await,
                None => {
                    let hosted = self.open(&generation, name).await?;
                    record.jobs.keys().all(|job| hosted.runs(job))
                }
            })
        };
        generation.during(mend).await.unwrap_or(false)
    }
}
