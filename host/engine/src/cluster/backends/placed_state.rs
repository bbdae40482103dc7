//! Keeps a plugin's state where it asks: here, or on an SSH host where every machine sees the same.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use nodeferry_runtime::{Failure, PluginSource, Provider, Snapshot, StateStore};
use nodeferry_transport::Identity;
use nodeferry_transport::ssh::SshTransport;
use tokio::sync::Semaphore;

use super::failure;
use crate::cluster::ssh::{Account, fixed_folder};
use crate::node::kept;
use crate::{Config, Error, Host, Result};

/// A server allows ten sessions on a connection, and each one beyond them costs a handshake.
const MOST_SESSIONS: usize = 4;

/// The state on this machine, unless the provider's traits turn out to name a host for it.
pub(in crate::cluster) struct PlacedState {
    host: Arc<Host>,
    local: Arc<dyn StateStore>,
    /// A denial shows when the state is first used, as for any other capability.
    remote: OnceLock<Result<Account, Failure>>,
    is_built_in: bool,
    sessions: Semaphore,
}

impl PlacedState {
    pub(in crate::cluster) fn new(
        host: Arc<Host>,
        local: Arc<dyn StateStore>,
        source: &PluginSource,
    ) -> Self {
        let is_built_in = matches!(source, PluginSource::BuiltIn(_));
        Self { host, local, remote: OnceLock::new(), is_built_in, sessions: Semaphore::new(MOST_SESSIONS) }
    }

    pub(in crate::cluster) fn place(&self, provider: &Provider, config: &Config) {
        let Some(connection) = provider.state_host() else { return };
        self.remote.get_or_init(|| {
            Ok(Account {
                permit: provider.permit_ssh(connection)?,
                environment: config.beside(self.host.environment()),
                folder: fixed_folder(&self.host, connection),
            })
        });
    }

    /// Every cluster shares a state host, and any file can claim a built-in's name, or that of another
    /// tenant's plugin. No name has a dot.
    fn shared_name(&self, plugin: &str) -> String {
        let tenant = self.host.environment().tenant().map(|name| format!("tenant.{name}."));
        let origin = if self.is_built_in { "" } else { "external." };
        format!("{}{origin}{plugin}", tenant.unwrap_or_default())
    }

    async fn remote(&self) -> Option<Result<SshTransport>> {
        Some(match self.remote.get()? {
            Ok(account) => {
                let name = account.permit.connection().host.clone();
                account.transport(&self.host, Identity { name, instance: String::new() }, None).await
            }
            Err(denial) => Err(denial.clone().into()),
        })
    }
}

fn of_state_host(error: Error) -> Failure {
    match error.downcast_ref::<Failure>() {
        Some(denial) => denial.clone(),
        None => failure(error.context("its state host")),
    }
}

#[async_trait]
impl StateStore for PlacedState {
    async fn load(&self, plugin: &str) -> Result<Snapshot, Failure> {
        let Some(remote) = self.remote().await else { return self.local.load(plugin).await };
        let _session = self.sessions.acquire().await;
        kept::load(&remote.map_err(of_state_host)?, &self.shared_name(plugin)).await.map_err(of_state_host)
    }

    async fn swap(&self, plugin: &str, revision: u64, value: Vec<u8>) -> Result<bool, Failure> {
        let Some(remote) = self.remote().await else { return self.local.swap(plugin, revision, value).await };
        let _session = self.sessions.acquire().await;
        kept::swap(&remote.map_err(of_state_host)?, &self.shared_name(plugin), revision, &value)
            .await
            .map_err(of_state_host)
    }
}
