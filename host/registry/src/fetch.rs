//! Gets a component: each part from the cache if it is there, and otherwise from the registry.

use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::{Code, Environment, Error, ErrorKind, Result};
use nodeferry_runtime::digest;
use nodeferry_sync::Space;
use tokio::sync::OnceCell;

use super::cache::{Cache, TAG_LIFETIME};
use super::layout::{self, Manifest};
use super::reference::is_digest;
use super::repository::Repository;
use super::trust::{BUNDLE, Keys};
use super::{Reference, Trust};

/// How long a registry that could not be reached is left alone, so that not every command waits for it.
const RESPITE: Duration = Duration::from_secs(60);
const MOST_REFERRERS: usize = 64;
const MOST_BUNDLE_BYTES: u64 = 1 << 20;

pub struct Fetched {
    /// The digest of its manifest.
    pub digest: String,
    pub component: Vec<u8>,
}

pub(super) struct Fetch<'a> {
    environment: &'a Environment,
    reference: &'a Reference,
    keys: Option<Keys>,
    cache: Arc<Cache>,
    space: Option<Arc<Space>>,
    /// Opened by the first miss. If that fails, it is not tried again.
    repository: OnceCell<Result<Repository>>,
}

impl<'a> Fetch<'a> {
    pub(super) fn new(
        environment: &'a Environment,
        space: Option<Arc<Space>>,
        reference: &'a Reference,
        trust: Option<&Trust>,
    ) -> Result<Self> {
        let keys = trust.map(Trust::read).transpose()?;
        let cache = Arc::new(Cache::open(environment));
        Ok(Self {
            environment,
            reference,
            keys,
            cache,
            space,
            repository: OnceCell::new(),
        })
    }

    /// Takes a tag's last answer while that is fresh, or if the registry cannot be reached. A registry
    /// that answers with a refusal is believed.
    pub(super) async fn recent(&self) -> Result<Fetched> {
        let Some(tag) = self.cache.tag(self.reference) else {
            return self.current().await;
        };
        if tag.is_fresh() {
            match self.by_digest(&tag.digest, None).await {
                // The tag may have moved on to something that is signed, or still there.
                Err(error) if error.kind() != ErrorKind::Unavailable => {}
                outcome => return outcome,
            }
        }
        match self.current().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                let fetched = self
                    .by_digest(&tag.digest, None)
                    .await
                    .map_err(|_| error.clone())?;
                tracing::warn!(
                    "plugin {}: {error}. Using the cached {}",
                    self.reference,
                    tag.digest
                );
                self.cache.keep_tag(self.reference, &tag.digest, RESPITE);
                Ok(fetched)
            }
            outcome => outcome,
        }
    }

    /// Asks the registry what a tag stands for now.
    pub(super) async fn current(&self) -> Result<Fetched> {
        if let Some(pinned) = self.reference.digest() {
            return self.by_digest(pinned, None).await;
        }
        let manifest = self.repository().await?.manifest(None).await?;
        let fetched = self.by_digest(&digest(&manifest), Some(manifest)).await?;
        self.cache
            .keep_tag(self.reference, &fetched.digest, TAG_LIFETIME);
        Ok(fetched)
    }

    async fn by_digest(&self, digest: &str, manifest: Option<Vec<u8>>) -> Result<Fetched> {
        let cached = self.cache.blob(digest);
        let is_cached = cached.is_some();
        let manifest = match cached.or(manifest) {
            Some(manifest) => manifest,
            None => self.repository().await?.manifest(Some(digest)).await?,
        };
        // Nothing of an unsigned artifact is parsed or kept.
        if let Some(keys) = &self.keys {
            self.check_signature(keys, digest).await?;
        }
        let layer = layout::component(&manifest)?;
        let cache = self.cache.clone();
        let wanted = layer.digest.clone();
        let component = match tokio::task::spawn_blocking(move || cache.blob(&wanted)).await? {
            Some(component) => component,
            None => {
                self.keep(&layer.digest, self.repository().await?.blob(&layer).await?)
                    .await?
            }
        };
        if !is_cached {
            self.keep(digest, manifest).await?;
        }
        Ok(Fetched {
            digest: digest.to_owned(),
            component,
        })
    }

    /// Caches a blob if the disk's limit has room for it, and gives it back.
    async fn keep(&self, digest: &str, blob: Vec<u8>) -> Result<Vec<u8>> {
        let cache = self.cache.clone();
        let digest = digest.to_owned();
        let mut room = self.space.as_ref().map(Space::room);
        let keep = move || {
            if room
                .iter_mut()
                .all(|room| room.add(Space::ENTRY + blob.len() as u64).is_ok())
            {
                cache.keep_blob(&digest, &blob);
            }
            blob
        };
        Ok(tokio::task::spawn_blocking(keep).await?)
    }

    async fn check_signature(&self, keys: &Keys, digest: &str) -> Result<()> {
        if self
            .cache
            .signature(digest)
            .is_some_and(|bundle| keys.have_signed(digest, &bundle))
        {
            return Ok(());
        }
        let repository = self
            .repository()
            .await
            .map_err(|error| error.context("its signature is needed"))?;
        let mut fault = "it is not signed";
        // The latest come last.
        for referrer in repository
            .referrers(digest)
            .await?
            .iter()
            .rev()
            .take(MOST_REFERRERS)
        {
            match bundle_in(repository, referrer).await {
                Ok(Some(bundle)) if keys.have_signed(digest, &bundle) => {
                    self.cache.keep_signature(digest, &bundle);
                    return Ok(());
                }
                Ok(Some(_)) => fault = "it has no valid signature by a trusted key",
                Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                // One referrer that is deleted or broken must not hide a good one.
                Err(error) => tracing::debug!("cannot read the referrer {referrer}: {error}"),
                Ok(None) => {}
            }
        }
        let command = self.reference.pinned(digest).signing_command();
        let remedy = "Add its signer's key to `trust.keys`, or have it signed with cosign 3";
        Err(Error::new(
            Code::Unsigned,
            format!("{fault}, and is refused. {remedy}:\n{command}"),
        ))
    }

    async fn repository(&self) -> Result<&Repository> {
        let open = || Repository::open(self.environment, self.reference);
        self.repository
            .get_or_init(open)
            .await
            .as_ref()
            .map_err(Error::clone)
    }
}

/// None for a referrer of another kind, such as a bill of materials.
async fn bundle_in(repository: &Repository, referrer: &str) -> Result<Option<Vec<u8>>> {
    let manifest = serde_json::from_slice::<Manifest>(&repository.manifest(Some(referrer)).await?);
    let bundle = manifest
        .into_iter()
        .flat_map(|manifest| manifest.layers)
        .find(|layer| {
            layer.media_type.starts_with(BUNDLE)
                && layer.size <= MOST_BUNDLE_BYTES
                && is_digest(&layer.digest)
        });
    match bundle {
        Some(bundle) => repository.blob(&bundle).await.map(Some),
        None => Ok(None),
    }
}
