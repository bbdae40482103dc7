//! What the passes on one bucket share, and how their threads wait for its requests.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nodeferry_base::Environment;
use nodeferry_sync::{Cancel, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::sleep;

use crate::claims::{CANCEL_POLL, Claims};
use crate::client::Client;
use crate::error::Error;
use crate::inventory::Inventory;
use crate::parts::Buffers;
use crate::url::BucketUrl;

/// How long a cancelled pass still waits for a request whose outcome must be known.
const GRACE: Duration = Duration::from_secs(5);

pub(crate) struct Connection {
    pub(crate) runtime: Handle,
    pub(crate) environment: Environment,
    pub(crate) state_folder: PathBuf,
    pub(crate) claims: Claims,
    pub(crate) buffers: Buffers,
    /// Set once the store has refused an upload that began with a copy of an object.
    pub(crate) cannot_append: AtomicBool,
    url: BucketUrl,
    client: tokio::sync::Mutex<Option<Arc<Client>>>,
    /// By prefix. Each lasts as long as an endpoint uses it.
    inventories: Mutex<HashMap<String, Weak<Inventory>>>,
}

impl Connection {
    pub(crate) fn new(url: BucketUrl, environment: Environment, state_folder: &Path) -> Self {
        Self {
            runtime: Handle::current(),
            environment,
            state_folder: state_folder.to_owned(),
            claims: Claims::default(),
            buffers: Buffers::new(),
            cannot_append: AtomicBool::new(false),
            url,
            client: tokio::sync::Mutex::default(),
            inventories: Mutex::default(),
        }
    }

    pub(crate) fn inventory(&self, prefix: String) -> Arc<Inventory> {
        let mut inventories = self.inventories.lock();
        inventories.retain(|_, inventory| inventory.strong_count() > 0);
        inventories
            .get(&prefix)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let inventory = Arc::new(Inventory::new(prefix.clone()));
                inventories.insert(prefix, Arc::downgrade(&inventory));
                inventory
            })
    }

    /// Returns the file or folder of `kind` in the state folder that belongs to `identity`.
    pub(crate) fn state(&self, kind: &str, identity: &[&[u8]]) -> PathBuf {
        let name = blake3::hash(&identity.join(&0)).to_hex();
        self.state_folder.join(kind).join(&name[..32])
    }

    pub(crate) fn client(&self, cancel: &Cancel) -> Result<Arc<Client>> {
        self.wait(cancel, self.connect(None))
    }

    /// Blocks on `work`, and drops it if the pass is cancelled.
    pub(crate) fn wait<T>(
        &self,
        cancel: &Cancel,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T> {
        self.wait_with_grace(cancel, Duration::ZERO, work)
    }

    /// Blocks on a request. It is made again if the server says that the bucket is in another region.
    pub(crate) fn request<T>(
        &self,
        cancel: &Cancel,
        work: impl AsyncFn(&Client) -> Result<T, Error>,
    ) -> Result<T> {
        self.wait(cancel, self.in_right_region(work))
    }

    /// The same, but a cancelled pass lets it end if that is quick. A write that is dropped may still
    /// take effect, after the next pass's.
    pub(crate) fn commit<T>(
        &self,
        cancel: &Cancel,
        work: impl AsyncFn(&Client) -> Result<T, Error>,
    ) -> Result<T> {
        cancel.check()?;
        self.wait_with_grace(cancel, GRACE, self.in_right_region(work))
    }

    async fn in_right_region<T>(
        &self,
        work: impl AsyncFn(&Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match work(&*self.connect(None).await?).await {
            Err(Error::WrongRegion { region, .. }) => {
                work(&*self.connect(Some(&region)).await?).await
            }
            other => other,
        }
    }

    async fn connect(&self, region: Option<&str>) -> Result<Arc<Client>, Error> {
        let mut kept = self.client.lock().await;
        if let Some(client) = kept.as_ref().filter(|_| region.is_none()) {
            return Ok(Arc::clone(client));
        }
        let client = Client::connect(&self.environment, &self.url, region).await?;
        Ok(Arc::clone(kept.insert(Arc::new(client))))
    }

    fn wait_with_grace<T>(
        &self,
        cancel: &Cancel,
        grace: Duration,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T> {
        let cancelled = async {
            while !cancel.is_cancelled() {
                sleep(CANCEL_POLL).await;
            }
            sleep(grace).await;
        };
        let ended = self.runtime.block_on(async {
            tokio::select! {
                biased;
                result = work => Some(result),
                () = cancelled => None,
            }
        });
        let result = ended.ok_or_else(nodeferry_sync::Error::cancelled)?;
        if matches!(
            result,
            Err(Error::Unreachable { .. } | Error::BadCredentials { .. })
        ) && let Ok(mut kept) = self.client.try_lock()
        {
            // The next pass reads the settings again, and fails at once if the outage lasts.
            *kept = None;
        }
        Ok(result?)
    }
}
