//! The one way in which running jobs change. Every check comes first and changes nothing. Applying then
//! cannot fail, so a server can store the change in between.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use nodeferry_base::Result;
use nodeferry_cluster::config::ProviderConfig;
use nodeferry_cluster::{Cluster, Config};
use nodeferry_runtime::{Credentials, Filter, Limits};

use super::Controller;
use super::update::Update;
use crate::swap::{Swap, SwapOutcome};

/// All that makes one provider differ from another.
pub(super) type ProviderVersion = (String, ProviderConfig, Credentials, Limits, String);

fn provider_version(config: &Config, digest: &str) -> ProviderVersion {
    let Config {
        cluster,
        provider,
        credentials,
        limits,
        ..
    } = config;
    (
        cluster.clone(),
        provider.clone(),
        credentials.clone(),
        limits.clone(),
        digest.to_owned(),
    )
}

pub(super) struct ProviderUpdate {
    /// A cluster that holds the new provider, and after the swap the old one.
    pub(super) holder: Arc<Cluster>,
    /// When the new one began to load.
    started: Instant,
}

impl Controller {
    pub(super) fn provider_version(&self) -> ProviderVersion {
        let cluster = &self.context.cluster;
        provider_version(&cluster.config(), cluster.provider().plugin().digest())
    }

    /// None if the provider of `config` is the one in force, or the one that was `shunned` by a rollback.
    pub(super) async fn check_provider(
        &self,
        config: &Config,
        shunned: Option<&ProviderVersion>,
    ) -> Result<Option<ProviderUpdate>> {
        let host = self.context.cluster.host();
        let started = Instant::now();
        let plugin = host.load_plugin(&config.provider.plugin, config).await?;
        let offered = provider_version(config, plugin.digest());
        if offered == self.provider_version() || Some(&offered) == shunned {
            return Ok(None);
        }
        let holder = Cluster::open(Arc::clone(host), config.clone()).await?;
        self.check_opened_provider(holder, started).await.map(Some)
    }

    /// Fails unless `holder` is the same cluster, and can list its nodes.
    pub(super) async fn check_opened_provider(
        &self,
        holder: Arc<Cluster>,
        started: Instant,
    ) -> Result<ProviderUpdate> {
        self.context.cluster.check_same_nodes(&holder)?;
        holder.nodes(Filter::default()).await?;
        Ok(ProviderUpdate { holder, started })
    }
}

/// A change that has passed every check. Nothing has happened until it is applied.
#[must_use]
pub struct Offer {
    controller: Arc<Controller>,
    provider: Option<ProviderUpdate>,
    updates: Vec<Update>,
    /// If given, every other job is flushed and stopped.
    kept: Option<BTreeSet<String>>,
    /// If given, it becomes the cluster's.
    config: Option<Config>,
    /// Whether that stands for every job, those that could not start too.
    is_whole: bool,
}

impl Offer {
    pub(super) fn new(controller: &Arc<Controller>) -> Self {
        Self {
            controller: Arc::clone(controller),
            provider: None,
            updates: Vec::new(),
            kept: None,
            config: None,
            is_whole: false,
        }
    }

    pub(super) fn with_provider(self, provider: Option<ProviderUpdate>) -> Self {
        Self { provider, ..self }
    }

    pub(super) fn with_update(mut self, update: Update) -> Self {
        self.updates.push(update);
        self
    }

    pub(super) fn keeping_only(self, jobs: BTreeSet<String>) -> Self {
        Self {
            kept: Some(jobs),
            ..self
        }
    }

    pub(super) fn with_config(self, config: Config) -> Self {
        let jobs = config.sync.keys().cloned().collect();
        Self {
            config: Some(config),
            ..self.keeping_only(jobs)
        }
    }

    pub(super) fn for_every_job(self) -> Self {
        Self {
            is_whole: true,
            ..self
        }
    }

    /// A provider that is unchanged is left out of the result.
    pub async fn apply(self) -> Vec<Swap> {
        let Self {
            controller,
            provider,
            updates,
            kept,
            config,
            is_whole,
        } = self;
        let cluster = &controller.context.cluster;
        let mut swaps = Vec::new();
        if let Some(ProviderUpdate { holder, started }) = provider {
            cluster.trade(&holder);
            let (_, provider, .., digest) = controller.provider_version();
            let swap_seconds = Some(started.elapsed().as_secs_f64());
            swaps.push(Swap {
                digest: Some(digest),
                swap_seconds,
                ..Swap::of(None, &provider.plugin, SwapOutcome::Swapped)
            });
        }
        let stopped = kept.map(|kept| controller.retire_all_but(&kept));
        if let Some(config) = config {
            controller
                .unstarted
                .lock()
                .retain(|name, _| !is_whole && !config.sync.contains_key(name));
            cluster.amend(|current| *current = config);
        }
        swaps.extend(controller.apply(updates).await);
        swaps.extend(stopped.into_iter().flatten());
        for swap in swaps
            .iter()
            .filter(|swap| swap.outcome != SwapOutcome::Unchanged)
        {
            controller.announce(swap);
        }
        swaps
    }
}
