use std::sync::Arc;

use nodeferry_runtime::{Plugin, PluginSource, Runtime};
use nodeferry_transport::kubernetes::{Api, Settings};
use nodeferry_transport::ssh;

use crate::{Config, Environment, Result, StateFolder, registry};

/// What one user's clusters share: credentials, state and compiled plugins.
pub struct Host {
    environment: Environment,
    runtime: Runtime,
    state: StateFolder,
    kubernetes: Arc<Api>,
    ssh: Arc<ssh::Settings>,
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
        Arc::new(Self {
            environment,
            runtime,
            state,
            kubernetes: Arc::new(Api::new(kubernetes)),
            ssh: Arc::new(ssh),
        })
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// Loads a plugin from wherever it is, under the config's `trust` and `limits`.
    pub async fn load_plugin(&self, source: &PluginSource, config: &Config) -> Result<Plugin> {
        let PluginSource::Registry(name) = source else {
            return Ok(self.runtime.load(source, &config.limits).await?);
        };
        let component = registry::fetch(&self.environment, &name.parse()?, config.trust.as_ref()).await?;
        Ok(self.runtime.load_bytes(source, component, &config.limits).await?)
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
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
