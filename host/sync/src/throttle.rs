//! A bandwidth limit.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Cancel, Result};

/// Idle time that may be made up for. Without it, every oversleep would lower the rate.
const BURST: Duration = Duration::from_millis(50);

/// Clones share one allowance, so the limit holds over all nodes together.
#[derive(Clone, Debug)]
pub struct Throttle {
    bytes_per_second: NonZeroU64,
    /// When the bytes granted so far are paid for.
    paid_at: Arc<Mutex<Instant>>,
}

impl Throttle {
    pub fn new(bytes_per_second: NonZeroU64) -> Self {
        Self {
            bytes_per_second,
            paid_at: Arc::new(Mutex::new(Instant::now())),
        }
    }

    /// Books `bytes`, and returns how long to wait before moving them.
    pub fn reserve(&self, bytes: u64) -> Duration {
        let now = Instant::now();
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        let mut paid_at = self.paid_at.lock();
        *paid_at = (*paid_at).max(now.checked_sub(BURST).unwrap_or(now)) + cost;
        paid_at.saturating_duration_since(now)
    }

    pub(crate) fn take(&self, bytes: u64, cancel: &Cancel) -> Result<()> {
        cancel.sleep(self.reserve(bytes))
    }
}
