//! Why the database cannot be used.

use nodeferry_base::{Cause, Code, Error};
use std::path::Path;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error(
        "it was written by a newer nodeferry: its schema is version {found}, and this release knows {known}. \
         Upgrade nodeferry, or restore a backup"
    )]
    Newer { found: u32, known: usize },
    #[error("it is not nodeferry's database. Check --state")]
    Foreign,
    #[error("a record is damaged ({0}). Restore a backup")]
    Damaged(#[from] serde_json::Error),
    #[error("it has been busy for too long")]
    Busy,
    #[error("{0}")]
    Sqlite(#[from] rusqlite::Error),
}

impl Cause for Fault {
    fn code(&self) -> Code {
        match self {
            Self::Sqlite(_) | Self::Busy => Code::Unavailable,
            _ => Code::Failure,
        }
    }
}

impl Fault {
    pub(super) fn of(self, path: &Path) -> Error {
        Error::from(self).context(format_args!("cannot use {}", path.display()))
    }
}
