//! HTTP requests, as far as the `http` grant allows.
//!
//! ```no_run
//! # use nodeferry_sdk::{Value, json, provider::http::Request};
//! let request = Request::post("https://api.example.com/servers").json(&json!({"size": "small"}));
//! let server: Value = request.credential("vendor").send()?.success()?.json()?;
//! # Ok::<(), nodeferry_sdk::Error>(())
//! ```

use std::borrow::Cow;
use std::time::Duration;

use serde::de::DeserializeOwned;

pub use self::host::{Request, Response};
use crate::bindings::provider::nodeferry::plugin::http as host;
use crate::{Error, ErrorKind, Result, Value};

/// Makes text safe as one segment of a path, or as a name or value in a query.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            escaped.push(byte.into());
        } else {
            escaped.push_str(&format!("%{byte:02X}"));
        }
    }
    escaped
}

impl Request {
    pub fn new(method: &str, url: impl Into<String>) -> Self {
        Self {
            method: method.to_owned(),
            url: url.into(),
            headers: Vec::new(),
            body: Vec::new(),
            credential: None,
            timeout_ms: None,
            extra: Vec::new(),
        }
    }

    pub fn get(url: impl Into<String>) -> Self {
        Self::new("GET", url)
    }

    pub fn post(url: impl Into<String>) -> Self {
        Self::new("POST", url)
    }

    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.to_owned(), value.into()));
        self
    }

    /// Has the host add, or sign with, the config's credential of this name.
    pub fn credential(self, name: impl Into<String>) -> Self {
        Self {
            credential: Some(name.into()),
            ..self
        }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout_ms: Some(timeout.as_millis().try_into().unwrap_or(u32::MAX)),
            ..self
        }
    }

    pub fn json(self, body: &Value) -> Self {
        Self {
            body: body.to_string().into(),
            ..self
        }
        .header("content-type", "application/json")
    }

    pub fn form(self, fields: &[(String, String)]) -> Self {
        let fields: Vec<_> = fields
            .iter()
            .map(|(name, value)| format!("{}={}", escape(name), escape(value)))
            .collect();
        Self {
            body: fields.join("&").into(),
            ..self
        }
        .header("content-type", "application/x-www-form-urlencoded")
    }

    /// Any status is `Ok`: see [`Response::success`].
    pub fn send(&self) -> Result<Response> {
        host::send(self)
    }
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    pub fn json<Body: DeserializeOwned>(&self) -> Result<Body> {
        Ok(serde_json::from_slice(&self.body)?)
    }

    /// Turns a status other than 2xx into an error of the kind that it usually means.
    pub fn success(self) -> Result<Self> {
        let kind = match self.status {
            200..=299 => return Ok(self),
            400 | 422 => ErrorKind::InvalidConfig,
            401 | 403 => ErrorKind::Denied,
            404 | 410 => ErrorKind::NotFound,
            409 | 412 => ErrorKind::Conflict,
            429 => ErrorKind::Throttled,
            408 | 500 | 502..=504 => ErrorKind::Unavailable,
            _ => ErrorKind::Other("failed".to_owned()),
        };
        let excerpt: String = self.text().trim().chars().take(300).collect();
        let seconds = self
            .header("retry-after")
            .and_then(|seconds| seconds.parse::<u64>().ok());
        Err(Error {
            retry_after_ms: seconds.map(|seconds| seconds.saturating_mul(1000)),
            ..Error::new(
                kind,
                format!("the server answered {}: {excerpt}", self.status),
            )
        })
    }
}
