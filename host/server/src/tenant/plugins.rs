//! Uploads plugins, and changes which version of one is in force.

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::config::check_name;
use nodeferry_jobs::{Offer, Swap, Time};
use nodeferry_registry::Upload;
use nodeferry_runtime::PluginSource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::Instrument;

use super::shelf::Shelf;
use super::{Generation, Home, Tenant};
use crate::quota::Kept;
use crate::store::record::{PluginRecord, Version};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Activation {
    #[serde(flatten)]
    pub plugin: PluginRecord,
    /// One for each running job or provider that uses the plugin.
    pub swaps: Vec<ClusterSwap>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ClusterSwap {
    pub cluster: String,
    #[serde(flatten)]
    pub swap: Swap,
}

impl Tenant {
    fn shelf(&self) -> Result<&Shelf> {
        match &self.home {
            Home::Server(shelf) => Ok(shelf),
            Home::Owner(_) => Err(Error::usage(
                "`serve --owner` keeps no uploads. Name a plugin by its path",
            )),
        }
    }

    pub(crate) fn uploads(&self) -> Vec<PluginRecord> {
        self.shelf()
            .map(|shelf| shelf.plugins.read().values().cloned().collect())
            .unwrap_or_default()
    }

    pub(crate) fn plugin(&self, name: &str) -> Result<PluginRecord> {
        self.shelf()?.plugin(name)
    }

    /// All that can be said before the component is read.
    pub(crate) fn check_upload(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let plugins = self.shelf()?.plugins.read();
        self.quota.check(
            Kept::Plugins,
            plugins.len(),
            plugins.len() + usize::from(!plugins.contains_key(name)),
        )
    }

    /// Keeps only a component that loads. Only a plugin's first version is put in force by this.
    pub(crate) async fn upload(&self, name: &str, upload: Upload) -> Result<PluginRecord> {
        let shelf = self.shelf()?;
        let generation = self.generation();
        let bytes = upload.component.len() as u64;
        let _room = self.book_disk(bytes).await?;
        let Generation { host, rights, .. } = &*generation;
        let plugin = generation
            .during(host.load_upload(name, upload.clone(), rights.trust(), rights.limits()))
            .await?;
        let version = Version {
            digest: plugin.digest().to_owned(),
            kind: if plugin.is_provider() {
                "provider"
            } else {
                "policy"
            }
            .to_owned(),
            version: plugin.description().version.clone(),
            summary: plugin.description().summary.clone(),
            bytes,
            signature: upload.signature,
            uploaded: Time::now(),
        };
        let _turn = self.turns.take(&plugin.source().to_string()).await;
        let record = match shelf.plugin(name) {
            Ok(record) => record.with_version(version),
            Err(_) => PluginRecord::new(name, version),
        };
        self.commit_plugin(&generation, &record, Some(upload.component))
            .await?;
        Ok(record)
    }

    /// With no digest, the last upload.
    pub(crate) async fn activate(&self, name: &str, digest: Option<&str>) -> Result<Activation> {
        self.switch(name, |record| record.activated(digest)).await
    }

    pub(crate) async fn roll_back_plugin(&self, name: &str) -> Result<Activation> {
        self.switch(name, PluginRecord::rolled_back).await
    }

    /// Swaps every running job and provider that uses the plugin, or none if one refuses.
    async fn switch(
        &self,
        name: &str,
        step: impl FnOnce(PluginRecord) -> Result<PluginRecord>,
    ) -> Result<Activation> {
        let shelf = self.shelf()?;
        let source = PluginSource::Uploaded(name.to_owned());
        let turn = self.turns.take_all().await;
        let generation = self.generation();
        let plugin = step(shelf.plugin(name)?)?;
        *shelf.on_trial.lock() = Some(plugin.clone());
        let changes = generation
            .during(self.offer_plugin(&generation, &source))
            .await;
        *shelf.on_trial.lock() = None;
        let changes = changes.map_err(|error| error.context("nothing was swapped"))?;
        self.commit_plugin(&generation, &plugin, None).await?;
        let mut swaps = Vec::new();
        for (cluster, change) in changes {
            let applied = self.apply(&generation, &cluster, change).await;
            swaps.extend(applied.into_iter().map(|swap| ClusterSwap {
                cluster: cluster.clone(),
                swap,
            }));
        }
        drop(turn);
        // The last version may be why something is not running.
        for cluster in self.users_of(&source) {
            self.mend(&cluster).instrument(self.span(&cluster)).await;
        }
        Ok(Activation { plugin, swaps })
    }

    async fn offer_plugin(
        &self,
        generation: &Generation,
        source: &PluginSource,
    ) -> Result<Vec<(String, Offer)>> {
        let mut changes = Vec::new();
        for cluster in self.users_of(source) {
            let Some(hosted) = generation.open(&cluster) else {
                continue;
            };
            let change = hosted
                .offer_plugin(source)
                .instrument(self.span(&cluster))
                .await;
            let change =
                change.map_err(|error| error.context(format_args!("cluster {cluster}")))?;
            changes.push((cluster, change));
        }
        Ok(changes)
    }

    pub(crate) async fn delete_plugin(&self, name: &str) -> Result<()> {
        let _turn = self.turns.take_all().await;
        let record = PluginRecord {
            versions: Vec::new(),
            ..self.plugin(name)?
        };
        if let Some(cluster) = self
            .users_of(&PluginSource::Uploaded(name.to_owned()))
            .first()
        {
            let message =
                format!("cluster {cluster} uses the plugin {name}. Give it another first");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.commit_plugin(&self.generation(), &record, None).await
    }

    fn users_of(&self, source: &PluginSource) -> Vec<String> {
        let records = self.records.read();
        let source = source.to_string();
        records
            .iter()
            .filter(|(_, record)| record.uses(&source))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// A record with no version deletes the plugin.
    async fn commit_plugin(
        &self,
        generation: &Generation,
        record: &PluginRecord,
        component: Option<Vec<u8>>,
    ) -> Result<()> {
        let shelf = self.shelf()?;
        let _committing = self.begin_commit(generation).await?;
        self.check_upload(&record.name)?;
        shelf
            .store
            .set_plugin(&self.name, record, component)
            .await?;
        match record.versions[..] {
            [] => shelf.plugins.write().remove(&record.name),
            _ => shelf
                .plugins
                .write()
                .insert(record.name.clone(), record.clone()),
        };
        self.quota.set_stored(shelf.bytes());
        Ok(())
    }
}
