//! Lets a caller bound the memory that passes hold, as a server must for its tenants.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};

/// Bytes that count as used until the last clone of this is dropped.
pub type Charge = Arc<dyn Any + Send + Sync>;

/// Lends so many bytes, or says why it cannot.
type Lender = dyn Fn(u64) -> Result<Charge, String> + Send + Sync;

#[derive(Clone)]
pub struct Memory(Arc<Lender>);

impl Memory {
    pub fn new(lend: impl Fn(u64) -> Result<Charge, String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(lend))
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        (self.0)(bytes as u64).map_err(|why| Error::new(ErrorKind::OutOfMemory, why))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Memory")
    }
}
