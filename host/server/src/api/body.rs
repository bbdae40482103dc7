//! Bounds on bodies: on the size and pace of a request's, and on how long a reply's is kept.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::response::Response;
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use tokio::time::timeout;

use super::route::JSON;
use super::{Caller, Problem, Reply, Route};
use crate::quota::SizeLimit;
use crate::terms::secret;

/// Between two pieces of a body.
const PATIENCE: Duration = Duration::from_secs(30);
/// A reply that costs less than its connection does.
const SMALL: u64 = 16 << 10;
/// The parser stops at 128 levels, and must read a config back from inside the record that stores it.
const MOST_LEVELS: usize = 64;
/// The parser takes the text under this key for more JSON, which no bound has been applied to.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// Reads a JSON body whole, whatever its declared type, so that `curl -d` works. None is `{}`.
pub(super) async fn read_if_json(
    request: Request,
    route: &Route,
    caller: &Caller,
) -> Reply<Request> {
    if route
        .body
        .as_ref()
        .is_none_or(|body| body.media_type != JSON)
    {
        return Ok(request);
    }
    let (mut parts, body) = request.into_parts();
    let limit = caller.tenant()?.quota().request_size();
    let whole = read(body, limit, caller).await?;
    limit.map_or(Ok(()), |limit| limit.check_json(&whole))?;
    check_shape(&whole)
        .map_err(|fault| Problem::usage(format!("in the request's body: {fault}")))?;
    caller.0.secrets.get_or_init(|| {
        serde_json::from_slice(&whole)
            .map(secret::marked_in)
            .unwrap_or_default()
    });
    parts
        .headers
        .insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
    Ok(Request::from_parts(
        parts,
        if whole.is_empty() {
            "{}".into()
        } else {
            whole.into()
        },
    ))
}

fn check_shape(mut json: &[u8]) -> Result<(), String> {
    let mut levels = 0usize;
    while let Some(byte) = json.first() {
        let mut length = 1;
        match byte {
            b'{' | b'[' if levels == MOST_LEVELS => {
                return Err(format!("it has more than {MOST_LEVELS} levels. Flatten it"));
            }
            b'{' | b'[' => levels += 1,
            b'}' | b']' => levels = levels.saturating_sub(1),
            b'"' => {
                let mut texts = serde_json::Deserializer::from_slice(json).into_iter::<String>();
                let text = texts
                    .next()
                    .transpose()
                    .map_err(|error| format!("a text is malformed: {error}"))?;
                if text.is_some_and(|text| text == RESERVED_KEY) {
                    return Err(format!("`{RESERVED_KEY}` is reserved. Leave it out"));
                }
                length = texts.byte_offset();
            }
            _ => {}
        }
        json = &json[length..];
    }
    Ok(())
}

/// One that declares more than `limit` is refused unread.
pub(super) async fn read(body: Body, limit: Option<SizeLimit>, caller: &Caller) -> Reply<Vec<u8>> {
    let whole = tokio::select! {
        biased;
        whole = gather(body, limit) => Some(whole?),
        () = caller.ended() => None,
    };
    caller.confirm().await?;
    whole.ok_or_else(|| Problem::not_ready("the server is stopping. Try again once it is back"))
}

async fn gather(body: Body, limit: Option<SizeLimit>) -> Reply<Vec<u8>> {
    let check = |bytes| limit.map_or(Ok(()), |limit| limit.check(bytes));
    check(body.size_hint().lower())?;
    let mut pieces = body.into_data_stream();
    let mut whole = Vec::new();
    let stalled = |_| {
        Problem::usage("the body stopped coming. Send it again")
            .with_status(StatusCode::REQUEST_TIMEOUT)
    };
    while let Some(piece) = timeout(PATIENCE, pieces.next()).await.map_err(stalled)? {
        let piece = piece.map_err(|error| {
            Problem::usage(format!("the body broke off: {error}. Send it again"))
        })?;
        check((whole.len() + piece.len()) as u64)?;
        whole.extend_from_slice(&piece);
    }
    Ok(whole)
}

/// A reply keeps its caller's place in the quota while it waits to be read. Else a tenant who reads
/// none could have the server hold one on each of its connections.
pub(super) fn charge(response: Response, caller: &Caller) -> Response {
    match response.body().size_hint().exact() {
        Some(0..=SMALL) => response,
        Some(length) => until_sent(response, length, caller.clone()),
        None => while_entitled(response, caller),
    }
}

fn until_sent(mut response: Response, length: u64, caller: Caller) -> Response {
    struct Charged(
        Bytes,
        #[expect(dead_code, reason = "it is only held")] Caller,
    );

    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    let charged = move |bytes| Bytes::from_owner(Charged(bytes, caller.clone()));
    response.map(|body| Body::from_stream(body.into_data_stream().map_ok(charged)))
}

/// A stream ends when its caller's right does: in an error, so that it cannot pass for whole.
fn while_entitled(response: Response, caller: &Caller) -> Response {
    response.map(|body| {
        let state = (body.into_data_stream(), Box::pin(caller.ended()));
        Body::from_stream(stream::try_unfold(state, async |(mut pieces, mut ended)| {
            let piece = tokio::select! {
                biased;
                () = &mut ended => return Err(io::Error::other("the token, its tenant or the server has ended")),
                piece = pieces.next() => piece.transpose().map_err(io::Error::other)?,
            };
            Ok(piece.map(|piece| (piece, (pieces, ended))))
        }))
    })
}
