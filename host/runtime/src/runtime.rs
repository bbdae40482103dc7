//! Turns a name or a file into a compiled plugin, by way of two caches.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use wasmtime::component::Component;

use crate::cache::Cache;
use crate::compiler::{Bill, Compiler};
use crate::error::{Error, ErrorKind, Failure};
use crate::limits::Limits;
use crate::plugin::{Compiled, Plugin};
use crate::sandbox::{CALLS_OF_ONE_USER, CALLS_OF_TENANTS, Sandbox};
use crate::schema;
use crate::share::Share;
use crate::source::{PluginSource, digest};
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
    compiler: Arc<Compiler>,
    cache: Option<Arc<Cache>>,
    /// By digest, the last used at the back.
    remembered: Arc<Mutex<VecDeque<(String, Slot)>>>,
    /// Tenants' plugins, by digest. They stay only while some tenant uses them, and is charged for it.
    in_use: Arc<Mutex<HashMap<String, Weak<Compiled>>>>,
    share: Option<Arc<Share>>,
}

impl Runtime {
    /// `cache_folder` keeps compiled code between runs. It is created when first needed.
    pub fn new(cache_folder: Option<PathBuf>, compiler: Compiler) -> Result<Self, Failure> {
        Self::with_pool(CALLS_OF_ONE_USER, cache_folder, compiler)
    }

    /// The same, with room for the calls of many. Each tenant uses it through [`Self::sharing`].
    pub fn for_tenants(cache_folder: Option<PathBuf>, compiler: Compiler) -> Result<Self, Failure> {
        Self::with_pool(CALLS_OF_TENANTS, cache_folder, compiler)
    }

    /// This runtime, with all that its plugins spend counted against `share`.
    #[must_use]
    pub fn sharing(self, share: Arc<Share>) -> Self {
        Self {
            share: Some(share),
            ..self
        }
    }

    fn with_pool(
        calls: u32,
        cache_folder: Option<PathBuf>,
        compiler: Compiler,
    ) -> Result<Self, Failure> {
        // Runs beside the sandbox's set-up and the first load. If it cannot start, that load does its work.
        drop(std::thread::Builder::new().spawn(schema::warm_up));
        let sandbox = Arc::new(Sandbox::new(calls)?);
        let cache = cache_folder.map(|folder| Arc::new(Cache::new(folder, sandbox.engine())));
        Ok(Self {
            sandbox,
            compiler: Arc::new(compiler),
            cache,
            remembered: Arc::default(),
            in_use: Arc::default(),
            share: None,
        })
    }

    /// Reads a file afresh each time, and compiles only contents that are new.
    pub async fn load(&self, source: &PluginSource, limits: &Limits) -> Result<Plugin, Error> {
        let readable = source.clone();
        self.plugin(source, move || readable.read(), limits).await
    }

    /// Loads a component that the caller has got from `source`.
    pub async fn load_bytes(
        &self,
        source: &PluginSource,
        bytes: Vec<u8>,
        limits: &Limits,
    ) -> Result<Plugin, Error> {
        self.plugin(source, || Ok(bytes.into()), limits).await
    }

    async fn plugin(
        &self,
        source: &PluginSource,
        read: impl FnOnce() -> Result<Cow<'static, [u8]>, Failure> + Send + 'static,
        limits: &Limits,
    ) -> Result<Plugin, Error> {
        let compiled = async {
            let (digest, bytes) = off_thread(|| {
                let bytes = read()?;
                world::check_header(&bytes)?;
                Ok((digest(&bytes), bytes))
            })
            .await?;
            if let Some(compiled) = self.in_use.lock().get(&digest).and_then(Weak::upgrade) {
                return Ok(compiled);
            }
            let slot = self.slot(&digest);
            // A built-in is compiled for all, and not at the cost of whoever is first to use it.
            let payer = self
                .share
                .as_ref()
                .filter(|_| !matches!(source, PluginSource::BuiltIn(_)));
            let paying = payer.filter(|_| !slot.initialized());
            let _forgetting = paying.map(|_| Forgetting(self, &digest));
            let bill = &match paying {
                Some(share) => Some(Bill::open(share).await?),
                None => None,
            };
            let compile = async {
                let component = self
                    .component(&digest, &bytes, limits, bill.as_ref())
                    .await?;
                Compiled::new(self.sandbox.clone(), &component, digest.clone(), payer)
                    .await
                    .map(Arc::new)
            };
            let compiled = Arc::clone(slot.get_or_try_init(|| compile).await?);
            if paying.is_some() {
                let mut in_use = self.in_use.lock();
                in_use.retain(|_, compiled| compiled.strong_count() > 0);
                in_use.insert(digest.clone(), Arc::downgrade(&compiled));
            }
            Ok::<_, Failure>(compiled)
        };
        let plugin = compiled
            .await
            .and_then(|compiled| Plugin::new(source.clone(), compiled, self.share.clone()));
        plugin.map_err(|failure| failure.of(&source.to_string()))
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

    async fn component(
        &self,
        digest: &str,
        bytes: &[u8],
        limits: &Limits,
        bill: Option<&Bill<'_>>,
    ) -> Result<Component, Failure> {
        if let Some(cache) = self.cache.clone() {
            let key = digest.to_owned();
            match off_thread(move || Ok(cache.get(&key))).await? {
                Ok(component) => return Ok(component),
                Err(error) => {
                    tracing::debug!("compiling {digest}, which the cache cannot give: {error}")
                }
            }
        }
        let code = self
            .compiler
            .compile(bytes, self.sandbox.layout(), limits, bill)
            .await?;
        let runtime = self.clone();
        let digest = digest.to_owned();
        off_thread(move || runtime.admit(&digest, &code)).await
    }

    /// Loads and caches what the compiler has just made.
    fn admit(&self, digest: &str, code: &[u8]) -> Result<Component, Failure> {
        #[expect(unsafe_code)]
        // SAFETY: our own compiler wrote these bytes to a pipe of ours, and then exited cleanly.
        let component =
            unsafe { Component::deserialize(self.sandbox.engine(), code) }.map_err(|error| {
                let cause = sentence(&format!("{error:#}"));
                ErrorKind::Unloadable.because(format!("does not fit the sandbox: {cause}"))
            })?;
        if let Some(Err(error)) = self.cache.as_ref().map(|cache| cache.put(digest, code)) {
            tracing::debug!("cannot cache the compiled code of {digest}: {error}");
        }
        Ok(component)
    }
}

/// Takes a digest out of those that are remembered, however its load ends.
struct Forgetting<'a>(&'a Runtime, &'a str);

impl Drop for Forgetting<'_> {
    fn drop(&mut self) {
        self.0
            .remembered
            .lock()
            .retain(|(digest, _)| digest != self.1);
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| {
        ErrorKind::Unloadable.because(sentence(&format!("loading it broke off: {error}")))
    })?
}
