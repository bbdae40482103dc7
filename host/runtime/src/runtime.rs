//! Turns a name or a file into a compiled plugin, by way of two caches.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use wasmtime::component::Component;

use crate::cache::Cache;
use crate::error::{Error, ErrorKind, Failure};
use crate::plugin::{Compiled, Plugin};
use crate::sandbox::Sandbox;
use crate::schema;
use crate::source::PluginSource;
use crate::text::sentence;
use crate::world;

/// How many plugins stay compiled in memory, besides those in use.
const MOST_REMEMBERED: usize = 64;

/// Filled by the first load of a digest, which the others wait for.
type Slot = Arc<OnceCell<Arc<Compiled>>>;

/// Make one for a process: it reserves the address space for all calls.
#[derive(Clone)]
pub struct Runtime {
    sandbox: Arc<Sandbox>,
    cache: Option<Arc<Cache>>,
    /// By digest, the last used at the back.
    remembered: Arc<Mutex<VecDeque<(String, Slot)>>>,
}

impl Runtime {
    /// `cache_folder` keeps compiled code between runs. It is created when first needed.
    pub fn new(cache_folder: Option<PathBuf>) -> Result<Self, Failure> {
        // Runs beside the sandbox's set-up and the first load. If it cannot start, that load does its work.
        drop(std::thread::Builder::new().spawn(schema::warm_up));
        let sandbox = Arc::new(Sandbox::new()?);
        let cache = cache_folder.map(|folder| Arc::new(Cache::new(folder, sandbox.engine())));
        Ok(Self { sandbox, cache, remembered: Arc::default() })
    }

    /// Reads a file afresh each time, and compiles only contents that are new.
    pub async fn load(&self, source: &PluginSource) -> Result<Plugin, Error> {
        let compiled = self.compiled(source).await.map_err(|failure| failure.of(&source.to_string()))?;
        Ok(Plugin::new(source.clone(), compiled))
    }

    async fn compiled(&self, source: &PluginSource) -> Result<Arc<Compiled>, Failure> {
        let source = source.clone();
        let (bytes, digest) = off_thread(move || {
            let bytes = source.read()?;
            world::check_header(&bytes)?;
            let digest = digest(&bytes);
            Ok((bytes, digest))
        })
        .await?;
        let slot = self.slot(&digest);
        let compile = async {
            let (runtime, key) = (self.clone(), digest.clone());
            let component = off_thread(move || runtime.component(&key, bytes)).await?;
            Compiled::new(self.sandbox.clone(), &component, digest).await.map(Arc::new)
        };
        slot.get_or_try_init(|| compile).await.cloned()
    }

    fn slot(&self, digest: &str) -> Slot {
        let mut remembered = self.remembered.lock();
        let known = remembered.iter().position(|(known, _)| known == digest);
        let (digest, slot) = known
            .and_then(|index| remembered.remove(index))
            .unwrap_or_else(|| (digest.to_owned(), Slot::default()));
        if remembered.len() == MOST_REMEMBERED {
            remembered.pop_front();
        }
        remembered.push_back((digest, slot.clone()));
        slot
    }

    fn component(&self, digest: &str, bytes: Cow<'_, [u8]>) -> Result<Component, Failure> {
        match self.cache.as_ref().map(|cache| cache.get(digest)) {
            Some(Ok(component)) => return Ok(component),
            Some(Err(error)) => tracing::debug!("compiling {digest}, which the cache cannot give: {error}"),
            None => {}
        }
        let component = Component::from_binary(self.sandbox.engine(), &bytes).map_err(|error| {
            let cause = sentence(&format!("{error:#}"));
            ErrorKind::Unloadable
                .because(format!("is damaged, or uses what the sandbox does not offer: {cause}"))
        })?;
        if let Some(Err(error)) = self.cache.as_ref().map(|cache| cache.put(digest, &component)) {
            tracing::debug!("cannot cache the compiled code of {digest}: {error}");
        }
        Ok(component)
    }
}

/// As registries write it.
fn digest(bytes: &[u8]) -> String {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    format!("sha256:{}", sum.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome
        .map_err(|error| ErrorKind::Unloadable.because(sentence(&format!("loading it broke off: {error}"))))?
}
