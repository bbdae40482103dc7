//! Random numbers, for names and sessions that must not collide.

use std::io;

use crate::error::{Error, Result};

pub(crate) fn number() -> io::Result<u64> {
    getrandom::u64().map_err(|error| io::Error::other(error.to_string()))
}

pub(crate) fn id() -> Result<u64> {
    number().map_err(|cause| Error::disk("read", "the system's random source", cause))
}
