//! Ctrl-C and SIGTERM, for commands that must tidy up on nodes before they exit.

use std::sync::{Arc, OnceLock};

use nodeferry_engine::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Remembers the first signal.
pub(crate) struct Interrupt(Arc<OnceLock<u8>>);

impl Interrupt {
    /// Calls `stop` at the first signal. A second one ends the process at once.
    pub(crate) fn on_signal(stop: impl Fn() + Send + 'static) -> Result<Self> {
        let listen =
            |kind| signal(kind).map_err(|error| Error::failure(format!("cannot handle signals: {error}")));
        let (mut interrupt, mut terminate) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        let first = Arc::new(OnceLock::new());
        let seen = Arc::clone(&first);
        tokio::spawn(async move {
            loop {
                let code = tokio::select! {
                    _ = interrupt.recv() => 130,
                    _ = terminate.recv() => 143,
                };
                if seen.set(code).is_err() {
                    std::process::exit(code.into());
                }
                stop();
            }
        });
        Ok(Self(first))
    }

    /// 128 plus the signal, as a shell would report it, if one has come.
    pub(crate) fn exit_code(&self) -> Option<u8> {
        self.0.get().copied()
    }
}
