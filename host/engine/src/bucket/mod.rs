//! Copies between the driver and `s3://` or `gs://` buckets.
//!
//! A [`Pass`] here mirrors the sync crate's, and like it blocks: call it from `spawn_blocking`. It
//! surveys both ends, plans from what differs, and then uploads, downloads or prunes.

mod compare;
mod delivery;
mod download;
mod error;
mod flight;
mod kept;
mod layout;
mod leftovers;
mod links;
mod parts;
mod pass;
mod plan;
mod reading;
mod record;
mod remove;
mod renames;
mod replaced;
mod round;
mod salvage;
mod send;
mod store;
mod survey;
mod unfinished;
mod upload;
mod url;
mod workers;

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeferry_sync::{Cancel, Kind, PRIVATE_FOLDER};
use parking_lot::Mutex;
use tokio::runtime::Handle;

pub use self::error::Error;
use self::error::Result;
pub use self::pass::{Direction, Pass};
use self::record::Record;
use self::store::{Metadata, Store};
pub use self::url::BucketUrl;
use self::workers::{Claims, Workers};
use crate::Environment;

/// An object or a folder in a bucket. Clones share connections, and passes on them may overlap.
#[derive(Clone)]
pub struct Bucket {
    url: BucketUrl,
    recorded: bool,
    shared: Arc<Shared>,
}

struct Shared {
    runtime: Handle,
    environment: Environment,
    state_folder: PathBuf,
    store: tokio::sync::Mutex<Option<Arc<Store>>>,
    records: Mutex<HashMap<PathBuf, Arc<Record>>>,
    claims: Claims,
}

impl Bucket {
    /// Connects on first use. Call this inside a tokio runtime, which then carries its requests.
    pub fn new(url: BucketUrl, environment: Environment, state_folder: &Path) -> Self {
        let shared = Shared {
            runtime: Handle::current(),
            environment,
            state_folder: state_folder.to_owned(),
            store: tokio::sync::Mutex::default(),
            records: Mutex::default(),
            claims: Claims::default(),
        };
        Self { url, recorded: true, shared: Arc::new(shared) }
    }

    pub fn url(&self) -> &BucketUrl {
        &self.url
    }

    pub fn join(&self, name: &str) -> Result<Self> {
        Ok(Self { url: self.url.join(name)?, ..self.clone() })
    }

    /// Keeps no record of passes: for when the driver's end is a temporary folder.
    #[must_use]
    pub(crate) fn unrecorded(&self) -> Self {
        Self { recorded: false, ..self.clone() }
    }

    /// What is there. A key that is both an object and a folder of others counts as the folder.
    pub fn kind(&self) -> Result<Option<Kind>> {
        self.connected(&Cancel::new(), |store, workers| workers.wait(survey::kind(store, &self.url)))
    }

    /// Fails unless the place can be listed and, if `writes`, written to. It makes no object: it
    /// begins an upload, and abandons it.
    pub(crate) fn probe(&self, writes: bool) -> Result<()> {
        self.connected(&Cancel::new(), |store, workers| {
            workers.wait(async {
                store.has_any(&self.url.prefix()).await?;
                if !writes {
                    return Ok(());
                }
                let key = format!("{}{PRIVATE_FOLDER}/doctor", self.url.prefix());
                store.abort(&key, &store.begin(&key, &Metadata::default()).await?).await
            })
        })
    }

    /// Runs `work`, and runs it again if its first request finds the bucket in another region.
    fn connected<T>(&self, cancel: &Cancel, work: impl Fn(&Store, &Workers) -> Result<T>) -> Result<T> {
        let attempt = |region: Option<&str>| {
            let workers = Workers::new(self.shared.runtime.clone(), cancel);
            let store = workers.wait(self.store(region))?;
            let result = work(&store, &workers);
            if matches!(result, Err(Error::Unreachable { .. } | Error::BadCredentials { .. })) {
                // The next pass reads the settings again, and fails at once if the outage lasts.
                if let Ok(mut kept) = self.shared.store.try_lock() {
                    *kept = None;
                }
            }
            result
        };
        match attempt(None) {
            Err(Error::WrongRegion { region, .. }) => attempt(Some(&region)),
            other => other,
        }
    }

    async fn store(&self, region: Option<&str>) -> Result<Arc<Store>> {
        let mut kept = self.shared.store.lock().await;
        match kept.as_ref().filter(|_| region.is_none()) {
            Some(store) => Ok(store.clone()),
            None => {
                let store = Store::connect(&self.shared.environment, &self.url, region).await?;
                Ok(kept.insert(Arc::new(store)).clone())
            }
        }
    }

    /// The record of copies between `driver` and this place, in either direction.
    fn record(&self, store: &Store, driver: &Path) -> Result<Arc<Record>> {
        if !self.recorded {
            return Ok(Arc::default());
        }
        let driver: PathBuf =
            std::path::absolute(driver).map_err(Error::disk("find", driver))?.components().collect();
        let file = self.state(
            "records",
            &[store.identity().as_bytes(), self.url.key.as_bytes(), driver.as_os_str().as_bytes()],
        );
        let mut records = self.shared.records.lock();
        if let Some(record) = records.get(&file) {
            return Ok(record.clone());
        }
        let record = Arc::new(Record::open(file.clone())?);
        records.insert(file, record.clone());
        Ok(record)
    }

    /// The folder for notes of this bucket's unfinished uploads.
    fn notes(&self, store: &Store) -> PathBuf {
        self.state("uploads", &[store.identity().as_bytes()])
    }

    fn state(&self, kind: &str, identity: &[&[u8]]) -> PathBuf {
        let name = blake3::hash(&identity.join(&0)).to_hex();
        self.shared.state_folder.join(kind).join(&name[..32])
    }
}
