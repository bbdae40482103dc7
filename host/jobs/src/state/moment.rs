//! Time, as the state is told it.

use std::time::Instant;

use crate::status::Time;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    /// For users to read.
    pub(crate) wall: Time,
    /// For waiting.
    pub(crate) steady: Instant,
}

/// A time, and its place in the order of the job's events, which no clock can be trusted to give.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub(super) tick: u64,
    pub(super) now: Now,
}
