//! The user's terminal, as `exec -t` mirrors it on a node.

use nodeferry_base::{Error, Result};
use nodeferry_cluster::node::{Terminal, TerminalSize};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// The terminal's kind, and its size from now on.
pub(super) fn follow() -> Result<Terminal> {
    let mut resized = signal(SignalKind::window_change())
        .map_err(|error| Error::failure(format!("cannot follow the terminal's size: {error}")))?;
    let (sizes, size) = watch::channel(current_size());
    tokio::spawn(async move {
        while resized.recv().await.is_some() && sizes.send(current_size()).is_ok() {}
    });
    Ok(Terminal {
        kind: std::env::var("TERM").unwrap_or_else(|_| "xterm".into()),
        size,
    })
}

fn current_size() -> TerminalSize {
    [stdout(), stdin(), stderr()]
        .into_iter()
        .filter_map(|stream| tcgetwinsize(stream).ok())
        .find(|size| size.ws_col > 0)
        .map_or(
            TerminalSize {
                rows: 24,
                columns: 80,
            },
            |size| TerminalSize {
                rows: size.ws_row,
                columns: size.ws_col,
            },
        )
}

/// Passes every key, Ctrl-C too, to the node. Dropping it restores the terminal.
pub(super) struct RawMode(Termios);

impl RawMode {
    /// None if the input is no terminal.
    pub(super) fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal is gone.
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
