//! How a pass spreads its work over threads.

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
