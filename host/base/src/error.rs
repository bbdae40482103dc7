//! The host's one error type. A crate keeps an enum of its own, and gives each case a [`Code`].

use std::any::Any;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::remedy::Remedy;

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

/// Which error it is. Programs go by this, and never by the words of a message.
///
/// A code that is named like an [`ErrorKind`] says no more than that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(
    feature = "host",
    derive(schemars::JsonSchema),
    schemars(rename = "ErrorCode")
)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    Usage,
    NotFound,
    Denied,
    Conflict,
    OverQuota,
    TooLarge,
    Unavailable,
    /// A config file that was only found needs the user's consent.
    Untrusted,
    /// An operator's request names no tenant.
    NoTenant,
    NoCredentials,
    BadCredentials,
    /// An SSH host's key is unknown, or has changed.
    HostKey,
    /// No trusted key has signed the plugin.
    Unsigned,
    /// The source of a copy does not exist.
    SourceMissing,
    /// Some paths could not be copied. All the others were.
    Incomplete,
    DiskFull,
    /// The connection to a node ended. A new one resumes the copy.
    ConnectionLost,
    Cancelled,
    Throttled,
    NoCapacity,
    /// Nodes that were launched did not come to run.
    NotRunning,
    PluginUnloadable,
    PluginOverLimit,
    /// A plugin trapped, or its answer broke the contract.
    PluginBroken,
    /// A client also takes a code that it does not know for this.
    #[serde(other)]
    Failure,
}

impl Code {
    pub fn kind(self) -> ErrorKind {
        use Code::*;
        match self {
            Usage | Untrusted | NoTenant | PluginUnloadable => ErrorKind::Usage,
            NotFound | SourceMissing => ErrorKind::NotFound,
            Denied | NoCredentials | BadCredentials | HostKey | Unsigned => ErrorKind::Denied,
            Conflict => ErrorKind::Conflict,
            OverQuota => ErrorKind::OverQuota,
            TooLarge => ErrorKind::TooLarge,
            Unavailable | ConnectionLost | Throttled => ErrorKind::Unavailable,
            Incomplete | DiskFull | Cancelled | NoCapacity | NotRunning | PluginOverLimit
            | PluginBroken | Failure => ErrorKind::Failure,
        }
    }
}

impl From<ErrorKind> for Code {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Usage => Self::Usage,
            ErrorKind::NotFound => Self::NotFound,
            ErrorKind::Denied => Self::Denied,
            ErrorKind::Conflict => Self::Conflict,
            ErrorKind::OverQuota => Self::OverQuota,
            ErrorKind::TooLarge => Self::TooLarge,
            ErrorKind::Unavailable => Self::Unavailable,
            ErrorKind::Failure => Self::Failure,
        }
    }
}

/// A crate's own error. Implementing this lets `?` turn it into an [`Error`].
///
/// Its `Display` says what failed and where. It also says what to do next, unless that is a [`Remedy`].
pub trait Cause: std::error::Error + Any + Send + Sync {
    fn code(&self) -> Code {
        Code::Failure
    }

    fn remedy(&self) -> Option<Remedy> {
        None
    }

    /// The key of the quota that was reached.
    fn quota(&self) -> Option<&str> {
        None
    }

    fn retry_after(&self) -> Option<Duration> {
        None
    }
}

/// Any failure of the host. Its text may quote nodes and plugins, so escape it for a terminal.
#[derive(Clone, Debug)]
pub struct Error {
    cause: Arc<dyn Cause>,
    context: Option<String>,
    remedy: Option<Remedy>,
}

impl Error {
    pub fn new(code: impl Into<Code>, message: impl Into<String>) -> Self {
        Message {
            code: code.into(),
            text: message.into(),
        }
        .into()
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
        let context = match &self.context {
            Some(inner) => format!("{context}: {inner}"),
            None => context.to_string(),
        };
        Self {
            context: Some(context),
            ..self
        }
    }

    /// Gives it another remedy, or none. A caller uses this when it knows better what its user can do.
    #[must_use]
    pub fn with_remedy(self, remedy: impl Into<Option<Remedy>>) -> Self {
        Self {
            remedy: remedy.into(),
            ..self
        }
    }

    pub fn code(&self) -> Code {
        self.cause.code()
    }

    pub fn kind(&self) -> ErrorKind {
        self.code().kind()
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
        Self {
            remedy: cause.remedy(),
            cause: Arc::new(cause),
            context: None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(context) = &self.context {
            write!(f, "{context}: ")?;
        }
        write!(f, "{}", self.cause)?;
        match &self.remedy {
            Some(remedy) if remedy.has_own_line() => write!(f, "\n{remedy}"),
            Some(remedy) => write!(f, ". {remedy}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
struct Message {
    code: Code,
    text: String,
}

impl Cause for Message {
    fn code(&self) -> Code {
        self.code
    }
}

#[cfg(feature = "host")]
impl Cause for tokio::task::JoinError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remedy_follows_the_message_and_can_be_taken_off_without_reading_it() {
        let error = Error::new(Code::NoCredentials, "no keys")
            .with_remedy(Remedy::AwsKeys)
            .context("job a");
        assert!(
            error
                .to_string()
                .starts_with("job a: no keys. Set AWS_ACCESS_KEY_ID")
        );
        assert_eq!(
            (error.code(), error.kind()),
            (Code::NoCredentials, ErrorKind::Denied)
        );
        assert_eq!(error.with_remedy(None).to_string(), "job a: no keys");
    }
}
