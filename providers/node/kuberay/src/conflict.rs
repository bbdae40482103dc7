//! Tries a change again when another writer came first.

use nodeferry_sdk::provider::system;
use nodeferry_sdk::{ErrorKind, Result};

/// The operator writes the status after every change, so conflicts are common.
const MOST_ATTEMPTS: u64 = 30;

/// Reads, decides and writes, again if another wrote in between.
pub(crate) fn until_no_conflict<T>(mut change: impl FnMut() -> Result<T>) -> Result<T> {
    for attempt in 1..MOST_ATTEMPTS {
        match change() {
            Err(error) if error.kind == ErrorKind::Conflict => {
                system::sleep((system::random() % (20 * attempt)) as u32)
            }
            outcome => return outcome,
        }
    }
    change()
}
