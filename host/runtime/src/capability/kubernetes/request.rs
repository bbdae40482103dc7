//! One exchange with the API server, and what its status means.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER};
use http::{Method, Request, Response, StatusCode};
use nodeferry_base::Remedy;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::backend::KubernetesApi;
use crate::error::{ErrorKind, Failure};
use crate::limits::REPLY_BYTES;
use crate::text::sentence;

pub(super) const JSON: &str = "application/json";

/// What the API server takes. Parsed, a document grows many times over, outside the guest's limit.
const MOST_BODY_BYTES: usize = 3 << 20;

pub(super) async fn get(api: &dyn KubernetesApi, path: &str) -> Result<Bytes, Failure> {
    send(api, Method::GET, path, JSON, String::new()).await
}

pub(super) async fn send(
    api: &dyn KubernetesApi,
    method: Method,
    path: &str,
    content_type: &str,
    body: String,
) -> Result<Bytes, Failure> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(ACCEPT, JSON)
        .header(CONTENT_TYPE, content_type);
    let request = request.body(body.into_bytes()).map_err(|error| {
        ErrorKind::Other.because(format!("cannot form a Kubernetes request: {error}"))
    })?;
    let response = api.send(request).await?;
    if response.status().is_success() {
        Ok(response.into_body())
    } else {
        Err(refusal(&response))
    }
}

fn refusal(response: &Response<Bytes>) -> Failure {
    #[derive(Deserialize)]
    struct Status {
        message: String,
    }
    let status = response.status();
    let said = serde_json::from_slice(response.body())
        .map_or(status.to_string(), |Status { message }| message);
    let log_in = format!(". {}", Remedy::KubernetesLogin);
    let (kind, advice) = match status {
        StatusCode::UNAUTHORIZED => (ErrorKind::Denied, log_in.as_str()),
        StatusCode::FORBIDDEN if said.contains("exceeded quota") => (
            ErrorKind::NoCapacity,
            ". Free some of the namespace's quota, or ask for more",
        ),
        StatusCode::FORBIDDEN if said.contains(" cannot ") => (
            ErrorKind::Denied,
            ". Ask the cluster's administrator for a role that allows it",
        ),
        StatusCode::FORBIDDEN => (ErrorKind::Denied, ""),
        StatusCode::NOT_FOUND => (ErrorKind::NotFound, ""),
        // `Gone` is a list that expired between its pages: as after a conflict, read again.
        StatusCode::CONFLICT | StatusCode::GONE => (ErrorKind::Conflict, ""),
        StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => {
            (ErrorKind::InvalidConfig, "")
        }
        StatusCode::TOO_MANY_REQUESTS => (ErrorKind::Throttled, ""),
        _ if status.is_server_error() => (ErrorKind::Unavailable, ""),
        _ => (ErrorKind::Other, ""),
    };
    let seconds = response
        .headers()
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    Failure {
        retry_after: seconds.map(Duration::from_secs),
        launch_category: (kind == ErrorKind::NoCapacity).then(|| "QuotaExceeded".to_owned()),
        ..kind.because(format!("Kubernetes says: {}{advice}", sentence(&said)))
    }
}

pub(super) fn garbled(error: impl std::fmt::Display) -> Failure {
    ErrorKind::Other.because(sentence(&format!(
        "the server's answer is not Kubernetes' JSON: {error}"
    )))
}

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(body).map_err(garbled)
}

pub(super) fn check_size(bytes: usize) -> Result<(), Failure> {
    if bytes <= REPLY_BYTES {
        return Ok(());
    }
    let message = format!(
        "Kubernetes' answer is over the limit of {} MiB: narrow the query",
        REPLY_BYTES >> 20
    );
    Err(ErrorKind::OverLimit.because(message))
}

pub(super) fn for_guest(body: Bytes) -> Result<String, Failure> {
    check_size(body.len())?;
    String::from_utf8(body.into()).map_err(garbled)
}

/// The host sends on what it parsed, never the guest's text, in which the server might read a
/// repeated key differently.
pub(super) fn from_guest<T: DeserializeOwned>(json: &str) -> Result<T, Failure> {
    if json.len() > MOST_BODY_BYTES {
        let message = format!(
            "a Kubernetes request is over the limit of {} MiB",
            MOST_BODY_BYTES >> 20
        );
        return Err(ErrorKind::OverLimit.because(message));
    }
    serde_json::from_str(json).map_err(|error| {
        ErrorKind::Other.because(sentence(&format!(
            "a Kubernetes request is malformed: {error}"
        )))
    })
}
