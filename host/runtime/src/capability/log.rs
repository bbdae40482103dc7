//! The `log` import.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Call;
use crate::bindings::wit::log::{Host, Level};
use crate::limits::LOG_BYTES;
use crate::text::{paragraph, sentence};

/// What a line costs besides its text, so that empty ones are not free.
const LINE_BYTES: usize = 128;

pub(crate) struct Log {
    plugin: Arc<str>,
    written: usize,
    last_error: Arc<Mutex<Option<String>>>,
}

impl Log {
    pub(super) fn new(plugin: Arc<str>) -> Self {
        Self {
            plugin,
            written: 0,
            last_error: Arc::default(),
        }
    }

    /// Outlives the call, to explain its trap: this is how a panic's message gets out.
    pub(crate) fn last_error(&self) -> Arc<Mutex<Option<String>>> {
        self.last_error.clone()
    }
}

impl Host for Call {
    fn write(&mut self, level: Level, message: String) {
        let Log {
            plugin,
            written,
            last_error,
        } = &mut self.log;
        let is_panic = level == Level::Error && message.starts_with("panicked");
        let message = if is_panic {
            paragraph(&message)
        } else {
            sentence(&message)
        };
        if level == Level::Error {
            *last_error.lock() = Some(message.clone());
        }
        if *written > LOG_BYTES || is_panic {
            return;
        }
        *written += message.len() + LINE_BYTES;
        match level {
            _ if *written > LOG_BYTES => {
                tracing::warn!(target: "plugin", "plugin {plugin}: logs too much; the rest of this call's is dropped");
            }
            Level::Debug => tracing::debug!(target: "plugin", "plugin {plugin}: {message}"),
            Level::Info => tracing::info!(target: "plugin", "plugin {plugin}: {message}"),
            Level::Warn => tracing::warn!(target: "plugin", "plugin {plugin}: {message}"),
            Level::Error => tracing::error!(target: "plugin", "plugin {plugin}: {message}"),
        }
    }
}
