//! Short ways to make the contract's error.

use crate::{Error, ErrorKind};

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// `message` is for people: say what failed, and what to do next.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            retry_after_ms: None,
            launch_category: None,
            extra: Vec::new(),
        }
    }

    pub fn invalid_config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidConfig, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn other(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Other("failed".to_owned()), message)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::other(format!("unexpected JSON: {error}"))
    }
}
