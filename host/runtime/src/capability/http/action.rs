//! Which AWS action a request asks for.
//!
//! A server that read another action than the host did would get round a credential's `actions`. So a
//! request has one only if it can be read in just one way.

use http::Method;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::denied;
use crate::credentials::AwsSigning;
use crate::error::Failure;

/// Beyond what any AWS action takes. It bounds what the host allocates.
const MOST_BODY_BYTES: usize = 4 << 20;

pub(super) struct Action<'a> {
    pub(super) name: String,
    body: &'a [u8],
}

/// The values of a form's fields that any server might take for `name`.
fn fields(body: &[u8], name: &str) -> Vec<String> {
    let fields = body
        .split(|byte| *byte == b';')
        .flat_map(url::form_urlencoded::parse);
    let named = fields.filter(|(key, _)| key.trim().eq_ignore_ascii_case(name));
    named.map(|(_, value)| value.into_owned()).take(2).collect()
}

impl<'a> Action<'a> {
    /// Knows the query protocol and the JSON one. In the others, the method and path are the action.
    pub(super) fn of(request: &'a http::Request<Vec<u8>>) -> Option<Self> {
        let uri = request.uri();
        let body = request.body().as_slice();
        if request.method() != Method::POST
            || (uri.path(), uri.query()) != ("/", None)
            || request.headers().contains_key(CONTENT_ENCODING)
            || body.len() > MOST_BODY_BYTES
            || !fields(body, "Operation").is_empty()
        {
            return None;
        }
        let header = |name: &str| -> Vec<&str> {
            request
                .headers()
                .get_all(name)
                .iter()
                .map(|value| value.to_str().unwrap_or_default())
                .collect()
        };
        let name = match (
            &*header(CONTENT_TYPE.as_str()),
            &*header("x-amz-target"),
            &*fields(body, "Action"),
        ) {
            (
                [
                    "application/x-www-form-urlencoded"
                    | "application/x-www-form-urlencoded; charset=utf-8",
                ],
                [],
                [name],
            ) => name.clone(),
            (["application/x-amz-json-1.0" | "application/x-amz-json-1.1"], [target], []) => {
                target.split_once('.')?.1.to_owned()
            }
            _ => return None,
        };
        let is_word = (1..=128).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_word.then_some(Self { name, body })
    }

    /// None if it is absent, or occurs twice.
    pub(super) fn parameter(&self, name: &str) -> Option<String> {
        <[String; 1]>::try_from(fields(self.body, name))
            .ok()
            .map(|[value]| value)
    }
}

pub(super) fn check(
    credential: &str,
    signing: &AwsSigning,
    action: Option<&Action<'_>>,
) -> Result<(), Failure> {
    let name = action.map_or("*", |action| &action.name);
    if signing.allows(name) {
        return Ok(());
    }
    Err(denied(format!(
        "the credential {credential} does not sign {}. To allow it, add to `credentials.{credential}.aws.actions`: \
         \"{}:{name}\"",
        action.map_or("a request that is not plainly one action", |action| &action
            .name),
        signing.service(),
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");
    const JSON: (&str, &str) = ("content-type", "application/x-amz-json-1.1");
    const TARGET: (&str, &str) = ("x-amz-target", "Service_2014.Look");

    fn action(line: &str, headers: &[(&str, &str)], body: &str) -> Option<String> {
        let (method, uri) = line.split_once(' ').unwrap();
        let request = http::Request::builder().method(method).uri(uri);
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        Action::of(&request.body(body.into()).unwrap()).map(|action| action.name)
    }

    #[test]
    fn an_action_is_read_from_a_form_or_a_target() {
        assert_eq!(
            action("POST /", &[FORM], "A=1&%41ction=L%6Fok").unwrap(),
            "Look"
        );
        assert_eq!(action("POST /", &[JSON, TARGET], "{}").unwrap(), "Look");
    }

    #[test]
    fn a_request_that_can_be_read_in_two_ways_has_no_action() {
        for (line, headers, body) in [
            ("POST /?Action=Destroy", &[FORM][..], "Action=Look"),
            ("POST /bucket", &[FORM], "Action=Look"),
            ("DELETE /", &[FORM], "Action=Look"),
            ("POST /", &[FORM], "Action=Look&action=Destroy"),
            ("POST /", &[FORM], "Action=Look&A=1;Action=Destroy"),
            ("POST /", &[FORM], "Action=Look&Operation=Destroy"),
            ("POST /", &[FORM], "Action=Look,Destroy"),
            ("POST /", &[FORM, TARGET], "Action=Look"),
            (
                "POST /",
                &[FORM, ("content-encoding", "gzip")],
                "Action=Look",
            ),
            ("POST /", &[JSON, TARGET, TARGET], "{}"),
            ("POST /", &[JSON, TARGET], r#"{"a": "&Action=Destroy&"}"#),
        ] {
            assert_eq!(
                action(line, headers, body),
                None,
                "{line} {headers:?} {body}"
            );
        }
    }
}
