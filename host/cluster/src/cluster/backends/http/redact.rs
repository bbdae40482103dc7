//! Takes a secret out of the answer of a server that echoes it, as error pages and debugging endpoints do.
//!
//! It knows the usual encodings. A server that means to leak a secret can always invent another.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use http::header::{CONTENT_ENCODING, HeaderMap, HeaderValue, TRANSFER_ENCODING};
use nodeferry_runtime::{ErrorKind, Failure};

const MARK: &str = "[redacted]";
/// A shorter piece of Base64 turns up in honest answers by chance.
const SHORTEST_BASE64: usize = 8;

/// Each secret, and its Base64.
fn forms(secrets: &[String]) -> Vec<String> {
    let mut forms = secrets.to_vec();
    for secret in secrets {
        // Inside longer Base64 it may start at any of three offsets, and shares its ends with its neighbours.
        for aligned in (0..3).filter_map(|offset| secret.as_bytes().get(offset..)) {
            let whole = &aligned[..aligned.len() / 3 * 3];
            let encoded = [STANDARD_NO_PAD.encode(whole), URL_SAFE_NO_PAD.encode(whole)];
            forms.extend(
                encoded
                    .into_iter()
                    .filter(|form| form.len() >= SHORTEST_BASE64),
            );
        }
    }
    forms.retain(|form| !form.is_empty());
    forms.dedup();
    forms
}

/// The length of each spelling of `character` that `text` starts with. Encoders differ in which punctuation
/// they escape, and in the case of their digits.
fn spellings(character: u8, text: &[u8]) -> Vec<usize> {
    let mut lengths = Vec::from_iter((text.first() == Some(&character)).then_some(1));
    if character.is_ascii_alphanumeric()
        || !matches!(text.first(), Some(b'\\' | b'%' | b'&' | b'+'))
    {
        return lengths;
    }
    let numbered = [
        format!("\\u{character:04x}"),
        format!("%{character:02x}"),
        format!("&#x{character:02x};"),
        format!("&#{character};"),
    ];
    let named: &[&str] = match character {
        b' ' => &["+"],
        b'/' => &["\\/"],
        b'\\' => &["\\\\"],
        b'"' => &["\\\"", "&quot;"],
        b'\'' => &["&apos;"],
        b'&' => &["&amp;"],
        b'<' => &["&lt;"],
        b'>' => &["&gt;"],
        _ => &[],
    };
    for escape in numbered
        .iter()
        .map(String::as_str)
        .chain(named.iter().copied())
    {
        if text
            .get(..escape.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(escape.as_bytes()))
        {
            lengths.push(escape.len());
        }
    }
    lengths
}

/// The length of the longest spelling of `form` that `text` starts with.
fn echo(form: &[u8], text: &[u8]) -> Option<usize> {
    // Nearly every place fails here, with nothing allocated.
    if form
        .iter()
        .zip(text)
        .take_while(|(own, _)| own.is_ascii_alphanumeric())
        .any(|(own, seen)| own != seen)
    {
        return None;
    }
    // There may be several: `%25` is a `%`, and also starts with one.
    let mut ends = vec![0];
    for &character in form {
        let after = |&end: &usize| {
            spellings(character, &text[end..])
                .into_iter()
                .map(move |length| end + length)
        };
        ends = ends.iter().flat_map(after).collect();
        if ends.is_empty() {
            return None;
        }
        ends.sort_unstable();
        ends.dedup();
    }
    ends.pop()
}

fn redact(mut rest: &[u8], forms: &[String]) -> Vec<u8> {
    let mut may_start = [false; 256];
    for first in forms.iter().filter_map(|form| form.bytes().next()) {
        let escapes: &[u8] = if first.is_ascii_alphanumeric() {
            b""
        } else {
            b"\\%&+"
        };
        for &byte in escapes.iter().chain([&first]) {
            may_start[usize::from(byte)] = true;
        }
    }
    let mut clean = Vec::with_capacity(rest.len());
    while let Some(start) = rest.iter().position(|&byte| may_start[usize::from(byte)]) {
        clean.extend_from_slice(&rest[..start]);
        rest = &rest[start..];
        let length = forms
            .iter()
            .filter_map(|form| echo(form.as_bytes(), rest))
            .max();
        clean.extend_from_slice(if length.is_some() {
            MARK.as_bytes()
        } else {
            &rest[..1]
        });
        rest = &rest[length.unwrap_or(1)..];
    }
    clean.extend_from_slice(rest);
    clean
}

pub(super) fn response(
    response: http::Response<Bytes>,
    secrets: &[String],
) -> Result<http::Response<Bytes>, Failure> {
    if secrets.is_empty() {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    let mut encodings = [CONTENT_ENCODING, TRANSFER_ENCODING]
        .into_iter()
        .flat_map(|name| head.headers.get_all(name));
    if encodings.any(|encoding| {
        !matches!(
            &*encoding.as_bytes().to_ascii_lowercase(),
            b"identity" | b"chunked"
        )
    }) {
        let message = "the server compressed its answer unasked, so the host cannot check it for the credential";
        return Err(Failure::new(ErrorKind::Other, message));
    }
    let forms = forms(secrets);
    let in_lower_case: Vec<String> = secrets
        .iter()
        .map(|secret| secret.to_ascii_lowercase())
        .collect();
    let mut headers = HeaderMap::new();
    for (name, value) in &head.headers {
        let is_in_name = in_lower_case
            .iter()
            .any(|secret| name.as_str().contains(secret));
        if let (false, Ok(value)) = (
            is_in_name,
            HeaderValue::try_from(redact(value.as_bytes(), &forms)),
        ) {
            headers.append(name, value);
        }
    }
    head.headers = headers;
    Ok(http::Response::from_parts(
        head,
        redact(&body, &forms).into(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "ab/cd+ef\"gh&ijklmnop=";

    fn seen(body: impl Into<Bytes>) -> String {
        let response = response(http::Response::new(body.into()), &[SECRET.to_owned()]).unwrap();
        String::from_utf8_lossy(response.body()).into_owned()
    }

    #[test]
    fn a_secret_is_found_in_each_usual_encoding() {
        for echo in [
            SECRET,
            r#"ab/cd+ef\"gh&ijklmnop="#,
            r#"ab\/cd+ef\"gh&ijklmnop="#,
            "ab/cd+ef&quot;gh&amp;ijklmnop=",
            "ab%2Fcd%2Bef%22gh%26ijklmnop%3D",
            "ab%2fcd%2bef%22gh%26ijklmnop%3d",
            r"ab/cd\u002Bef\u0022gh\u0026ijklmnop\u003d",
            "ab&#x2F;cd&#43;ef&#34;gh&amp;ijklmnop=",
        ] {
            assert_eq!(
                seen([b"\xff", echo.as_bytes(), b"!"].concat()),
                "\u{fffd}[redacted]!"
            );
        }
        for before in ["", "a", "ab", "Bearer "] {
            assert!(
                seen(STANDARD_NO_PAD.encode(format!("{before}{SECRET}\r\n"))).contains(MARK),
                "{before}"
            );
        }
    }

    #[test]
    fn a_secret_may_hold_the_characters_that_escapes_start_with() {
        let forms = forms(&[r"%25\ a&".to_owned()]);
        for echo in [
            r"%25\ a&",
            "%2525%5c+a%26",
            r"%25\\ a\u0026",
            r"%25\ a&amp;",
        ] {
            assert_eq!(
                redact(format!("%{echo}{echo}%2").as_bytes(), &forms),
                b"%[redacted][redacted]%2",
                "{echo}"
            );
        }
        for other in [r"%25\ A&", r"%25\ a"] {
            assert_eq!(redact(other.as_bytes(), &forms), other.as_bytes());
        }
    }

    #[test]
    fn a_compressed_answer_is_withheld_only_after_a_credential() {
        let compressed = || {
            http::Response::builder()
                .header(CONTENT_ENCODING, "gzip")
                .body(Bytes::new())
                .unwrap()
        };
        assert!(response(compressed(), &[SECRET.to_owned()]).is_err());
        assert!(response(compressed(), &[]).is_ok());
    }
}
