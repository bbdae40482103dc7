//! Advances the engine's epoch, but only while a guest runs: an idle host never wakes.
//!
//! It has an OS thread, because spinning guests may hold every thread of the async runtime.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, Thread};
use std::time::Duration;

use wasmtime::Engine;

/// The longest that a guest keeps a thread from other work.
const TICK: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Shared {
    running_guests: AtomicUsize,
    stopped: AtomicBool,
}

pub(super) struct Ticker {
    shared: Arc<Shared>,
    thread: Thread,
}

/// Ticks go on while one of these exists.
pub(super) struct Ticking<'a>(&'a Shared);

impl Ticker {
    pub(super) fn start(engine: Engine) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let state = shared.clone();
        let handle = thread::Builder::new()
            .name("epoch".to_owned())
            .spawn(move || {
                while !state.stopped.load(SeqCst) {
                    if state.running_guests.load(SeqCst) == 0 {
                        thread::park();
                    }
                    thread::sleep(TICK);
                    engine.increment_epoch();
                }
            })?;
        Ok(Self {
            shared,
            thread: handle.thread().clone(),
        })
    }

    pub(super) fn keep_ticking(&self) -> Ticking<'_> {
        if self.shared.running_guests.fetch_add(1, SeqCst) == 0 {
            self.thread.unpark();
        }
        Ticking(&self.shared)
    }
}

impl Drop for Ticking<'_> {
    fn drop(&mut self) {
        self.0.running_guests.fetch_sub(1, SeqCst);
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.thread.unpark();
    }
}
