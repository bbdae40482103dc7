//! A way for data that may or may not be open. It is tried in the background, so that no relay waits for it.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// A way that was closed is left untried for this long.
pub(super) const RESPITE: Duration = Duration::from_secs(60);

pub(crate) struct Way<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
    pub(crate) began: Instant,
}

enum State<T> {
    Opening,
    Open(T),
    Closed { cause: String, since: Instant },
}

impl<T: Clone + Send + 'static> Way<T> {
    /// Runs `open` on a thread of its own. An error closes the way, even if it was open by then.
    pub(super) fn start(
        open: impl FnOnce(&Self) -> Result<(), String> + Send + 'static,
    ) -> Arc<Self> {
        let way = Arc::new(Self {
            state: Mutex::new(State::Opening),
            changed: Condvar::new(),
            began: Instant::now(),
        });
        let shared = way.clone();
        let run = move || open(&shared).unwrap_or_else(|cause| shared.close(cause));
        if let Err(cause) = thread::Builder::new().name("way".into()).spawn(run) {
            way.close(cause.to_string());
        }
        way
    }

    pub(super) fn open(&self, value: T) {
        self.set(State::Open(value));
    }

    pub(crate) fn close(&self, cause: String) {
        self.set(State::Closed {
            cause,
            since: Instant::now(),
        });
    }

    fn set(&self, new: State<T>) {
        let mut state = self.state.lock();
        if !matches!(*state, State::Closed { .. }) {
            *state = new;
        }
        self.changed.notify_all();
    }

    pub(crate) fn is_opening(&self) -> bool {
        matches!(*self.state.lock(), State::Opening)
    }

    /// None unless it is open.
    pub(crate) fn get(&self) -> Option<T> {
        match &*self.state.lock() {
            State::Open(value) => Some(value.clone()),
            State::Opening | State::Closed { .. } => None,
        }
    }

    pub(super) fn is_closed_for(&self, time: Duration) -> bool {
        matches!(*self.state.lock(), State::Closed { since, .. } if since.elapsed() >= time)
    }

    /// Waits while it is opening, for at most `patience`. Returns why it is closed, if it is.
    pub(crate) fn wait(&self, patience: Duration) -> Option<String> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(
            &mut state,
            |state| matches!(state, State::Opening),
            patience,
        );
        match &*state {
            State::Closed { cause, .. } => Some(cause.clone()),
            State::Opening | State::Open(_) => None,
        }
    }
}
