//! Plugins in OCI registries: publishing them, fetching them, and checking who signed them.

mod access;
mod auth;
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

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use nodeferry_base::{Environment, Error, Result};
use nodeferry_runtime::{Plugin, digest};
use nodeferry_sync::Space;

use self::cache::Cache;
use self::fetch::Fetch;
pub use self::fetch::Fetched;
pub use self::reference::Reference;
pub use self::trust::{Trust, Upload};

/// One user's way to registries: their logins, their cache, and the keys that they trust.
pub struct Registries<'a> {
    pub environment: &'a Environment,
    /// Bounds the cache.
    pub space: Option<Arc<Space>>,
    pub trust: Option<&'a Trust>,
}

impl Registries<'_> {
    /// Fetches a plugin with as few requests as the cache allows. `pin` is the digest that its name is held to.
    pub async fn fetch(&self, reference: &Reference, pin: Option<&str>) -> Result<Fetched> {
        let fetched = match pin {
            Some(digest) => self.begin(&reference.pinned(digest))?.current().await,
            None => self.begin(reference)?.recent().await,
        };
        fetched.map_err(about(reference))
    }

    /// Fetches what a name stands for now.
    pub async fn fetch_current(&self, reference: &Reference) -> Result<Fetched> {
        self.begin(reference)?
            .current()
            .await
            .map_err(about(reference))
    }

    /// Publishes a plugin, and returns its name with the digest of its manifest.
    pub async fn push(
        &self,
        plugin: &Plugin,
        component: Bytes,
        destination: &Reference,
    ) -> Result<Reference> {
        let (description, manifest) = layout::describe(plugin, component.len());
        let reference = destination.pinned(&digest(manifest.as_bytes()));
        let upload = upload::upload(
            self.environment,
            destination,
            [component, description.into()],
            manifest,
        );
        upload
            .await
            .map_err(|error| error.context(format_args!("cannot push to {destination}")))?;
        ask_again(self.environment, destination);
        Ok(reference)
    }

    fn begin<'r>(&'r self, reference: &'r Reference) -> Result<Fetch<'r>> {
        Fetch::new(self.environment, self.space.clone(), reference, self.trust)
    }
}

fn about(plugin: &Reference) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("plugin {plugin}"))
}

/// Makes the next use of a tag ask the registry.
pub fn ask_again(environment: &Environment, reference: &Reference) {
    let cache = Cache::open(environment);
    if let Some(tag) = cache.tag(reference) {
        cache.keep_tag(reference, &tag.digest, Duration::ZERO);
    }
}
