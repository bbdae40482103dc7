//! Random numbers, for secrets, and for names and sessions that must not collide.

use std::io;

use crate::error::{Error, Result};

pub(crate) fn number() -> io::Result<u64> {
    getrandom::u64().map_err(|error| io::Error::other(error.to_string()))
}

pub(crate) fn id() -> Result<u64> {
    number().map_err(|cause| Error::disk("read", "the system's random source", cause))
}

pub(crate) fn bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}
