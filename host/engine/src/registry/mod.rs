//! Plugins in OCI registries: publishing them, fetching them, and checking who signed them.

mod access;
mod cache;
mod challenge;
mod connection;
mod failure;
mod fetch;
mod layout;
mod login;
mod reference;
mod repository;
mod trust;
mod upload;

use std::time::Duration;

use bytes::Bytes;
use nodeferry_runtime::{Plugin, PluginSource, digest};

use self::cache::Cache;
use self::fetch::{Fetch, Fetched};
pub use self::reference::Reference;
pub use self::trust::Trust;
use crate::{Config, Environment, Error, Host, Result};

/// A plugin as a registry has it.
pub struct Artifact {
    /// Pinned to the manifest's digest.
    pub reference: Reference,
    pub plugin: Plugin,
    pub component: Bytes,
}

fn about(plugin: impl std::fmt::Display) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("plugin {plugin}"))
}

/// The component, with as few requests as the cache allows.
pub(crate) async fn fetch(
    host: &Host,
    reference: &Reference,
    pin: Option<&str>,
    trust: Option<&Trust>,
) -> Result<Vec<u8>> {
    let wanted = pin.map_or_else(|| reference.clone(), |digest| reference.pinned(digest));
    let fetch = Fetch::new(host, &wanted, trust)?;
    let fetched = if pin.is_some() { fetch.current().await } else { fetch.recent().await };
    Ok(fetched.map_err(about(reference))?.component)
}

/// The digest of the manifest that a name stands for now or, if its registry cannot be reached, last did.
pub async fn resolve(host: &Host, reference: &Reference, trust: Option<&Trust>) -> Result<String> {
    ask_again(host.environment(), reference);
    Ok(Fetch::new(host, reference, trust)?.recent().await.map_err(about(reference))?.digest)
}

/// Makes the next use of a tag ask the registry.
pub(crate) fn ask_again(environment: &Environment, reference: &Reference) {
    let cache = Cache::open(environment);
    if let Some(tag) = cache.tag(reference) {
        cache.keep_tag(reference, &tag.digest, Duration::ZERO);
    }
}

/// Fetches what a name stands for now, and compiles it, so that it is ready for use offline.
pub async fn pull(host: &Host, reference: &Reference, config: &Config) -> Result<Artifact> {
    let fetched = Fetch::new(host, reference, config.trust.as_ref())?.current().await;
    let Fetched { digest, component } = fetched.map_err(about(reference))?;
    let source = PluginSource::Registry(reference.to_string());
    let plugin = host.runtime().load_bytes(&source, component.clone(), &config.limits).await?;
    Ok(Artifact { reference: reference.pinned(&digest), plugin, component: component.into() })
}

/// Publishes a plugin, once it has been seen to load.
pub async fn push(
    host: &Host,
    source: &PluginSource,
    destination: &Reference,
    config: &Config,
) -> Result<Artifact> {
    if destination.digest().is_some() {
        return Err(Error::usage(format!("cannot push to the digest in {destination}. Name only a tag")));
    }
    let (plugin, component) = match source {
        PluginSource::Registry(name) => {
            let Artifact { plugin, component, .. } = pull(host, &name.parse()?, config).await?;
            (plugin, component)
        }
        local => {
            let readable = local.clone();
            let read = tokio::task::spawn_blocking(move || readable.read()).await?;
            let component = read.map_err(Error::from).map_err(about(local))?.into_owned();
            (host.runtime().load_bytes(local, component.clone(), &config.limits).await?, component.into())
        }
    };
    let (description, manifest) = layout::describe(&plugin, component.len());
    let reference = destination.pinned(&digest(manifest.as_bytes()));
    let upload =
        upload::upload(host.environment(), destination, [component.clone(), description.into()], manifest);
    upload.await.map_err(|error| error.context(format_args!("cannot push to {destination}")))?;
    ask_again(host.environment(), destination);
    Ok(Artifact { reference, plugin, component })
}
