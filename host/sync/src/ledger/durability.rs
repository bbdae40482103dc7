//! Which of a ledger's records would survive a power cut at the destination.
//!
//! Waiting for the disk after each file would halve a copy's speed. So records are grouped in
//! periods, and a flush of the destination makes all the periods before it durable at once. The
//! others are trusted only for as long as the destination stays mounted.

use crate::{Stamp, Timestamp};

/// After this many seconds a pass flushes, which by then has little left to write.
const LONGEST_PERIOD: u64 = 600;

#[derive(Clone, Copy, Default)]
pub(super) struct Durability {
    pub(super) mount: Option<Stamp>,
    pub(super) period: u32,
    pub(super) began: Timestamp,
    pub(super) durable_before: u32,
    /// The period of the latest record.
    latest: Option<u32>,
}

impl Durability {
    /// Returns the period of a record that is set now.
    pub(super) fn note_record(&mut self) -> u32 {
        *self.latest.insert(self.period)
    }

    pub(super) fn is_durable(&self, period: u32) -> bool {
        period < self.durable_before
    }

    pub(super) fn has_unflushed(&self) -> bool {
        self.latest.is_some_and(|period| !self.is_durable(period))
    }

    /// A flush is due at once, or a host that starts in a new container each time would check the
    /// same files at every run.
    pub(super) fn remount(&mut self, mount: Stamp) {
        self.mount = Some(mount);
        self.began = Timestamp::default();
    }

    pub(super) fn is_flush_due(&self, now: Timestamp) -> bool {
        self.has_unflushed() && now.seconds.abs_diff(self.began.seconds) > LONGEST_PERIOD
    }
}
