//! Feeds a controller from a server's requests. Each is checked as a whole, and refused as a whole.

use std::collections::BTreeMap;

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::config::JobConfig;
use nodeferry_cluster::{Cluster, Config};
use nodeferry_runtime::{Filter, PluginSource};

use super::Unstarted;
use super::hosted::Hosted;
use super::offer::Offer;
use super::update::Rigour;

/// Jobs that were replaced, and are in their last flush. No quota counts them.
const MOST_RETIRING: usize = 128;

impl Hosted {
    /// Starts jobs again, even one whose policy keeps failing. One that cannot start holds up no
    /// other: its status says why, and so does every flush. Returns the reasons that are new.
    pub async fn resume(&self, jobs: Vec<(String, Result<JobConfig>)>) -> Vec<(String, Error)> {
        let mut offer = Offer::new(&self.controller);
        let mut config = Config::clone(&self.cluster().config());
        let mut news = Vec::new();
        for (name, job) in jobs {
            let checked = match &job {
                Ok(job) => {
                    self.controller
                        .check_update(&name, job, &config, Rigour::Resuming)
                        .await
                }
                Err(error) => Err(error.clone()),
            };
            match checked {
                Ok(update) => {
                    offer = offer.with_update(update);
                    config.sync.extend(job.map(|job| (name, job)));
                }
                Err(error) => {
                    let now = Unstarted::new(&name, job.as_ref().ok(), error.to_string());
                    let before = self
                        .controller
                        .unstarted
                        .lock()
                        .insert(name.clone(), now.clone());
                    news.extend((before != Some(now)).then_some((name, error)));
                }
            }
        }
        offer.with_config(config).apply().await;
        news
    }

    /// Checks the first start of the jobs of the cluster's config.
    pub async fn offer_start(&self) -> Result<Offer> {
        self.check_jobs(Config::clone(&self.cluster().config()), |_, _| true)
            .await
    }

    /// Checks a whole new config. Jobs that it lacks will be flushed and stopped.
    pub async fn offer_config(&self, config: Config) -> Result<Offer> {
        for source in config.plugins() {
            if let PluginSource::Registry(name) = source {
                nodeferry_registry::ask_again(self.cluster().host().environment(), &name.parse()?);
            }
        }
        let provider = self.controller.check_provider(&config, None).await?;
        if let Some(update) = &provider {
            self.check_none_is_left_behind(&update.holder).await?;
        }
        Ok(self
            .check_jobs(config, |_, _| true)
            .await?
            .with_provider(provider)
            .for_every_job())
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
            let message =
                format!("the config file has a job named {name} already. Choose another name");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.check_jobs(config, |other, _| other == name).await
    }

    /// Checks what `source` stands for now, wherever it is used.
    pub async fn offer_plugin(&self, source: &PluginSource) -> Result<Offer> {
        let config = Config::clone(&self.cluster().config());
        let provider = if config.provider.plugin == *source {
            self.controller.check_provider(&config, None).await?
        } else {
            None
        };
        Ok(self
            .check_jobs(config, |_, job| job.policy().plugin == *source)
            .await?
            .with_provider(provider))
    }

    /// Nobody would terminate a node that the new provider does not list. One that fails can be replaced.
    async fn check_none_is_left_behind(&self, other: &Cluster) -> Result<()> {
        let cluster = self.cluster();
        if cluster.provider().is_read_only() || cluster.config().provider == other.config().provider
        {
            return Ok(());
        }
        let living = cluster.nodes(Filter::default()).await.unwrap_or_default();
        let known = other
            .nodes(Filter {
                include_terminated: true,
                ..Filter::default()
            })
            .await?;
        let Some(node) = living
            .iter()
            .find(|node| known.iter().all(|known| known.id != node.id))
        else {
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
        if self.controller.forget_retired() >= MOST_RETIRING {
            let message =
                "too many earlier jobs are still in their last flush. Flush, and try again";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let mut offer = Offer::new(&self.controller);
        for (name, job) in &config.sync {
            if is_concerned(name, job) {
                self.listen()?;
                let update = self
                    .controller
                    .check_update(name, job, &config, Rigour::Strict(None))
                    .await;
                offer = offer.with_update(
                    update.map_err(|error| error.context(format_args!("job {name}")))?,
                );
            }
        }
        Ok(offer.with_config(config))
    }
}
