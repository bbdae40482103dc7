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
