//! The `state` import.

use super::{Access, Call};
use crate::bindings::wit::state::{Error, Host, Snapshot};
use crate::error::{ErrorKind, Failure};
use crate::limits::check_state;

fn name(access: &Access) -> Result<&str, Failure> {
    access
        .state_name
        .as_deref()
        .ok_or_else(|| ErrorKind::Denied.because("this call may use no state"))
}

impl Host for Call {
    async fn load(&mut self) -> Result<Snapshot, Error> {
        let access = self.access()?;
        let snapshot = access.backends.state.load(name(&access)?).await?;
        Ok(Snapshot {
            value: snapshot.value,
            revision: snapshot.revision,
            extra: Vec::new(),
        })
    }

    async fn swap(&mut self, revision: u64, value: Vec<u8>) -> Result<bool, Error> {
        let access = self.access()?;
        check_state(&value)?;
        Ok(access
            .backends
            .state
            .swap(name(&access)?, revision, value)
            .await?)
    }
}
