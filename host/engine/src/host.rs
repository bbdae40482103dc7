use std::sync::{Arc, OnceLock};

use nodeferry_runtime::{Grants, Plugin, PluginSource, Policy, Runtime};
use nodeferry_transport::kubernetes::{Api, Settings};
use nodeferry_transport::ssh;

use crate::bucket::{Bucket, BucketUrl};
use crate::config::PluginConfig;
use crate::config::consent::{Ask, Request};
use crate::depot::Depot;
use crate::{Budget, Config, Environment, Result, StateFolder, registry};

/// What one user's clusters share: credentials, state and compiled plugins.
pub struct Host {
    environment: Environment,
    runtime: Runtime,
    budget: Budget,
    state: StateFolder,
    kubernetes: Arc<Api>,
    ssh: Arc<ssh::Settings>,
    depot: OnceLock<Arc<dyn Depot>>,
    ask: OnceLock<Ask>,
}

impl Host {
    /// Touches neither disk nor network.
    pub fn new(
        environment: Environment,
        runtime: Runtime,
        state: StateFolder,
        kubernetes: Settings,
        ssh: ssh::Settings,
    ) -> Arc<Self> {
        Self::within(Budget::default(), environment, runtime, state, kubernetes, ssh)
    }

    /// The same, with its plugins, passes and disk held to `budget`.
    pub fn within(
        budget: Budget,
        environment: Environment,
        runtime: Runtime,
        state: StateFolder,
        kubernetes: Settings,
        ssh: ssh::Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            environment,
            runtime: budget.runtime(runtime),
            budget,
            state,
            kubernetes: Arc::new(Api::new(kubernetes)),
            ssh: Arc::new(ssh),
            depot: OnceLock::new(),
            ask: OnceLock::new(),
        })
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// Only the first counts.
    pub fn set_depot(&self, depot: Arc<dyn Depot>) {
        self.depot.get_or_init(|| depot);
    }

    pub(crate) fn depot(&self) -> Option<&Arc<dyn Depot>> {
        self.depot.get()
    }

    /// Says how to get the user's consent to a config. Only the first counts.
    pub fn set_ask(&self, ask: Ask) {
        self.ask.get_or_init(|| ask);
    }

    /// Fails if a config that was only found wants more than the user has agreed to, or now does.
    pub(crate) fn check_consent(&self, config: &Config, grants: &Grants) -> Result<()> {
        let request = config.is_found.then(|| Request::of(config, grants, &self.environment)).flatten();
        request.map_or(Ok(()), |request| self.obtain_consent(&request))
    }

    pub(crate) fn obtain_consent(&self, request: &Request) -> Result<()> {
        request.obtain(&self.environment, self.ask.get().copied())
    }

    /// Loads a plugin from wherever it is, under the config's `trust` and `limits`.
    pub async fn load_plugin(&self, source: &PluginSource, config: &Config) -> Result<Plugin> {
        if let (PluginSource::Uploaded(name), Some(depot)) = (source, self.depot()) {
            let upload = depot.upload(name).await?;
            return self.load_upload(name, upload, config.trust.as_ref(), &config.limits).await;
        }
        let PluginSource::Registry(name) = source else {
            return Ok(self.runtime.load(source, &config.limits).await?);
        };
        let pin = config.pins.get(name).map(String::as_str);
        let component = registry::fetch(self, &name.parse()?, pin, config.trust.as_ref()).await?;
        Ok(self.runtime.load_bytes(source, component, &config.limits).await?)
    }

    pub async fn load_policy(&self, policy: &PluginConfig, config: &Config) -> Result<Policy> {
        let plugin = self.load_plugin(&policy.plugin, config).await?;
        Ok(Policy::new(plugin, policy.config.clone(), config.limits.clone())?)
    }

    pub(crate) fn bucket(&self, url: BucketUrl) -> Result<Bucket> {
        let environment = self.environment.for_bucket(&url)?.clone();
        Ok(Bucket::new(url, environment, &self.state.buckets()?))
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn state(&self) -> &StateFolder {
        &self.state
    }

    pub(crate) fn kubernetes(&self) -> &Arc<Api> {
        &self.kubernetes
    }

    pub(crate) fn ssh(&self) -> &Arc<ssh::Settings> {
        &self.ssh
    }
}
