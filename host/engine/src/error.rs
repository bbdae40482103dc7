//! The engine's one error type. Each module keeps its own enum, and says what kind each case is.

use std::any::Any;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request or the config is wrong. Trying again cannot help.
    Usage,
    NotFound,
    /// A grant or a permission is missing.
    Denied,
    /// The thing exists already, or is in a state that forbids this.
    Conflict,
    /// A tenant has used up a quota, which [`Error::quota`] names.
    OverQuota,
    /// A request is larger than a quota allows.
    TooLarge,
    /// Something could not be reached. Trying again may help.
    Unavailable,
    Failure,
}

/// A module's own error. Implementing this lets `?` turn it into an [`Error`].
///
/// Its `Display` is the whole message: what failed, where, and what to do next.
pub trait Cause: std::error::Error + Any + Send + Sync {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failure
    }

    /// The key of the quota that was reached.
    fn quota(&self) -> Option<&str> {
        None
    }

    fn retry_after(&self) -> Option<Duration> {
        None
    }
}

/// Any failure of the engine. Its text may quote nodes and plugins: escape it for a terminal.
#[derive(Clone, Debug)]
pub struct Error {
    cause: Arc<dyn Cause>,
    context: Option<String>,
}

impl Error {
    /// An error that no caller needs to tell from others of its kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Message { kind, text: message.into() }.into()
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub fn failure(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failure, message)
    }

    /// "cannot `action` `path`", and why.
    pub fn io(action: &str, path: &Path, error: std::io::Error) -> Self {
        Self::failure(format!("cannot {action} {}: {error}", path.display()))
    }

    /// Puts `context`, such as a node or a job, in front of the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        let context = match self.context {
            Some(inner) => format!("{context}: {inner}"),
            None => context.to_string(),
        };
        Self { cause: self.cause, context: Some(context) }
    }

    pub fn kind(&self) -> ErrorKind {
        self.cause.kind()
    }

    /// The key of the quota that was reached.
    pub fn quota(&self) -> Option<&str> {
        self.cause.quota()
    }

    /// How long until trying again may help, if that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        self.cause.retry_after()
    }

    pub fn downcast_ref<C: Cause>(&self) -> Option<&C> {
        (&*self.cause as &dyn Any).downcast_ref()
    }
}

impl<C: Cause> From<C> for Error {
    fn from(cause: C) -> Self {
        Self { cause: Arc::new(cause), context: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.context {
            Some(context) => write!(f, "{context}: {}", self.cause),
            None => write!(f, "{}", self.cause),
        }
    }
}

impl std::error::Error for Error {}

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
struct Message {
    kind: ErrorKind,
    text: String,
}

impl Cause for Message {
    fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl Cause for tokio::task::JoinError {}

impl Cause for nodeferry_transport::Error {
    fn kind(&self) -> ErrorKind {
        use nodeferry_transport::Error::*;
        match self {
            Kubeconfig(_) | Malformed(_) => ErrorKind::Usage,
            Credentials(_) | Unauthorized { .. } | Forbidden { .. } => ErrorKind::Denied,
            NoSuchPod { .. } | Replaced { .. } | NoSuchContainer { .. } | NoHome { .. } => {
                ErrorKind::NotFound
            }
            Unreachable { .. } | NotRunning { .. } => ErrorKind::Unavailable,
            Refused { .. } | TooLarge { .. } | Local { .. } => ErrorKind::Failure,
            Ssh { fault, .. } => fault.kind(),
            Relayed(error) => error.downcast_ref().map_or(ErrorKind::Failure, self::Error::kind),
        }
    }
}

impl Cause for nodeferry_transport::ssh::Fault {
    fn kind(&self) -> ErrorKind {
        use nodeferry_transport::ssh::Fault::*;
        match self {
            Config(_) | NoKey | KeyFile { .. } => ErrorKind::Usage,
            Refused { .. } | HostKeyChanged(_) | HostKeyUnknown => ErrorKind::Denied,
            Forgotten => ErrorKind::NotFound,
            Unreachable(_) | Proxy(_) | Silent | Container { .. } => ErrorKind::Unavailable,
            NoProgram | CannotRun(_) | NoShell(_) => ErrorKind::Failure,
        }
    }
}

impl Cause for nodeferry_runtime::Error {
    fn kind(&self) -> ErrorKind {
        self.failure.kind()
    }

    fn quota(&self) -> Option<&str> {
        self.failure.quota()
    }

    fn retry_after(&self) -> Option<Duration> {
        self.failure.retry_after
    }
}

impl Cause for nodeferry_runtime::Failure {
    fn kind(&self) -> ErrorKind {
        use nodeferry_runtime::ErrorKind::*;
        match self.kind {
            InvalidConfig | Unloadable => ErrorKind::Usage,
            Denied => ErrorKind::Denied,
            NotFound => ErrorKind::NotFound,
            Throttled | Unavailable => ErrorKind::Unavailable,
            Conflict | NoCapacity | Other | OverLimit | Trapped | BadReply => ErrorKind::Failure,
            OverQuota(_) => ErrorKind::OverQuota,
        }
    }

    fn quota(&self) -> Option<&str> {
        match self.kind {
            nodeferry_runtime::ErrorKind::OverQuota(quota) => Some(quota),
            _ => None,
        }
    }

    fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl Cause for crate::place::PlaceError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Usage
    }
}

impl Cause for nodeferry_sync::Error {
    fn kind(&self) -> ErrorKind {
        use nodeferry_sync::ErrorKind::*;
        match nodeferry_sync::Error::kind(self) {
            Missing | SourceMissing => ErrorKind::NotFound,
            ConnectionLost | Unreachable => ErrorKind::Unavailable,
            OverQuota => ErrorKind::OverQuota,
            _ => ErrorKind::Failure,
        }
    }

    fn quota(&self) -> Option<&str> {
        (Cause::kind(self) == ErrorKind::OverQuota).then_some("disk")
    }
}
