//! Pulls plugins from registries and pushes them there, once they have been seen to load.

use bytes::Bytes;
use nodeferry_base::{Error, Result};
use nodeferry_registry::{Fetched, Reference, Trust, ask_again};
use nodeferry_runtime::{Plugin, PluginSource};

use crate::config::Config;
use crate::host::Host;

/// A plugin as a registry has it.
pub struct Artifact {
    /// Its name, pinned to the manifest's digest.
    pub reference: Reference,
    pub plugin: Plugin,
    pub component: Bytes,
}

/// Returns the digest of the manifest that a name stands for now or, if its registry cannot be reached, last did.
pub async fn resolve(host: &Host, reference: &Reference, trust: Option<&Trust>) -> Result<String> {
    ask_again(host.environment(), reference);
    Ok(host.registries(trust).fetch(reference, None).await?.digest)
}

/// Fetches what a name stands for now, and compiles it, so that it is ready for use offline.
pub async fn pull(host: &Host, reference: &Reference, config: &Config) -> Result<Artifact> {
    let Fetched { digest, component } = host
        .registries(config.trust.as_ref())
        .fetch_current(reference)
        .await?;
    let source = PluginSource::Registry(reference.to_string());
    let plugin = host
        .runtime()
        .load_bytes(&source, component.clone(), &config.limits)
        .await?;
    Ok(Artifact {
        reference: reference.pinned(&digest),
        plugin,
        component: component.into(),
    })
}

pub async fn push(
    host: &Host,
    source: &PluginSource,
    destination: &Reference,
    config: &Config,
) -> Result<Artifact> {
    if destination.digest().is_some() {
        return Err(Error::usage(format!(
            "cannot push to the digest in {destination}. Name only a tag"
        )));
    }
    let (plugin, component) = match source {
        PluginSource::Registry(name) => {
            let Artifact {
                plugin, component, ..
            } = pull(host, &name.parse()?, config).await?;
            (plugin, component)
        }
        local => {
            let readable = local.clone();
            let read = tokio::task::spawn_blocking(move || readable.read()).await?;
            let read =
                read.map_err(|error| Error::from(error).context(format_args!("plugin {local}")));
            let component = read?.into_owned();
            (
                host.runtime()
                    .load_bytes(local, component.clone(), &config.limits)
                    .await?,
                component.into(),
            )
        }
    };
    let reference = host
        .registries(None)
        .push(&plugin, component.clone(), destination)
        .await?;
    Ok(Artifact {
        reference,
        plugin,
        component,
    })
}
