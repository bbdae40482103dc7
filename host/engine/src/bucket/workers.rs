//! Runs a pass's work on threads, which block on the disk and on the bucket in turn.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nodeferry_sync::Cancel;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::error::{Error, Result};

const CANCEL_POLL: Duration = Duration::from_millis(50);
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Workers {
    runtime: Handle,
    /// Raised by the caller, or by the first failure.
    pub(super) stop: Cancel,
}

impl Workers {
    pub(super) fn new(runtime: Handle, cancel: &Cancel) -> Self {
        Self { runtime, stop: cancel.child() }
    }

    /// Starts the items in order, on up to `threads` threads. The first failure stops the rest.
    pub(super) fn each<T: Sync>(
        &self,
        items: &[T],
        threads: usize,
        work: impl Fn(&T) -> Result<()> + Sync,
    ) -> Result<()> {
        let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
        let worker = || {
            while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
                if let Err(error) = self.check().and_then(|()| work(item)) {
                    failure.lock().get_or_insert(error);
                    return self.stop.cancel();
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..threads.min(items.len()) {
                // If the system has no more threads to give, fewer do the work.
                let _ = std::thread::Builder::new().name("bucket".into()).spawn_scoped(scope, worker);
            }
            worker();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.stop.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Blocks on `work`, and drops it if the pass stops.
    pub(super) fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait_with_grace(work, Duration::ZERO)
    }

    /// The same, but lets it end first if that is quick: for a request whose outcome must be known.
    pub(super) fn see_through<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait_with_grace(work, GRACE)
    }

    fn wait_with_grace<T>(&self, work: impl Future<Output = Result<T>>, grace: Duration) -> Result<T> {
        let stopped = async {
            while !self.stop.is_cancelled() {
                sleep(CANCEL_POLL).await;
            }
            sleep(grace).await;
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                result = work => result,
                () = stopped => Err(Error::Cancelled),
            }
        })
    }
}

/// Lets one pass at a time move each key. Otherwise an older copy could land after a newer one.
#[derive(Default)]
pub(super) struct Claims {
    taken: Mutex<HashSet<String>>,
    released: Condvar,
}

pub(super) struct Claim<'a> {
    claims: &'a Claims,
    key: &'a str,
    /// Whether another pass had it first.
    pub(super) waited: bool,
}

impl Claims {
    pub(super) fn take<'a>(&'a self, key: &'a str, workers: &Workers) -> Result<Claim<'a>> {
        let (mut taken, mut waited) = (self.taken.lock(), false);
        while !taken.insert(key.to_owned()) {
            workers.check()?;
            self.released.wait_for(&mut taken, CANCEL_POLL);
            waited = true;
        }
        Ok(Claim { claims: self, key, waited })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.claims.taken.lock().remove(self.key);
        self.claims.released.notify_all();
    }
}
