//! Errors as the API gives them.
//!
//! A 5xx says that the server itself is at fault or is stopping. A tenant chooses its plugins, nodes
//! and buckets, so their failures are 422 and 424: no tenant can set off the operator's alarms.

use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use nodeferry_base::{Cause, Code, Error, ErrorKind};
use nodeferry_runtime::Failure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store;

pub(crate) type Reply<T> = Result<T, Problem>;

/// The body of every reply with a status of 400 or more.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{}", error.message)]
pub(crate) struct Problem {
    pub(crate) error: Box<Detail>,
    /// In place of the one that its kind implies.
    #[serde(skip)]
    status: Option<StatusCode>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ProblemDetail")]
pub(crate) struct Detail {
    pub(crate) kind: Kind,
    /// Which error it is, more exactly than its kind. Go by this, and not by the message.
    #[serde(default)]
    pub(crate) code: Option<Code>,
    /// What failed, and what to do next. It may quote nodes and plugins.
    pub(crate) message: String,
    /// The quota that the request would exceed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) quota: Option<String>,
    /// What an autoscaler groups failed launches by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) category: Option<String>,
    /// Seconds after which the same request may succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) retry_after: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "ProblemKind")]
pub(crate) enum Kind {
    Usage,
    Unauthorized,
    Denied,
    NotFound,
    Conflict,
    OverQuota,
    TooLarge,
    Unavailable,
    /// A client also takes a kind that it does not know for this.
    #[serde(other)]
    Failure,
}

impl Kind {
    fn code(self) -> Code {
        match self {
            Self::Usage => Code::Usage,
            Self::Unauthorized | Self::Denied => Code::Denied,
            Self::NotFound => Code::NotFound,
            Self::Conflict => Code::Conflict,
            Self::OverQuota => Code::OverQuota,
            Self::TooLarge => Code::TooLarge,
            Self::Unavailable => Code::Unavailable,
            Self::Failure => Code::Failure,
        }
    }
}

impl Problem {
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        let error = Detail {
            kind,
            code: Some(kind.code()),
            message: message.into(),
            quota: None,
            category: None,
            retry_after: None,
        };
        Self {
            error: Box::new(error),
            status: None,
        }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub(crate) fn denied(message: impl Into<String>) -> Self {
        Self::new(Kind::Denied, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(Kind::NotFound, message)
    }

    /// A fault of the server's own. The cause is for the operator's log, and not for the caller.
    pub(crate) fn internal(cause: impl std::fmt::Display) -> Self {
        tracing::error!("{cause}");
        Self::new(
            Kind::Failure,
            "the server failed. Its log says why: tell its operator",
        )
        .with_status(StatusCode::INTERNAL_SERVER_ERROR)
    }

    /// The server cannot serve anyone just now.
    pub(crate) fn not_ready(message: &str) -> Self {
        Self::new(Kind::Unavailable, message).with_status(StatusCode::SERVICE_UNAVAILABLE)
    }

    #[must_use]
    pub(crate) fn with_code(mut self, code: Code) -> Self {
        self.error.code = Some(code);
        self
    }

    #[must_use]
    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self {
            status: Some(status),
            ..self
        }
    }

    pub(crate) fn status(&self) -> StatusCode {
        self.status.unwrap_or(match self.error.kind {
            Kind::Usage => StatusCode::BAD_REQUEST,
            Kind::Unauthorized => StatusCode::UNAUTHORIZED,
            Kind::Denied => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Conflict => StatusCode::CONFLICT,
            Kind::OverQuota => StatusCode::TOO_MANY_REQUESTS,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::Unavailable => StatusCode::FAILED_DEPENDENCY,
            Kind::Failure => StatusCode::UNPROCESSABLE_ENTITY,
        })
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.error.retry_after?).ok()
    }

    /// Puts an extractor's refusal, which is plain text, into the API's form.
    pub(super) async fn of_rejection(response: Response) -> Self {
        let status = response.status();
        let text = axum::body::to_bytes(response.into_body(), usize::MAX)
            .await
            .unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let reason = text
            .split_once(": ")
            .filter(|(lead, _)| lead.starts_with("Failed to"));
        let message = match reason {
            Some((lead, reason)) if lead.contains("query") => format!("in the query: {reason}"),
            Some((_, reason)) => format!("in the request's body: {reason}"),
            None if text.is_empty() => status.to_string(),
            None => text.to_string(),
        };
        let problem = Self::usage(format!(
            "{message}. /v1/openapi.json describes each request"
        ));
        match status {
            _ if status.is_server_error() => Self::internal(message),
            StatusCode::UNPROCESSABLE_ENTITY => problem,
            _ => problem.with_status(status),
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        if error.downcast_ref::<store::Fault>().is_some() {
            tracing::error!("{error}");
            return Self::not_ready(
                "the server cannot use its database just now. Try again, or tell its operator",
            );
        }
        let kind = match error.kind() {
            ErrorKind::Usage => Kind::Usage,
            ErrorKind::NotFound => Kind::NotFound,
            ErrorKind::Denied => Kind::Denied,
            ErrorKind::Conflict => Kind::Conflict,
            ErrorKind::OverQuota => Kind::OverQuota,
            ErrorKind::TooLarge => Kind::TooLarge,
            ErrorKind::Unavailable => Kind::Unavailable,
            ErrorKind::Failure => Kind::Failure,
        };
        let mut problem = Self::new(kind, error.to_string()).with_code(error.code());
        let of_plugin = error
            .downcast_ref::<nodeferry_runtime::Error>()
            .map(|error| &error.failure);
        let failure = of_plugin.or(error.downcast_ref::<Failure>());
        problem.error.category = failure.and_then(|failure| failure.launch_category.clone());
        problem.error.quota = error.quota().map(str::to_owned);
        problem.error.retry_after = error.retry_after().map(|wait| wait.as_secs_f64());
        problem
    }
}

impl From<nodeferry_runtime::Error> for Problem {
    fn from(error: nodeferry_runtime::Error) -> Self {
        Error::from(error).into()
    }
}

/// For a client, which passes a server's problem on as its own error.
impl Cause for Problem {
    fn code(&self) -> Code {
        // A newer server's code reads as a failure, which says less than its kind does.
        self.error
            .code
            .filter(|code| *code != Code::Failure)
            .unwrap_or(self.error.kind.code())
    }

    fn quota(&self) -> Option<&str> {
        self.error.quota.as_deref()
    }

    fn retry_after(&self) -> Option<Duration> {
        self.retry_after()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.status(), Json(&self)).into_response();
        if let Some(wait) = self.retry_after() {
            response
                .headers_mut()
                .insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
        }
        if self.error.kind == Kind::Unauthorized {
            response
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        // For the gate, which audits and counts it.
        response.extensions_mut().insert(self);
        response
    }
}
