//! Stops a pass from another thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// Makes a call that is blocked on a channel return.
pub(crate) trait Interrupt: Send + Sync {
    fn interrupt(&self);
}

/// Clones share one flag.
#[derive(Clone, Default)]
pub struct Cancel(Arc<Flag>);

#[derive(Default)]
struct Flag {
    raised: AtomicBool,
    listeners: Mutex<Vec<Weak<dyn Interrupt>>>,
    sleepers: Condvar,
}

impl Cancel {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn cancel(&self) {
        self.0.interrupt();
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.raised.load(Ordering::SeqCst)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() {
            Err(Error::cancelled())
        } else {
            Ok(())
        }
    }

    /// A flag that this one raises, and that can be raised alone.
    pub fn child(&self) -> Self {
        let child = Self::new();
        self.register(Arc::downgrade(&child.0) as Weak<dyn Interrupt>);
        child
    }

    /// Waits for `time`, unless it is cancelled first.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        self.0.sleepers.wait_while_for(
            &mut self.0.listeners.lock(),
            |_| !self.is_cancelled(),
            time,
        );
        self.check()
    }

    pub(crate) fn register(&self, listener: Weak<dyn Interrupt>) {
        let mut listeners = self.0.listeners.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
        drop(listeners);
        if self.is_cancelled() {
            self.cancel();
        }
    }
}

impl Interrupt for Flag {
    fn interrupt(&self) {
        self.raised.store(true, Ordering::SeqCst);
        let listeners = std::mem::take(&mut *self.listeners.lock());
        self.sleepers.notify_all();
        listeners
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|listener| listener.interrupt());
    }
}
