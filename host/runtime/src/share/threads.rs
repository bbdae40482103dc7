//! Keeps a tenant's computing off the threads that serve everyone.
//!
//! Most calls take microseconds, and run where they are polled. A tenant whose calls keep holding a
//! thread for longer has them run on threads that the async runtime has first replaced, and on no
//! more of those than it has cores. The kernel then shares the processors among such tenants.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::{Bucket, Loan, Stock};

/// To hold a shared thread for longer than this at a stretch is to hold others up.
const BRIEF: Duration = Duration::from_micros(500);
/// The part of the time for which a tenant may do so, and the seconds that it may save up.
const LONG_HOLDS: (f64, f64) = (0.002, 0.01);

pub(crate) struct Threads {
    own: Arc<Stock>,
    long_holds: Mutex<Bucket>,
}

impl Threads {
    pub(super) fn new(cores: f64) -> Self {
        Self {
            own: Stock::new(cores.ceil() as u64),
            long_holds: Bucket::new(LONG_HOLDS.0, LONG_HOLDS.1).into(),
        }
    }

    pub(super) fn set_cores(&self, cores: f64) {
        self.own.set_limit(cores.ceil() as u64);
    }

    pub(crate) fn most(&self) -> usize {
        self.own.limit() as usize
    }

    /// A turn on one of the tenant's own threads, or none while it may use the shared ones.
    pub(crate) async fn turn(&self) -> Option<Loan> {
        self.long_holds.lock().wait_for(0.0, Instant::now())?;
        Some(self.own.take().await)
    }

    pub(crate) fn held_shared_for(&self, time: Duration) {
        if time > BRIEF {
            self.long_holds.lock().spend(time.as_secs_f64(), Instant::now());
        }
    }

    /// Runs `work` once another thread has taken over this one's tasks.
    pub(crate) fn aside<T>(work: impl FnOnce() -> T) -> T {
        match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
            _ => work(),
        }
    }
}
