//! What only a server for tenants has, and how it follows the operator's files.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_base::Result;
use nodeferry_runtime::Runtime;
use tokio::signal::unix::Signal;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::audit::{Audit, Class, Entry};
use crate::settings::{Reading, Settings};
use crate::store::{Sqlite, Store};
use crate::tenant::{Reloaded, Tenants};
use crate::tls::Tls;
use crate::token::Tokens;

/// Between two looks at the files.
const POLL: Duration = Duration::from_millis(500);
/// Between two tries while something is refused: a file that it names may have come.
const RETRY: Duration = Duration::from_secs(10);

pub(crate) struct Tenancy {
    pub(crate) tenants: Tenants,
    pub(crate) tokens: Tokens,
    pub(crate) audit: Audit,
    pub(crate) store: Arc<dyn Store>,
    settings: Arc<Settings>,
    tls: Option<Tls>,
    /// The fingerprint of the files when they were last tried. It is held throughout a reload.
    tried: Mutex<blake3::Hash>,
    refusals: parking_lot::Mutex<Vec<String>>,
}

impl Tenancy {
    pub(crate) async fn start(
        settings: Settings,
        reading: Reading,
        runtime: Runtime,
    ) -> Result<Self> {
        let store = Sqlite::open_for_server(&settings.state).await?;
        let audit = Audit::new(store.clone());
        let tenancy = Self {
            tenants: Tenants::new(store.clone(), audit.clone(), runtime),
            tokens: Tokens::new(store.clone()),
            audit,
            store,
            settings: Arc::new(settings),
            tls: reading.tls,
            tried: Mutex::new(reading.fingerprint),
            refusals: Default::default(),
        };
        let started = tenancy.tenants.reload(reading.terms).await?;
        tenancy.report(&Ok(started)).await;
        Ok(tenancy)
    }

    /// Why the files are not all in force, as of the last reload.
    pub(crate) fn refusals(&self) -> Vec<String> {
        self.refusals.lock().clone()
    }

    /// If a file is bad, everything stays as it was. Either way, the log says what came of it.
    pub(crate) async fn reload(&self) -> Result<Reloaded> {
        let reloaded = self.try_reload().await;
        if let Ok(Reloaded {
            added,
            changed,
            removed,
            ..
        }) = &reloaded
        {
            let [added, changed, removed] = [added, changed, removed].map(|names| names.join(" "));
            tracing::info!(added, changed, removed, "reloaded the tenants");
        }
        self.report(&reloaded).await;
        reloaded
    }

    /// Logs each refusal, and audits those that are new.
    async fn report(&self, reloaded: &Result<Reloaded>) {
        let of_tenant = |(name, why)| format!("tenant {name} stays as it was: {why}");
        let refusals = match reloaded {
            Ok(Reloaded { refused, .. }) => refused.iter().map(of_tenant).collect(),
            Err(error) => vec![format!(
                "cannot reload, so the tenants stay as they were: {error}"
            )],
        };
        let known = std::mem::replace(&mut *self.refusals.lock(), refusals.clone());
        for refusal in refusals {
            tracing::error!("{refusal}");
            if !known.contains(&refusal) {
                self.audit
                    .record(
                        Class::Refusal,
                        Entry {
                            detail: Some(refusal),
                            ..Entry::new("refuseReload", "")
                        },
                    )
                    .await;
            }
        }
    }

    async fn try_reload(&self) -> Result<Reloaded> {
        let mut tried = self.tried.lock().await;
        *tried = self.with_files(Settings::fingerprint).await?;
        let Reading { terms, tls, .. } = self.with_files(Settings::read).await??;
        let reloaded = self.tenants.reload(terms).await?;
        if let Some((old, new)) = self.tls.as_ref().zip(tls) {
            old.replace(&new);
        }
        Ok(reloaded)
    }

    pub(crate) async fn keep_reloading(&self, signal: &mut Signal, stop: &CancellationToken) {
        let mut before = None;
        let mut last_try = Instant::now();
        while let Some(waited) = stop.run_until_cancelled(timeout(POLL, signal.recv())).await {
            let now = self.with_files(Settings::fingerprint).await.ok();
            let tried = *self.tried.lock().await;
            // Only once it has held still: half of a file may be a good file with half of the tenants.
            let is_due =
                now != Some(tried) || (last_try.elapsed() > RETRY && !self.refusals().is_empty());
            if waited.is_ok() || (now == before && is_due) {
                _ = self.reload().await;
                last_try = Instant::now();
            }
            before = now;
        }
    }

    async fn with_files<T: Send + 'static>(&self, read: fn(&Settings) -> T) -> Result<T> {
        let settings = self.settings.clone();
        Ok(spawn_blocking(move || read(&settings)).await?)
    }
}
