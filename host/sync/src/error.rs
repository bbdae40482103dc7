//! One error type for both ends, so that a node's failure reads like the driver's.

use std::fmt::{Display, Write};
use std::io;

use nodeferry_base::text::printable;
use nodeferry_base::{Cause, Code, Remedy};
use serde::{Deserialize, Serialize};

use crate::Summary;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The source of a pass does not exist.
    SourceMissing,
    /// Some other path does not exist.
    Missing,
    /// The disk or the quota is full.
    DiskFull,
    /// Any other failure of a file system.
    Disk,
    /// The request cannot work as it was given.
    Invalid,
    /// The peer broke the protocol, or its bytes were damaged.
    Protocol,
    /// The connection ended. Connect again, and the pass resumes.
    ConnectionLost,
    /// The direct route, a peer or a store cannot be reached.
    Unreachable,
    /// Some paths could not be copied. All the others were.
    Incomplete,
    Cancelled,
    /// The driver's [`Space`](crate::Space) is used up.
    OverQuota,
    /// The caller's [`Memory`](crate::Memory) is used up.
    OutOfMemory,
    /// A store failed as a whole.
    Store(Code),
}

/// What failed, on which node and path, and what to do next.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    #[serde(skip)]
    partial: Option<Box<Summary>>,
    #[serde(skip)]
    remedy: Option<Box<Remedy>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            partial: None,
            remedy: None,
        }
    }

    /// For a store that has failed as a whole.
    pub fn of_store(cause: &impl Cause) -> Self {
        Self {
            remedy: cause.remedy().map(Box::new),
            ..Self::new(ErrorKind::Store(cause.code()), cause.to_string())
        }
    }

    /// `action` completes "cannot …".
    pub fn disk(action: &str, path: impl Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Io;
        let cause = cause.into();
        let (kind, remedy) = match cause.kind() {
            Io::NotFound => (ErrorKind::Missing, "; check the path"),
            Io::StorageFull | Io::QuotaExceeded => {
                (ErrorKind::DiskFull, "; free some space and try again")
            }
            Io::PermissionDenied => (
                ErrorKind::Disk,
                "; check its owner and permissions, or exclude it",
            ),
            Io::ReadOnlyFilesystem => (ErrorKind::Disk, "; choose a folder on a writable volume"),
            Io::NotADirectory => (ErrorKind::Disk, "; part of the path is a file or a link"),
            _ => (ErrorKind::Disk, ""),
        };
        Self::new(kind, format!("cannot {action} {path}: {cause}{remedy}"))
    }

    /// One end of a copy is at `path` of the other.
    pub fn nested(
        inner: impl std::fmt::Display,
        outer: impl std::fmt::Display,
        path: impl std::fmt::Display,
    ) -> Self {
        Self::invalid(format!(
            "{inner} lies inside {outer}, as \"{path}\"; exclude it, or choose another folder"
        ))
    }

    pub fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "cancelled")
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// A way around the host does not work.
    pub fn unreachable(cause: impl Display) -> Self {
        Self::new(ErrorKind::Unreachable, cause.to_string())
    }

    pub fn protocol(what: impl Display) -> Self {
        Self::new(
            ErrorKind::Protocol,
            format!("refused the peer's data: {what}"),
        )
    }

    pub(crate) fn lost(cause: impl Display) -> Self {
        Self::new(
            ErrorKind::ConnectionLost,
            format!("the connection was lost: {cause}"),
        )
    }

    pub fn incomplete(failures: &[Error], summary: Summary) -> Self {
        const SHOWN: usize = 10;
        let mut message = match failures.len() {
            1 => "1 path was not copied:".to_owned(),
            count => format!("{count} paths were not copied:"),
        };
        for failure in failures.iter().take(SHOWN) {
            let _ = write!(message, "\n  {failure}");
        }
        if failures.len() > SHOWN {
            let _ = write!(message, "\n  and {} more", failures.len() - SHOWN);
        }
        Self::new(ErrorKind::Incomplete, message).after(summary)
    }

    pub(crate) fn after(self, summary: Summary) -> Self {
        Self {
            partial: Some(Box::new(summary)),
            ..self
        }
    }

    /// Names the node, and makes whatever it wrote safe to print.
    pub fn on_node(self, node: &str) -> Self {
        // Or a node could pass its error off as any other.
        let kind = match self.kind {
            ErrorKind::Store(_) => ErrorKind::Protocol,
            kind => kind,
        };
        Self::new(
            kind,
            format!("{node}: {}", printable(self.message.as_bytes())),
        )
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn is_connection_lost(&self) -> bool {
        self.kind == ErrorKind::ConnectionLost
    }

    pub fn is_cancelled(&self) -> bool {
        self.kind == ErrorKind::Cancelled
    }

    /// What the pass did copy before it failed.
    pub fn partial(&self) -> Option<&Summary> {
        self.partial.as_deref()
    }
}

impl Cause for Error {
    fn code(&self) -> Code {
        match self.kind {
            ErrorKind::SourceMissing => Code::SourceMissing,
            ErrorKind::Missing => Code::NotFound,
            ErrorKind::DiskFull => Code::DiskFull,
            ErrorKind::Disk | ErrorKind::Invalid | ErrorKind::Protocol => Code::Failure,
            ErrorKind::ConnectionLost => Code::ConnectionLost,
            ErrorKind::Unreachable => Code::Unavailable,
            ErrorKind::Incomplete => Code::Incomplete,
            ErrorKind::Cancelled => Code::Cancelled,
            ErrorKind::OverQuota | ErrorKind::OutOfMemory => Code::OverQuota,
            ErrorKind::Store(code) => code,
        }
    }

    fn remedy(&self) -> Option<Remedy> {
        self.remedy.as_deref().cloned()
    }

    fn quota(&self) -> Option<&str> {
        match self.kind {
            ErrorKind::OverQuota => Some("disk"),
            ErrorKind::OutOfMemory => Some("memory"),
            _ => None,
        }
    }
}
