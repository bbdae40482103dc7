//! Charges a tenant for the compiling of its own components.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::MutexGuard;

use crate::error::Failure;
use crate::share::Share;

/// The unit of the times in `/proc`.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// Paid when it is dropped: a component that has been compiled is loaded too, even on credit.
pub(crate) struct Bill<'a> {
    pub(super) share: &'a Share,
    owed: Mutex<Duration>,
    _turn: MutexGuard<'a, ()>,
}

/// Adds a child's processor time to the bill when it is dropped, which must be before the child is reaped.
pub(super) struct Clock<'a> {
    owed: &'a Mutex<Duration>,
    child: u32,
    started: Instant,
}

impl<'a> Bill<'a> {
    pub(crate) async fn open(share: &'a Share) -> Result<Self, Failure> {
        let turn = share.compiling.lock().await;
        share.pay_cpu_debt().await?;
        Ok(Self {
            share,
            owed: Mutex::default(),
            _turn: turn,
        })
    }

    pub(super) fn time(&self, child: u32) -> Clock<'_> {
        Clock {
            owed: &self.owed,
            child,
            started: Instant::now(),
        }
    }
}

impl Drop for Bill<'_> {
    fn drop(&mut self) {
        self.share.charge_compiling(*self.owed.get_mut());
    }
}

impl Drop for Clock<'_> {
    fn drop(&mut self) {
        *self.owed.lock() += processor_time(self.child).unwrap_or_else(|| self.started.elapsed());
    }
}

fn processor_time(process: u32) -> Option<Duration> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let user_and_system = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    CLOCK_TICK.checked_mul(
        user_and_system
            .map(|ticks| ticks.parse::<u32>().ok())
            .sum::<Option<u32>>()?,
    )
}
