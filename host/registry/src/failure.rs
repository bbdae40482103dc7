//! What a registry's failure means. The cache stands in only for `Unavailable`.
//!
//! No error shows a URL, which may be a signed one, or anything that a login was answered with.

use std::time::Duration;

use nodeferry_base::text::quoted_cause;
use nodeferry_base::{Error, ErrorKind, Remedy};
use serde_json::Value;

use super::Reference;

pub(super) fn is_outage(status: u16) -> bool {
    matches!(status, 408 | 429 | 500..)
}

/// `body` is the start of the answer, or empty.
pub(super) fn by_status(reference: &Reference, has_login: bool, status: u16, body: &[u8]) -> Error {
    match status {
        401 | 403 => {
            let what = if has_login {
                "refuses your login"
            } else {
                "wants a login"
            };
            let remedy = Remedy::RegistryLogin(reference.registry().to_owned());
            Error::new(ErrorKind::Denied, format!("the registry {what} for this"))
                .with_remedy(remedy)
        }
        404 => Error::new(
            ErrorKind::NotFound,
            "the registry does not have it. Check the name and the tag",
        ),
        _ if is_outage(status) => {
            unreachable(reference, &format!("it answers with status {status}"))
        }
        _ => {
            let envelope: Value = serde_json::from_slice(body).unwrap_or_default();
            let text = String::from_utf8_lossy(body);
            let said = envelope["errors"][0]["message"].as_str().unwrap_or(&text);
            Error::failure(format!(
                "the registry refuses with status {status}: {:.300}",
                said.trim()
            ))
        }
    }
}

pub(super) fn unreachable(reference: &Reference, cause: &str) -> Error {
    let how = if reference.is_loopback() {
        "HTTP"
    } else {
        "HTTPS"
    };
    let registry = reference.registry();
    let message =
        format!("cannot reach {registry} over {how}: {cause}. Check the name and the network");
    Error::new(ErrorKind::Unavailable, message)
}

pub(super) fn late(reference: &Reference, deadline: Duration) -> Error {
    unreachable(
        reference,
        &format!("no answer in {}", humantime::format_duration(deadline)),
    )
}

pub(super) fn broken(reference: &Reference, error: reqwest::Error) -> Error {
    unreachable(reference, &quoted_cause(&error.without_url()))
}

pub(super) fn malformed(what: &str) -> Error {
    Error::failure(format!(
        "the registry's {what} is malformed. Check that the name is a registry's"
    ))
}

pub(super) fn changed() -> Error {
    let message = "what the registry sent does not match its digest, so it has been changed or damaged. Ask its \
                   author to push it again";
    Error::new(ErrorKind::Denied, message)
}

pub(super) fn no_client(error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = quoted_cause(error);
    Error::failure(format!(
        "cannot set up a connection: {cause}. Check the system's certificates and HTTPS_PROXY"
    ))
}
