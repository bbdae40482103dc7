//! What a server keeps for a tenant's host: uploaded plugins, and its providers' state.

use std::sync::Arc;

use async_trait::async_trait;
use nodeferry_base::Result;
use nodeferry_registry::{Trust, Upload};
use nodeferry_runtime::{Limits, Plugin, PluginSource, StateStore};

use crate::Host;

#[async_trait]
pub trait TenantStore: Send + Sync {
    /// The version that `uploaded:NAME` stands for now.
    async fn upload(&self, name: &str) -> Result<Upload>;

    /// Takes the place of the files in the cluster's folder.
    fn provider_state(self: Arc<Self>, cluster: &str) -> Arc<dyn StateStore>;
}

impl Host {
    /// The signature is checked at every load, since the trusted keys may have changed since the last.
    pub async fn load_upload(
        &self,
        name: &str,
        upload: Upload,
        trust: Option<&Trust>,
        limits: &Limits,
    ) -> Result<Plugin> {
        let source = PluginSource::Uploaded(name.to_owned());
        let trust = trust.cloned();
        let check = move || {
            trust
                .map_or(Ok(()), |trust| trust.check_upload(&upload))
                .map(|()| upload.component)
        };
        let component = tokio::task::spawn_blocking(check).await?;
        let component =
            component.map_err(|error| error.context(format_args!("plugin {source}")))?;
        Ok(self
            .runtime()
            .load_bytes(&source, component, limits)
            .await?)
    }
}
