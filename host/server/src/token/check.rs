//! Checks the token that a request carries.
//!
//! A server holds all tokens in memory, and trusts that for one [`LEASE`] after it last asked the store
//! whether any had changed. A revocation waits out the lease before it returns. So it holds at once in
//! every process, and yet no number of requests, with good tokens or bad, adds to the store's work.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::Result;
use parking_lot::RwLock;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Hash, PREFIX, Token, hash};
use crate::store::Store;

pub(super) const LEASE: Duration = Duration::from_millis(250);
/// Between two looks at the store for secrets that are unknown, and may be new.
const REST: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Tokens(Arc<Shared>);

struct Shared {
    store: Arc<dyn Store>,
    memory: RwLock<Memory>,
    asking: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Memory {
    by_hash: HashMap<Hash, Arc<Token>>,
    by_id: HashMap<String, Arc<Token>>,
    revision: Option<i64>,
    /// When the last look at the store began.
    asked: Option<Instant>,
}

impl Tokens {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self(Arc::new(Shared {
            store,
            memory: RwLock::default(),
            asking: Default::default(),
        }))
    }

    /// None if the secret is unknown, revoked or expired. Whether its tenant exists is the caller's to ask.
    pub(crate) async fn check(&self, secret: &str) -> Result<Option<Arc<Token>>> {
        if !secret.starts_with(PREFIX) {
            return Ok(None);
        }
        let arrived = Instant::now();
        let hash = hash(secret);
        let find = || self.0.memory.read().by_hash.get(&hash).cloned();
        self.renew_lease().await?;
        if find().is_none_or(|token| token.suspended) {
            self.catch_up(arrived).await?;
        }
        Ok(find().filter(|token| !token.has_expired()))
    }

    /// Whether a token that was good still is.
    pub(crate) async fn holds(&self, token: &Token) -> Result<bool> {
        self.renew_lease().await?;
        Ok(!token.has_expired() && self.0.memory.read().by_id.contains_key(&token.id))
    }

    /// Returns once the token has expired or been revoked, or the store cannot say that it has not.
    pub(crate) async fn ended(&self, token: &Token) {
        while self.holds(token).await.unwrap_or(false) {
            sleep(LEASE).await;
        }
    }

    async fn renew_lease(&self) -> Result<()> {
        let now = Instant::now();
        self.catch_up(now.checked_sub(LEASE).unwrap_or(now)).await
    }

    /// Learns all that the store knew at `time`.
    async fn catch_up(&self, time: Instant) -> Result<()> {
        if self.0.knows(time) {
            return Ok(());
        }
        // A task of its own. A stream whose client reads nothing is not polled, and would keep the lock.
        let shared = Arc::clone(&self.0);
        tokio::spawn(async move { shared.ask(time).await }).await?
    }
}

impl Shared {
    fn knows(&self, time: Instant) -> bool {
        self.memory.read().asked.is_some_and(|asked| asked > time)
    }

    async fn ask(&self, time: Instant) -> Result<()> {
        let _alone = self.asking.lock().await;
        if self.knows(time) {
            return Ok(());
        }
        let (last, known) = {
            let memory = self.memory.read();
            (memory.asked, memory.revision)
        };
        if let Some(due) = last
            .map(|last| last + REST)
            .filter(|due| *due > Instant::now())
        {
            sleep_until(due).await;
        }
        // The lease starts before the read, so it has ended for any revocation that the read misses.
        let asked = Some(Instant::now());
        let revision = Some(self.store.token_revision().await?);
        if revision == known {
            self.memory.write().asked = asked;
            return Ok(());
        }
        let tokens = self.store.tokens().await?.into_iter();
        let by_hash: HashMap<_, _> = tokens
            .map(|(hash, token)| (hash, Arc::new(token)))
            .collect();
        let by_id = by_hash
            .values()
            .map(|token| (token.id.clone(), Arc::clone(token)))
            .collect();
        *self.memory.write() = Memory {
            by_hash,
            by_id,
            revision,
            asked,
        };
        Ok(())
    }
}
