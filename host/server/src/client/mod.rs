//! The API from the other side. A server's errors keep their kind, and its text is as untrusted as
//! a node's: escape it for a terminal.

mod address;
mod cluster;
mod doctor;
mod jobs;
mod plugins;
mod transport;

use std::io;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures::stream;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use nodeferry_base::text::root_cause;
use nodeferry_base::{Code, Environment, Error, ErrorKind, Result};
use nodeferry_transport::Reader;
use reqwest::{RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tokio_util::io::StreamReader;

use self::address::Address;
pub use self::cluster::RemoteCluster;
use crate::api::TENANT_HEADER;
pub use crate::api::nodes::NodeRecord;
use crate::api::problem::{Kind, Problem};
pub use crate::tenant::{Activation, ClusterSwap, PluginRecord, Version};

const TOKEN_VARIABLE: &str = "NODEFERRY_TOKEN";
const TENANT_VARIABLE: &str = "NODEFERRY_TENANT";

/// A stream that breaks off cannot say which it was.
const CUT_OFF: &str =
    "it went away, the token has ended, or the operator has changed the tenant's rights";

const CONNECT_PATIENCE: Duration = Duration::from_secs(20);
/// How long a request waits for a quota that the server says will have room again.
const QUOTA_PATIENCE: Duration = Duration::from_secs(30);
/// The same while this client's own tunnels fill it, as when `*` stands for more nodes than fit at once.
const TURN_PATIENCE: Duration = Duration::from_secs(3600);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Clones share their connections.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    address: Arc<Address>,
    has_token: bool,
    /// Each open tunnel holds a clone.
    tunnels: Arc<()>,
}

impl Client {
    /// Connects to nothing yet. The token comes from the environment, where `ps` does not show it.
    pub fn new(server: &str, environment: &Environment) -> Result<Self> {
        let address = Address::parse(server)?;
        let mut headers = HeaderMap::new();
        headers.extend(
            header(environment, TOKEN_VARIABLE, "Bearer ")?.map(|token| (AUTHORIZATION, token)),
        );
        if let Some(tenant) = header(environment, TENANT_VARIABLE, "")? {
            headers.extend(HeaderName::try_from(TENANT_HEADER).map(|name| (name, tenant)));
        }
        let has_token = headers.contains_key(AUTHORIZATION);
        let http = nodeferry_base::web::client_builder()
            .http1_only()
            .connect_timeout(CONNECT_PATIENCE)
            .default_headers(headers);
        let http = address
            .configure(http, environment)?
            .build()
            .map_err(|error| {
                Error::usage(format!(
                    "cannot set up TLS: {}. Check NODEFERRY_SERVER_CA",
                    root_cause(&error)
                ))
            })?;
        Ok(Self {
            http,
            address: Arc::new(address),
            has_token,
            tunnels: Arc::default(),
        })
    }

    /// Each of `path` is one segment after `/v1`, whatever it holds.
    fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
        let mut url = format!("{}/v1", self.address.base());
        for segment in path {
            url.push('/');
            url.extend(
                url::form_urlencoded::byte_serialize(segment.as_bytes()).map(|part| match part {
                    "+" => "%20",
                    part => part,
                }),
            );
            // A URL would drop these, and so name another route.
            if matches!(*segment, "" | "." | "..") {
                url += "%20";
            }
        }
        if !query.is_empty() {
            url.push('?');
            url += &url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(query)
                .finish();
        }
        self.http.request(method, url)
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, &str)]) -> Result<T> {
        self.read(self.request(Method::GET, path, query)).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        body: &(impl Serialize + Sync),
    ) -> Result<T> {
        self.send_json(self.request(method, path, &[]), body).await
    }

    async fn send_json<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        body: &(impl Serialize + Sync),
    ) -> Result<T> {
        let body = serde_json::to_vec(body).map_err(|error| {
            Error::failure(format!("cannot write the request as JSON: {error}"))
        })?;
        self.read(request.header(CONTENT_TYPE, "application/json").body(body))
            .await
    }

    async fn read<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self
            .send(request)
            .await?
            .bytes()
            .await
            .map_err(|error| self.unreachable(&error))?;
        self.parse(if body.is_empty() { b"null" } else { &body })
    }

    fn parse<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T> {
        serde_json::from_slice(json).map_err(|error| {
            Error::failure(format!(
                "cannot understand the reply of {}: {error}. Check --server, and that it runs this release",
                self.address
            ))
        })
    }

    /// A reply that is still being written. One that is cut short ends in an error.
    async fn stream(&self, request: RequestBuilder) -> Result<Reader> {
        let pieces = stream::try_unfold(self.send(request).await?, async |mut response| {
            let piece = response.chunk().await.map_err(|error| {
                tracing::debug!("{}", root_cause(&error));
                io::Error::other(format!("the server stopped sending: {CUT_OFF}"))
            })?;
            io::Result::Ok(piece.map(|piece| (piece, response)))
        });
        Ok(Box::new(StreamReader::new(Box::pin(pieces))))
    }

    /// Repeats only what a quota turned away, since only that is known to have done nothing.
    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        static TOLD: Once = Once::new();
        let started = Instant::now();
        let mut deadline = started + QUOTA_PATIENCE;
        loop {
            let again = request.try_clone();
            let response = request
                .send()
                .await
                .map_err(|error| self.unreachable(&error))?;
            if response.status().is_success() || response.status().is_informational() {
                return Ok(response);
            }
            let problem = self.problem(response).await;
            if Arc::strong_count(&self.tunnels) > 1 && started.elapsed() < TURN_PATIENCE {
                deadline = Instant::now() + QUOTA_PATIENCE;
            }
            let pause = problem.retry_after().filter(|pause| {
                problem.error.kind == Kind::OverQuota
                    && *pause < deadline.duration_since(Instant::now())
            });
            let Some((again, pause)) = again.zip(pause) else {
                return Err(problem.into());
            };
            if started.elapsed() > LONGEST_PAUSE {
                TOLD.call_once(|| tracing::warn!("waiting for room: {problem}"));
            }
            tokio::time::sleep(
                pause.max((started.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
            )
            .await;
            request = again;
        }
    }

    async fn problem(&self, response: Response) -> Problem {
        let address = &self.address;
        let status = response.status();
        match serde_json::from_slice::<Problem>(&response.bytes().await.unwrap_or_default()) {
            Ok(problem) if problem.error.kind == Kind::Unauthorized && !self.has_token => {
                Problem::new(
                    Kind::Unauthorized,
                    format!(
                        "{address} needs a token. Put one from `nodeferry token create` in {TOKEN_VARIABLE}"
                    ),
                )
            }
            Ok(problem) if problem.error.code == Some(Code::NoTenant) => Problem::usage(format!(
                "an operator's token has no tenant. Name one in {TENANT_VARIABLE}"
            ))
            .with_code(Code::NoTenant),
            Ok(problem) => problem,
            Err(_) => Problem::new(
                match status {
                    StatusCode::PAYLOAD_TOO_LARGE => Kind::TooLarge,
                    _ if status.is_server_error() => Kind::Unavailable,
                    _ => Kind::Failure,
                },
                format!(
                    "{address} answered {status}, and not as nodeferry does. Check --server, and its proxy"
                ),
            ),
        }
    }

    fn unreachable(&self, error: &reqwest::Error) -> Error {
        let address = &self.address;
        let cause = root_cause(error);
        let message = if cause.contains("certificate") {
            format!(
                "cannot trust {address}: {cause}. Name its authority's PEM file in NODEFERRY_SERVER_CA"
            )
        } else if error.is_connect() {
            format!(
                "cannot reach {address}: {cause}. Check --server, and that `nodeferry serve` runs there"
            )
        } else {
            format!(
                "lost the connection to {address}: {cause}. The request may have been carried out"
            )
        };
        Error::new(ErrorKind::Unavailable, message)
    }
}

fn header(environment: &Environment, variable: &str, prefix: &str) -> Result<Option<HeaderValue>> {
    let Some(text) = environment
        .variable(variable)
        .filter(|text| !text.is_empty())
    else {
        return Ok(None);
    };
    let value = text
        .to_str()
        .and_then(|text| HeaderValue::try_from(format!("{prefix}{}", text.trim())).ok());
    let mut value =
        value.ok_or_else(|| Error::usage(format!("{variable} must be one line of plain text")))?;
    value.set_sensitive(true);
    Ok(Some(value))
}
