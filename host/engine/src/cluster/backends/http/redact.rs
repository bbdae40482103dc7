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

/// Longest first, so that no form is spoilt by replacing a part of it.
fn forms(secrets: &[String]) -> Vec<String> {
    let mut forms = Vec::new();
    for secret in secrets {
        let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
        let in_form: String = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        let in_path = in_form.replace('+', "%20").replace("%7E", "~");
        let in_xml = quick_xml::escape::escape(secret.as_str()).into_owned();
        forms.extend([
            secret.clone(),
            json.replace('/', "\\/"),
            json,
            in_xml,
            in_form,
            in_path.replace("%2F", "/"),
            in_path,
        ]);
        // Inside longer Base64 it may start at any of three offsets, and shares its ends with its neighbours.
        for aligned in (0..3).filter_map(|offset| secret.as_bytes().get(offset..)) {
            let whole = &aligned[..aligned.len() / 3 * 3];
            let encoded = [STANDARD_NO_PAD.encode(whole), URL_SAFE_NO_PAD.encode(whole)];
            forms.extend(encoded.into_iter().filter(|form| form.len() >= SHORTEST_BASE64));
        }
    }
    forms.retain(|form| !form.is_empty());
    forms.sort_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
    forms.dedup();
    forms
}

/// Every form is ASCII, so none spans bytes that are not text.
fn redact(bytes: &[u8], forms: &[String]) -> Vec<u8> {
    let mut clean = Vec::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        let mut text = std::borrow::Cow::from(chunk.valid());
        for form in forms {
            if text.contains(form.as_str()) {
                text = text.replace(form.as_str(), MARK).into();
            }
        }
        clean.extend_from_slice(text.as_bytes());
        clean.extend_from_slice(chunk.invalid());
    }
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
    let mut encodings =
        [CONTENT_ENCODING, TRANSFER_ENCODING].into_iter().flat_map(|name| head.headers.get_all(name));
    if encodings
        .any(|encoding| !matches!(&*encoding.as_bytes().to_ascii_lowercase(), b"identity" | b"chunked"))
    {
        let message =
            "the server compressed its answer unasked, so the host cannot check it for the credential";
        return Err(Failure::new(ErrorKind::Other, message));
    }
    let forms = forms(secrets);
    let in_lower_case: Vec<String> = secrets.iter().map(|secret| secret.to_ascii_lowercase()).collect();
    let mut headers = HeaderMap::new();
    for (name, value) in &head.headers {
        let is_in_name = in_lower_case.iter().any(|secret| name.as_str().contains(secret));
        if let (false, Ok(value)) = (is_in_name, HeaderValue::try_from(redact(value.as_bytes(), &forms))) {
            headers.append(name, value);
        }
    }
    head.headers = headers;
    Ok(http::Response::from_parts(head, redact(&body, &forms).into()))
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
        ] {
            assert_eq!(seen([b"\xff", echo.as_bytes(), b"!"].concat()), "\u{fffd}[redacted]!");
        }
        for before in ["", "a", "ab", "Bearer "] {
            assert!(seen(STANDARD_NO_PAD.encode(format!("{before}{SECRET}\r\n"))).contains(MARK), "{before}");
        }
    }

    #[test]
    fn a_compressed_answer_is_withheld_only_after_a_credential() {
        let compressed =
            || http::Response::builder().header(CONTENT_ENCODING, "gzip").body(Bytes::new()).unwrap();
        assert!(response(compressed(), &[SECRET.to_owned()]).is_err());
        assert!(response(compressed(), &[]).is_ok());
    }
}
