//! Lets one pass at a time change each path. Otherwise an older copy could land after a newer one.

use std::collections::HashSet;
use std::time::Duration;

use nodeferry_sync::{Cancel, Result};
use parking_lot::{Condvar, Mutex};

pub(crate) const CANCEL_POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Claims {
    taken: Mutex<HashSet<Vec<u8>>>,
    released: Condvar,
}

pub(crate) struct Claim<'a> {
    claims: &'a Claims,
    names: Vec<Vec<u8>>,
}

impl Claims {
    /// Waits until all of `names` are free, and takes them at once, so that no two passes wait for each other.
    pub(crate) fn take(&self, names: Vec<Vec<u8>>, cancel: &Cancel) -> Result<Claim<'_>> {
        let mut taken = self.taken.lock();
        while names.iter().any(|name| taken.contains(name)) {
            cancel.check()?;
            self.released.wait_for(&mut taken, CANCEL_POLL);
        }
        taken.extend(names.iter().cloned());
        Ok(Claim {
            claims: self,
            names,
        })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut taken = self.claims.taken.lock();
        for name in &self.names {
            taken.remove(name);
        }
        self.claims.released.notify_all();
    }
}
