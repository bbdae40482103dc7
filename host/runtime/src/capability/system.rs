//! The `system` import.

use std::time::{Duration, SystemTime};

use super::Call;
use crate::bindings::{instant, wit};
use crate::error::{ErrorKind, Failure};

pub(crate) fn random() -> Result<u64, Failure> {
    getrandom::u64().map_err(|error| {
        ErrorKind::Other.because(format!("the system gives no random bytes: {error}"))
    })
}

impl wit::system::Host for Call {
    fn now(&mut self) -> u64 {
        instant(SystemTime::now())
    }

    async fn sleep(&mut self, milliseconds: u32) {
        tokio::time::sleep(Duration::from_millis(milliseconds.into())).await;
    }

    fn random(&mut self) -> wasmtime::Result<u64> {
        Ok(random()?)
    }
}
