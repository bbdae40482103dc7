//! Messages for the user. In a native test they go to standard error.

use crate::bindings::log::Level;

pub fn debug(message: impl AsRef<str>) {
    write(Level::Debug, message.as_ref());
}

pub fn info(message: impl AsRef<str>) {
    write(Level::Info, message.as_ref());
}

pub fn warn(message: impl AsRef<str>) {
    write(Level::Warn, message.as_ref());
}

pub fn error(message: impl AsRef<str>) {
    write(Level::Error, message.as_ref());
}

fn write(level: Level, message: &str) {
    if cfg!(target_family = "wasm") {
        crate::bindings::log::write(level, message);
    } else {
        eprintln!("{level:?}: {message}");
    }
}

/// A panic in Wasm is a bare trap. The host quotes the last error that was logged before one.
pub(crate) fn report_panics() {
    if cfg!(target_family = "wasm") {
        std::panic::set_hook(Box::new(|panic| {
            let message = panic.payload_as_str().unwrap_or("no message");
            match panic.location() {
                Some(place) => error(format!("panicked at {place}: {message}")),
                None => error(format!("panicked: {message}")),
            }
        }));
    }
}
