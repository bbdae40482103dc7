//! EC2's query protocol: a form goes in, and XML comes out.

use nodeferry_sdk::provider::http::{Request, Response};
use nodeferry_sdk::provider::system;
use nodeferry_sdk::{Error, ErrorKind, Pairs, Result};
use roxmltree::Document;

use crate::config::{AWS_CREDENTIAL, Config};

const VERSION: &str = "2016-11-15";
/// How often one page is asked for again before the host is left to start the list afresh.
const PAGE_RETRIES: u32 = 5;

#[derive(Clone, Copy)]
pub(crate) struct Element<'a>(pub(crate) roxmltree::Node<'a, 'a>);

impl<'a> Element<'a> {
    /// `path` is names joined by `/`.
    fn find(self, path: &str) -> Option<roxmltree::Node<'a, 'a>> {
        path.split('/').try_fold(self.0, |node, name| {
            node.children()
                .find(|child| child.tag_name().name() == name)
        })
    }

    /// None if it is absent or empty.
    pub(crate) fn text(self, path: &str) -> Option<&'a str> {
        self.find(path)?.text()
    }

    pub(crate) fn items(self, path: &str) -> impl Iterator<Item = Element<'a>> + use<'a> {
        self.find(path)
            .into_iter()
            .flat_map(|list| list.children())
            .filter(roxmltree::Node::is_element)
            .map(Element)
    }
}

/// EC2's own name for a failure, such as `InsufficientInstanceCapacity`. Empty if it gave none.
pub(crate) fn code(error: &Error) -> &str {
    error
        .extra
        .iter()
        .find(|(key, _)| key == "code")
        .map_or("", |(_, code)| code)
}

/// Whether another availability zone or subnet may have what this one lacks.
pub(crate) fn is_local_shortage(code: &str) -> bool {
    code.starts_with("Insufficient")
        || matches!(
            code,
            "SpotMaxPriceTooLow" | "UnfulfillableCapacity" | "Unsupported"
        )
}

fn kind(code: &str, status: u16) -> ErrorKind {
    match code {
        "RequestLimitExceeded"
        | "RequestThrottled"
        | "Throttling"
        | "ThrottlingException"
        | "EC2ThrottledException" => ErrorKind::Throttled,
        "InvalidInstanceID.NotFound" => ErrorKind::NotFound,
        "MaxSpotInstanceCountExceeded" | "ReservationCapacityExceeded" => ErrorKind::NoCapacity,
        "InstanceLimitExceeded" | "VcpuLimitExceeded" | "VolumeLimitExceeded" => {
            ErrorKind::NoCapacity
        }
        _ if is_local_shortage(code) => ErrorKind::NoCapacity,
        "OperationNotPermitted" | "RequestExpired" | "ExpiredToken" => ErrorKind::Denied,
        "IdempotentParameterMismatch" => ErrorKind::Conflict,
        _ => match status {
            401 | 403 => ErrorKind::Denied,
            429 => ErrorKind::Throttled,
            500.. => ErrorKind::Unavailable,
            _ => ErrorKind::InvalidConfig,
        },
    }
}

/// None if the answer is not EC2's.
fn refusal(action: &str, response: &Response) -> Option<Error> {
    let text = response.text();
    let document = Document::parse(text.trim_start()).ok()?;
    let error = Element(
        document
            .descendants()
            .find(|node| node.tag_name().name() == "Error")?,
    );
    let (code, message) = (
        error.text("Code")?,
        error.text("Message").unwrap_or_default(),
    );
    let mut error = Error::new(
        kind(code, response.status),
        format!("EC2 refused {action} ({code}): {message}"),
    );
    error.extra.push(("code".to_owned(), code.to_owned()));
    Some(error)
}

pub(crate) fn pair(name: impl Into<String>, value: impl Into<String>) -> (String, String) {
    (name.into(), value.into())
}

/// `name.1`, `name.2` and so on.
pub(crate) fn numbered(name: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Pairs {
    values
        .into_iter()
        .zip(1..)
        .map(|(value, number)| pair(format!("{name}.{number}"), value))
        .collect()
}

pub(crate) fn call<T>(
    config: &Config,
    action: &str,
    parameters: &[(String, String)],
    read: impl FnOnce(Element<'_>) -> Result<T>,
) -> Result<T> {
    let form = [
        &[pair("Action", action), pair("Version", VERSION)],
        parameters,
    ]
    .concat();
    let response = Request::post(config.endpoint())
        .form(&form)
        .credential(AWS_CREDENTIAL)
        .send()?;
    if let Some(error) = (response.status != 200)
        .then(|| refusal(action, &response))
        .flatten()
    {
        return Err(error);
    }
    let response = response.success()?;
    let text = response.text();
    // Anything else would read as an empty list, and so as the end of every node.
    let document = Document::parse(text.trim_start()).ok();
    match document.filter(|document| {
        document
            .root_element()
            .tag_name()
            .name()
            .strip_suffix("Response")
            == Some(action)
    }) {
        Some(document) => read(Element(document.root_element())),
        None => Err(Error::other(format!(
            "{} did not answer {action} as EC2 does. Check `endpoint`",
            config.endpoint()
        ))),
    }
}

/// Shows `read` every page. A page may be empty and still not be the last.
pub(crate) fn pages(
    config: &Config,
    action: &str,
    parameters: &[(String, String)],
    mut read: impl FnMut(Element<'_>) -> Result<()>,
) -> Result<()> {
    let (mut token, mut retries) = (None, 0);
    loop {
        let asked = [parameters, Option::as_slice(&token)].concat();
        let next = call(config, action, &asked, |page| {
            read(page).map(|()| page.text("nextToken").map(|next| pair("NextToken", next)))
        });
        match next {
            Ok(None) => return Ok(()),
            Ok(next) => (token, retries) = (next, 0),
            // Starting afresh would spend the allowance on the same first pages again.
            Err(error)
                if error.kind == ErrorKind::Throttled
                    && token.is_some()
                    && retries < PAGE_RETRIES =>
            {
                back_off(retries);
                retries += 1;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Sleeps for longer after each attempt, up to about 5 s.
pub(crate) fn back_off(attempt: u32) {
    let wait = 100 << attempt.min(5);
    system::sleep(wait + (system::random() as u32) % wait);
}
