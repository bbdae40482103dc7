//! Whose turn it is to change something. A provider may take minutes, so clusters take separate turns.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard, Semaphore};

/// How long a piece of work in a [`StartQueue`] holds up the next.
const HEAD_START: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Turns {
    each: parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>,
    all: RwLock<()>,
}

impl Turns {
    /// To change the thing with this name.
    pub(super) async fn take(&self, name: &str) -> (OwnedMutexGuard<()>, RwLockReadGuard<'_, ()>) {
        let lock = {
            let mut each = self.each.lock();
            each.retain(|_, lock| lock.strong_count() > 0);
            let lock = each.get(name).and_then(Weak::upgrade).unwrap_or_default();
            each.insert(name.to_owned(), Arc::downgrade(&lock));
            lock
        };
        (lock.lock_owned().await, self.all.read().await)
    }

    /// To change what any cluster may depend on.
    pub(super) async fn take_all(&self) -> RwLockWriteGuard<'_, ()> {
        self.all.write().await
    }
}

/// Starts the work of many tenants a few at a time, where all at once would take a thread each.
/// One that is slow loses its place, and so stops no other.
pub(super) struct StartQueue(Semaphore);

impl StartQueue {
    pub(super) fn new() -> Self {
        Self(Semaphore::new(8))
    }

    pub(super) async fn join<Work: Future>(&self, start: impl FnOnce() -> Work) -> Work::Output {
        let place = self.0.acquire().await;
        let mut work = Box::pin(start());
        if let Ok(output) = tokio::time::timeout(HEAD_START, &mut work).await {
            return output;
        }
        drop(place);
        work.await
    }
}
