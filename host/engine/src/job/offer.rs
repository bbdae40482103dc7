//! Changes what a server runs, in two steps, so that the server can store the change in between.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use nodeferry_runtime::{Filter, PluginSource};

use super::hosted::Hosted;
use super::reload::{Outcome, Swap, provider_version};
use super::supervisor::{Supervisor, Unstarted};
use super::update::{Rigour, Update};
use crate::config::JobConfig;
use crate::{Cluster, Config, Error, ErrorKind, Result, registry};

/// Jobs that were replaced, and are in their last flush. No quota counts them.
const MOST_RETIRING: usize = 128;

/// A change that has passed every check. Nothing has happened until it is applied.
#[must_use]
pub struct Offer {
    supervisor: Arc<Supervisor>,
    config: Config,
    /// If the provider differs: a cluster that holds the new one, and when it began to load.
    provider: Option<(Arc<Cluster>, Instant)>,
    updates: Vec<Update>,
    /// Whether `config` stands for every job, those that could not start too.
    is_whole: bool,
}

impl Hosted {
    /// Starts jobs again, even one whose policy keeps failing. One that cannot start holds up no
    /// other: its status says why, and so does every flush. Returns the reasons that are new.
    pub async fn resume(&self, jobs: Vec<(String, Result<JobConfig>)>) -> Vec<(String, Error)> {
        let mut offer = self.empty_offer(Config::clone(&self.cluster().config()));
        let mut news = Vec::new();
        for (name, job) in jobs {
            let checked = match &job {
                Ok(job) => self.supervisor.check_update(&name, job, &offer.config, Rigour::Resuming).await,
                Err(error) => Err(error.clone()),
            };
            match checked {
                Ok(update) => {
                    offer.updates.push(update);
                    offer.config.sync.extend(job.map(|job| (name, job)));
                }
                Err(error) => {
                    let now = Unstarted::new(&name, job.as_ref().ok(), error.to_string());
                    let before = self.supervisor.unstarted.lock().insert(name.clone(), now.clone());
                    news.extend((before != Some(now)).then_some((name, error)));
                }
            }
        }
        offer.apply().await;
        news
    }

    /// Checks the first start of the jobs of the cluster's config.
    pub async fn offer_start(&self) -> Result<Offer> {
        self.check_jobs(Config::clone(&self.cluster().config()), |_, _| true).await
    }

    /// Checks a whole new config. Jobs that it lacks will be flushed and stopped.
    pub async fn offer_config(&self, config: Config) -> Result<Offer> {
        for source in config.plugins() {
            if let PluginSource::Registry(name) = source {
                registry::ask_again(self.cluster().host().environment(), &name.parse()?);
            }
        }
        let provider = self.check_provider(&config).await?;
        if let Some((other, _)) = &provider {
            self.check_none_is_left_behind(other).await?;
        }
        Ok(Offer { provider, is_whole: true, ..self.check_jobs(config, |_, _| true).await? })
    }

    /// Checks a new or changed job, and leaves the others alone.
    pub async fn offer_job(
        &self,
        name: &str,
        job: JobConfig,
        pins: BTreeMap<String, String>,
    ) -> Result<Offer> {
        let mut config = Config::clone(&self.cluster().config());
        config.pins = pins;
        if config.sync.insert(name.to_owned(), job).is_some() && !self.runs(name) {
            let message = format!("the config file has a job named {name} already. Choose another name");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.check_jobs(config, |other, _| other == name).await
    }

    /// Checks what `source` stands for now, wherever it is used.
    pub async fn offer_plugin(&self, source: &PluginSource) -> Result<Offer> {
        let config = Config::clone(&self.cluster().config());
        let provider =
            if config.provider.plugin == *source { self.check_provider(&config).await? } else { None };
        Ok(Offer { provider, ..self.check_jobs(config, |_, job| job.policy.plugin == *source).await? })
    }

    async fn check_provider(&self, config: &Config) -> Result<Option<(Arc<Cluster>, Instant)>> {
        let (cluster, started) = (self.cluster(), Instant::now());
        let plugin = cluster.host().load_plugin(&config.provider.plugin, config).await?;
        if provider_version(config, plugin.digest()) == self.supervisor.provider_version() {
            return Ok(None);
        }
        let other = Cluster::open(Arc::clone(cluster.host()), config.clone()).await?;
        if !cluster.has_same_nodes(&other) {
            let message = format!(
                "that is another cluster than the {} that is here: its namespace, endpoint or pool differs. \
                 Delete this one first, or choose another name",
                cluster.name()
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        other.nodes(Filter::default()).await?;
        Ok(Some((other, started)))
    }

    /// Nobody would terminate a node that the new provider does not list. One that fails can be replaced.
    async fn check_none_is_left_behind(&self, other: &Cluster) -> Result<()> {
        let cluster = self.cluster();
        if cluster.provider().is_read_only() || cluster.config().provider == other.config().provider {
            return Ok(());
        }
        let living = cluster.nodes(Filter::default()).await.unwrap_or_default();
        let known = other.nodes(Filter { include_terminated: true, ..Filter::default() }).await?;
        let Some(node) = living.iter().find(|node| known.iter().all(|known| known.id != node.id)) else {
            return Ok(());
        };
        let message = format!(
            "the new provider does not list node {}, which would be left behind. Take the cluster down first",
            node.id
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    async fn check_jobs(
        &self,
        config: Config,
        is_concerned: impl Fn(&str, &JobConfig) -> bool,
    ) -> Result<Offer> {
        if self.supervisor.forget_retired() >= MOST_RETIRING {
            let message = "too many earlier jobs are still in their last flush. Flush, and try again";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let mut offer = self.empty_offer(config);
        for (name, job) in &offer.config.sync {
            if is_concerned(name, job) {
                self.listen()?;
                let update =
                    self.supervisor.check_update(name, job, &offer.config, Rigour::Strict(None)).await;
                offer.updates.push(update.map_err(|error| error.context(format_args!("job {name}")))?);
            }
        }
        Ok(offer)
    }

    fn empty_offer(&self, config: Config) -> Offer {
        let supervisor = Arc::clone(&self.supervisor);
        Offer { supervisor, config, provider: None, updates: Vec::new(), is_whole: false }
    }
}

impl Offer {
    /// A provider that is unchanged is left out of the result.
    pub async fn apply(self) -> Vec<Swap> {
        let Self { supervisor, config, provider, updates, is_whole } = self;
        let cluster = &supervisor.context.cluster;
        let mut swaps = Vec::from_iter(provider.map(|(other, started)| {
            cluster.trade(&other);
            supervisor.provider_swapped(started)
        }));
        let stopped = supervisor.retire_all_but(&config.sync);
        supervisor.unstarted.lock().retain(|name, _| !is_whole && !config.sync.contains_key(name));
        cluster.amend(|current| *current = config);
        swaps.extend(supervisor.apply(updates).await);
        swaps.extend(stopped);
        swaps
            .iter()
            .filter(|swap| swap.outcome != Outcome::Unchanged)
            .for_each(|swap| supervisor.announce(swap));
        swaps
    }
}
