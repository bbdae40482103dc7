//! How a pass spreads its work over threads.

use parking_lot::{Condvar, Mutex};

use std::sync::OnceLock;
use std::thread::{ScopedJoinHandle, available_parallelism};

/// How many threads scan, and how many relays carry files. Two overlap waiting even on one core.
pub(crate) fn parallelism() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| available_parallelism().map_or(2, usize::from).clamp(2, 4))
}

/// Returns a thread's result. Its panic becomes the caller's.
pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Divides `items` among so many threads, and returns all that `work` makes of them, in order.
pub(crate) fn in_shares<T: Sync, U: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&[T]) -> crate::Result<Vec<U>> + Sync,
) -> crate::Result<Vec<U>> {
    let shares = items.chunks(items.len().div_ceil(threads).max(1));
    std::thread::scope(|scope| {
        let running: Vec<_> = shares.map(|share| scope.spawn(|| work(share))).collect();
        let done: crate::Result<Vec<_>> = running.into_iter().map(join).collect();
        Ok(done?.into_iter().flatten().collect())
    })
}

/// Lets only so many threads do a thing at once.
pub(crate) struct Slots {
    free: Mutex<usize>,
    freed: Condvar,
}

pub(crate) struct Slot<'a>(&'a Slots);

impl Slots {
    pub(crate) const fn new(count: usize) -> Self {
        Self {
            free: Mutex::new(count),
            freed: Condvar::new(),
        }
    }

    pub(crate) fn take(&self) -> Slot<'_> {
        let mut free = self.free.lock();
        self.freed.wait_while(&mut free, |free| *free == 0);
        *free -= 1;
        Slot(self)
    }

    pub(crate) fn try_take(&self) -> Option<Slot<'_>> {
        let mut free = self.free.lock();
        *free = free.checked_sub(1)?;
        Some(Slot(self))
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        *self.0.free.lock() += 1;
        self.0.freed.notify_one();
    }
}
