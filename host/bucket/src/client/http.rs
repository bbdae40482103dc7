//! The HTTP client under object_store.
//!
//! With one of our own, a timeout can measure silence rather than a request's whole length, a
//! bandwidth limit can pace each body, and a refusal arrives as data rather than as prose.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::HeaderName;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited, StreamBody};
use md5::{Digest, Md5};
use nodeferry_base::text::{quote, quoted_cause};
use nodeferry_base::trust::Pinned;
use nodeferry_base::web::client_builder;
use nodeferry_sync::Throttle;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a server may go without taking or sending a byte.
const SILENCE: Duration = Duration::from_secs(60);
/// The same, for a server that has not yet answered anything.
const FIRST_SILENCE: Duration = Duration::from_secs(20);
/// Bounds what is read whole: a page of 1,000 of the longest keys, with every byte escaped.
const LARGEST_DOCUMENT: usize = 16 << 20;

tokio::task_local! {
    /// The limit on the requests of the current future. object_store has no way to pass one along
    /// with a part.
    pub(super) static THROTTLE: Option<Throttle>;
}

/// Marks a request for a listing, whose answer then comes back as a [`RawPage`]. object_store
/// would fail the whole page over one odd key, and take `a/` for `a`.
#[derive(Clone)]
pub(super) struct WantsRawPage;

#[derive(Clone)]
pub(super) struct RawPage(pub(super) Bytes);

/// An answer other than success.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Refusal {
    pub(super) status: StatusCode,
    /// Such as `NoSuchBucket`. Empty in the answer to a HEAD.
    pub(super) code: String,
    pub(super) region: Option<String>,
    message: String,
}

/// No answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NoAnswer(String);

#[derive(Clone, Debug)]
pub(super) struct Http {
    client: reqwest::Client,
    /// Until the server has answered once, a failure to connect is more likely a wrong address
    /// than a passing fault, and is reported without retries.
    has_answered: Arc<AtomicBool>,
}

/// Whose certificates to trust.
pub(super) enum Trust {
    System,
    Only(Pinned),
    /// For plain HTTP. Reading the system's certificates takes longer than most requests.
    Nobody,
}

impl Http {
    pub(super) fn new(trust: Trust) -> reqwest::Result<Self> {
        let builder = client_builder()
            .connect_timeout(CONNECT_TIMEOUT)
            // S3 closes a connection that has been idle for 20 s.
            .pool_idle_timeout(Duration::from_secs(15))
            .http1_only();
        let builder = match trust {
            Trust::System => builder,
            Trust::Only(pinned) => builder.tls_backend_preconfigured(pinned.client_config()),
            Trust::Nobody => builder.tls_certs_only([]),
        };
        Ok(Self {
            client: builder.build()?,
            has_answered: Arc::default(),
        })
    }

    async fn send(&self, request: HttpRequest) -> Result<reqwest::Response, HttpError> {
        let (mut head, body) = request.into_parts();
        // A signature for S3 has a hash of the body in it. One for Google's store does not.
        if head.method == Method::PUT
            && !body.is_empty()
            && !head.headers.contains_key("x-amz-content-sha256")
        {
            let frames = body.clone().into_data_stream();
            let md5 = frames
                .try_fold(Md5::new(), async |md5, bytes| Ok(md5.chain_update(bytes)))
                .await?;
            head.headers.extend(
                STANDARD
                    .encode(md5.finalize())
                    .parse()
                    .ok()
                    .map(|md5| (HeaderName::from_static("content-md5"), md5)),
            );
        }
        let server = head
            .uri
            .authority()
            .map(ToString::to_string)
            .unwrap_or_default();
        let moved = Arc::new(Notify::new());
        let mut request = self
            .client
            .request(head.method.clone(), head.uri.to_string())
            .headers(head.headers);
        request = match body.as_bytes() {
            Some(bytes) if bytes.is_empty() && head.method == Method::GET => request,
            Some(bytes) => request.body(bytes.clone()),
            None => request.body(reqwest::Body::wrap_stream(paced(body, moved.clone()))),
        };

        let (patience, kind) = match self.has_answered.load(Ordering::Relaxed) {
            true => (SILENCE, HttpErrorKind::Request),
            false => (FIRST_SILENCE, HttpErrorKind::Unknown),
        };
        let no_answer = |cause| HttpError::new(kind, NoAnswer(format!("{server}: {cause}")));
        let response = tokio::select! {
            response = request.send() => response.map_err(|error| no_answer(quoted_cause(&error.without_url())))?,
            () = async { while timeout(patience, moved.notified()).await.is_ok() {} } => {
                return Err(no_answer(format!("no answer for {} s", patience.as_secs())));
            }
        };
        self.has_answered.store(true, Ordering::Relaxed);
        Ok(response)
    }
}

impl HttpConnector for Http {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Http {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let wants_raw_page = request.extensions().get::<WantsRawPage>().is_some();
        let is_read = request.method() == Method::GET;
        let response = self.send(request).await?;
        let (mut head, body) = http::Response::<reqwest::Body>::from(response).into_parts();
        let body = watched(body);
        if !head.status.is_success() {
            return Err(refusal(&head, &read_whole(body).await.unwrap_or_default()));
        }
        let body = if wants_raw_page {
            head.extensions.insert(RawPage(read_whole(body).await?));
            Bytes::from_static(b"<ListBucketResult/>").into()
        } else if is_read {
            body
        } else {
            // A connection is used again only if its last answer was read to the end.
            read_whole(body).await?.into()
        };
        Ok(HttpResponse::from_parts(head, body))
    }
}

/// Hands out `body` in pieces, no faster than the throttle allows, and reports each to `moved`.
fn paced(
    body: HttpRequestBody,
    moved: Arc<Notify>,
) -> impl Stream<Item = Result<Bytes, HttpError>> {
    let throttle = THROTTLE.try_with(Clone::clone).ok().flatten();
    let step = if throttle.is_some() {
        16 << 10
    } else {
        512 << 10
    };
    let pieces = body.into_data_stream().map_ok(move |bytes| {
        let starts = (0..bytes.len()).step_by(step);
        stream::iter(starts.map(move |start| Ok(bytes.slice(start..bytes.len().min(start + step)))))
    });
    pieces.try_flatten().and_then(move |piece: Bytes| {
        let mut wait = throttle.as_ref().map_or(Duration::ZERO, |throttle| {
            throttle.reserve(piece.len() as u64)
        });
        let moved = moved.clone();
        async move {
            moved.notify_one();
            // Waiting for our own limit is not the server's silence.
            while !wait.is_zero() {
                let nap = wait.min(Duration::from_secs(1));
                sleep(nap).await;
                wait -= nap;
                moved.notify_one();
            }
            Ok(piece)
        }
    })
}

/// Fails `body` if the server falls silent in the middle of it.
fn watched(body: reqwest::Body) -> HttpResponseBody {
    let cut = |cause| HttpError::new(HttpErrorKind::Interrupted, NoAnswer(cause));
    let frames = stream::try_unfold(body, move |mut body| async move {
        match timeout(SILENCE, body.frame()).await {
            Ok(Some(Ok(frame))) => Ok(Some((frame, body))),
            Ok(Some(Err(error))) => Err(cut(quoted_cause(&error))),
            Ok(None) => Ok(None),
            Err(_) => Err(cut("the answer stopped midway".to_owned())),
        }
    });
    HttpResponseBody::new(StreamBody::new(frames.fuse()))
}

async fn read_whole(body: HttpResponseBody) -> Result<Bytes, HttpError> {
    match Limited::new(body, LARGEST_DOCUMENT).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) => Err(HttpError::new_boxed(HttpErrorKind::Interrupted, error)),
    }
}

fn refusal(head: &http::response::Parts, body: &[u8]) -> HttpError {
    // The rest of the document can repeat the request's headers, and so a session token.
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Document {
        code: String,
        message: String,
        /// Where Google says which right is missing.
        details: String,
        region: Option<String>,
    }
    let Document {
        code,
        message,
        details,
        region,
    } = quick_xml::de::from_reader(body).unwrap_or_default();
    let status = head.status;
    let in_header = head
        .headers
        .get("x-amz-bucket-region")
        .and_then(|region| region.to_str().ok());
    let region = in_header.map(str::to_owned).or(region);
    let message = match code.is_empty() {
        true => format!("the server answered {status}"),
        false => format!(
            "{} ({})",
            quote(format!("{message} {details}").trim()),
            quote(&code)
        ),
    };
    let may_pass =
        matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) || code == "RequestTimeout";
    // object_store repeats the first kind and not the second.
    let kind = if may_pass {
        HttpErrorKind::Request
    } else {
        HttpErrorKind::Unknown
    };
    HttpError::new(
        kind,
        Refusal {
            status,
            code,
            region,
            message,
        },
    )
}
