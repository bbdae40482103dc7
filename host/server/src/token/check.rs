//! Checks the token that a request carries.
//!
//! A server remembers the tokens that it has seen, and trusts that memory for one [`LEASE`] after it
//! last asked the store whether any was revoked. A revocation waits out the lease before it returns.
//! So it holds at once in every process, and yet a busy server reads the store only a few times a second.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_engine::Result;
use parking_lot::RwLock;

use super::{Hash, PREFIX, Token, hash};
use crate::store::Store;

pub(super) const LEASE: Duration = Duration::from_millis(250);

pub(crate) struct Tokens {
    store: Arc<dyn Store>,
    memory: RwLock<Memory>,
    renewing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Memory {
    tokens: HashMap<Hash, Arc<Token>>,
    revocations: i64,
    trusted_until: Option<Instant>,
}

impl Tokens {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, memory: RwLock::default(), renewing: tokio::sync::Mutex::default() }
    }

    /// None if the secret is unknown, revoked or expired. Whether its tenant exists is the caller's to ask.
    pub(crate) async fn check(&self, secret: &str) -> Result<Option<Arc<Token>>> {
        if !secret.starts_with(PREFIX) {
            return Ok(None);
        }
        Ok(self.find(hash(secret)).await?.filter(|token| !token.has_expired()))
    }

    /// Returns once the token has expired or been revoked, or the store cannot say that it has not.
    pub(crate) async fn ended(&self, token: &Token) {
        let mut checked_at = None;
        loop {
            tokio::time::sleep(LEASE).await;
            if token.has_expired() || self.renew_lease().await.is_err() {
                return;
            }
            let revocations = Some(self.memory.read().revocations);
            if revocations != checked_at && !self.store.has_token(&token.id).await.unwrap_or(false) {
                return;
            }
            checked_at = revocations;
        }
    }

    async fn find(&self, hash: Hash) -> Result<Option<Arc<Token>>> {
        self.renew_lease().await?;
        let revocations = {
            let memory = self.memory.read();
            if let Some(token) = memory.tokens.get(&hash) {
                return Ok(Some(Arc::clone(token)));
            }
            memory.revocations
        };
        let token = self.store.token(hash).await?.map(Arc::new);
        let mut memory = self.memory.write();
        // A revocation that was noticed meanwhile may have been this token's.
        if memory.revocations == revocations {
            memory.tokens.extend(token.clone().map(|token| (hash, token)));
        }
        Ok(token)
    }

    pub(crate) async fn renew_lease(&self) -> Result<()> {
        let arrived = Instant::now();
        let is_trusted = || self.memory.read().trusted_until.is_some_and(|end| arrived < end);
        if is_trusted() {
            return Ok(());
        }
        let _alone = self.renewing.lock().await;
        if !is_trusted() {
            // The lease starts before the read, so it has ended for any revocation that the read misses.
            let (asked, revocations) = (Instant::now(), self.store.revocations().await?);
            let mut memory = self.memory.write();
            if memory.revocations != revocations {
                memory.tokens.clear();
            }
            (memory.revocations, memory.trusted_until) = (revocations, Some(asked + LEASE));
        }
        Ok(())
    }
}
