//! One tenant's part of the store, as its host sees it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::tenant_store::TenantStore;
use nodeferry_registry::Upload;
use nodeferry_runtime::{ErrorKind as FailureKind, Failure, Snapshot, StateStore};
use parking_lot::{Mutex, RwLock};

use crate::store::record::Abandoned;
use crate::store::record::PluginRecord;
use crate::store::{StateKey, Store};

pub(super) struct Shelf {
    pub(super) tenant: String,
    pub(super) store: Arc<dyn Store>,
    pub(super) plugins: RwLock<BTreeMap<String, PluginRecord>>,
    pub(super) abandoned: RwLock<Vec<Abandoned>>,
    /// While an activation is being checked, what the plugin's name would stand for.
    pub(super) on_trial: Mutex<Option<PluginRecord>>,
}

impl Shelf {
    pub(super) async fn read(tenant: &str, store: Arc<dyn Store>) -> Result<Arc<Self>> {
        let plugins = store
            .plugins(tenant)
            .await?
            .into_iter()
            .map(|record| (record.name.clone(), record));
        let plugins = RwLock::new(plugins.collect());
        let abandoned = RwLock::new(store.abandoned(tenant).await?);
        Ok(Arc::new(Self {
            tenant: tenant.to_owned(),
            store,
            plugins,
            abandoned,
            on_trial: Mutex::default(),
        }))
    }

    pub(super) fn plugin(&self, name: &str) -> Result<PluginRecord> {
        self.plugins.read().get(name).cloned().ok_or_else(|| {
            let message = format!(
                "no plugin named {name} has been uploaded. `nodeferry plugin upload` sends one"
            );
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub(super) fn abandoned_nodes(&self) -> u64 {
        self.abandoned.read().iter().map(|left| left.nodes).sum()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.plugins
            .read()
            .values()
            .flat_map(|record| &record.versions)
            .map(|version| version.bytes)
            .sum()
    }
}

#[async_trait]
impl TenantStore for Shelf {
    async fn upload(&self, name: &str) -> Result<Upload> {
        let on_trial = self
            .on_trial
            .lock()
            .clone()
            .filter(|record| record.name == name);
        let record = on_trial.map_or_else(|| self.plugin(name), Ok)?;
        let component = self
            .store
            .component(&self.tenant, name, &record.active)
            .await?;
        Ok(Upload {
            component,
            signature: record.version(Some(&record.active))?.signature.clone(),
        })
    }

    fn provider_state(self: Arc<Self>, cluster: &str) -> Arc<dyn StateStore> {
        Arc::new(ProviderState {
            shelf: self,
            cluster: cluster.to_owned(),
        })
    }
}

struct ProviderState {
    shelf: Arc<Shelf>,
    cluster: String,
}

impl ProviderState {
    fn key(&self, plugin: &str) -> StateKey {
        StateKey {
            tenant: self.shelf.tenant.clone(),
            cluster: self.cluster.clone(),
            plugin: plugin.to_owned(),
        }
    }
}

#[async_trait]
impl StateStore for ProviderState {
    async fn load(&self, plugin: &str) -> Result<Snapshot, Failure> {
        self.shelf
            .store
            .state(self.key(plugin))
            .await
            .map_err(unavailable)
    }

    async fn swap(&self, plugin: &str, revision: u64, value: Vec<u8>) -> Result<bool, Failure> {
        self.shelf
            .store
            .swap_state(self.key(plugin), revision, value)
            .await
            .map_err(unavailable)
    }
}

fn unavailable(error: Error) -> Failure {
    Failure::new(FailureKind::Unavailable, error.to_string())
}
