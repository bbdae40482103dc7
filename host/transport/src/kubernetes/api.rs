//! Requests to the API server, under credentials that are renewed as they expire.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{CONNECTION, HeaderName, HeaderValue, UPGRADE, USER_AGENT};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use kube::client::{Body, Connection};
use kube::{Client, Config};
use nodeferry_base::text::root_cause;
use tokio::sync::{Mutex, OnceCell};

use super::kubeconfig::{Settings, Target};
use super::recent::RecentPods;
use super::session::Session;
use crate::{Error, Result};

/// For the server's answer to begin, and again for the rest of it.
const ANSWER_DEADLINE: Duration = Duration::from_secs(30);
/// A plugin can create large objects, and then ask for a page of them.
const MOST_ANSWER_BYTES: usize = 256 << 20;
/// How often a request is sent when the server says that it is too busy to look at it.
const THROTTLED_ATTEMPTS: u32 = 4;
const EXEC_PROTOCOL: &str = "v4.channel.k8s.io";

/// One identity's way to one cluster. It reads and connects to nothing until it is used.
pub struct Api {
    settings: Settings,
    loaded: OnceCell<(Target, Config)>,
    session: Mutex<Option<Arc<Session>>>,
    pub(super) recent: RecentPods,
    /// When an exec last had to fall back to a WebSocket.
    pub(super) spdy_failed: parking_lot::Mutex<Option<Instant>>,
}

/// Its URI is only a path and a query.
type Request = http::Request<Vec<u8>>;

pub(super) fn get(path: &str) -> Result<Request> {
    let malformed = |error: http::Error| Error::Malformed(error.to_string());
    http::Request::get(path).body(Vec::new()).map_err(malformed)
}

/// What the server said in place of what was asked for.
pub(super) struct Refusal {
    pub(super) code: u16,
    pub(super) message: String,
}

impl Refusal {
    pub(super) fn parse(code: u16, body: &[u8]) -> Self {
        let status = serde_json::from_slice::<serde_json::Value>(body).unwrap_or_default();
        let text = String::from_utf8_lossy(body);
        Self {
            code,
            message: status["message"]
                .as_str()
                .unwrap_or(text.trim())
                .chars()
                .take(1000)
                .collect(),
        }
    }
}

impl Api {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            loaded: OnceCell::new(),
            session: Mutex::default(),
            recent: RecentPods::default(),
            spdy_failed: None.into(),
        }
    }

    /// Which cluster and namespace are meant. This reads the kubeconfig, and asks no server.
    pub async fn target(&self) -> Result<&Target> {
        Ok(&self.loaded().await?.0)
    }

    /// Any answer of the server is a response, except one that refuses the credentials.
    pub async fn send(&self, request: Request) -> Result<http::Response<Bytes>> {
        let asked = Instant::now();
        let (head, body) = self.stream(&request).await?.into_parts();
        let body = self.collect(body).await?;
        if request.method() == Method::GET && head.status.is_success() {
            self.recent.remember(request.uri().path(), &body, asked);
        }
        Ok(http::Response::from_parts(head, body))
    }

    pub(super) async fn stream(&self, request: &Request) -> Result<http::Response<Body>> {
        let send =
            |client: Client| async move { client.send(signed(request).map(Body::from)).await };
        self.attempt(send, |response| response.status().as_u16())
            .await
    }

    pub(super) async fn collect(&self, body: Body) -> Result<Bytes> {
        self.within_deadline(gather(body, MOST_ANSWER_BYTES))
            .await?
    }

    pub(super) async fn open_spdy(
        &self,
        request: &Request,
    ) -> Result<Result<TokioIo<Upgraded>, Refusal>> {
        let mut request = request.clone();
        *request.method_mut() = Method::POST;
        let protocol = HeaderName::from_static("x-stream-protocol-version");
        let headers = [
            (CONNECTION, "Upgrade"),
            (UPGRADE, "SPDY/3.1"),
            (protocol.clone(), EXEC_PROTOCOL),
        ];
        request
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        let answer = self.stream(&request).await?;
        let code = answer.status().as_u16();
        if answer
            .headers()
            .get(protocol)
            .is_none_or(|name| name != EXEC_PROTOCOL)
        {
            return Ok(Err(Refusal::parse(
                code,
                &self.collect(answer.into_body()).await?,
            )));
        }
        let upgraded = hyper::upgrade::on(answer).await;
        Ok(upgraded.map(TokioIo::new).map_err(|error| Refusal {
            code,
            message: error.to_string(),
        }))
    }

    pub(super) async fn open_websocket(
        &self,
        request: &Request,
    ) -> Result<Result<Connection, Refusal>> {
        let connect = |client: Client| async move {
            match client.connect(signed(request)).await {
                Err(kube::Error::Api(status)) => Ok(Err(Refusal {
                    code: status.code,
                    message: status.message,
                })),
                connected => connected.map(Ok),
            }
        };
        let switched = StatusCode::SWITCHING_PROTOCOLS.as_u16();
        self.attempt(connect, |answer| {
            answer
                .as_ref()
                .map_or_else(|refusal| refusal.code, |_| switched)
        })
        .await
    }

    /// Repeats a request only after the two answers which prove that the server did not act on it.
    async fn attempt<T, F>(
        &self,
        request: impl Fn(Client) -> F,
        status: impl Fn(&T) -> u16,
    ) -> Result<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let mut session = self.session(None).await?;
        let mut renewed = false;
        let mut attempts = 1;
        loop {
            let answer = self
                .within_deadline(request(session.client.clone()))
                .await?;
            match status(&answer) {
                401 if renewed => {
                    return Err(Error::Unauthorized {
                        server: self.target().await?.server.clone(),
                    });
                }
                401 => {
                    session = self.session(Some(&session)).await?;
                    renewed = true;
                }
                429 if attempts < THROTTLED_ATTEMPTS => {
                    tokio::time::sleep(Duration::from_millis(500) * attempts).await;
                    attempts += 1;
                }
                _ => return Ok(answer),
            }
        }
    }

    /// The current session, or a new one in place of an expired or `refused` one. Requests that ask
    /// at the same time share one run of the credential plugin.
    async fn session(&self, refused: Option<&Arc<Session>>) -> Result<Arc<Session>> {
        let asked = Instant::now();
        let (target, first_config) = self.loaded().await?;
        let mut current = self.session.lock().await;
        let config = match &*current {
            None => first_config.clone(),
            Some(session) if refused.is_some_and(|refused| Arc::ptr_eq(refused, session)) => {
                self.settings.reload(target)?
            }
            Some(session) if session.is_expiring() && session.opened < asked => {
                self.settings.reload(target)?
            }
            Some(session) => return Ok(session.clone()),
        };
        let session = Session::open(config, &self.settings, target).await?;
        Ok(current.insert(Arc::new(session)).clone())
    }

    async fn loaded(&self) -> Result<&(Target, Config)> {
        self.loaded
            .get_or_try_init(async || self.settings.load())
            .await
    }

    async fn within_deadline<T>(&self, step: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let cause = match tokio::time::timeout(ANSWER_DEADLINE, step).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(kube::Error::Auth(error))) => {
                return Err(Error::Credentials(format!(
                    "cannot renew your credentials: {error}. Log in again"
                )));
            }
            Ok(Err(error)) => root_cause(&error),
            Err(_) => format!(
                "no answer in {}",
                humantime::format_duration(ANSWER_DEADLINE)
            ),
        };
        Err(Error::Unreachable {
            server: self.target().await?.server.clone(),
            cause,
        })
    }
}

async fn gather(body: Body, most: usize) -> kube::Result<Result<Bytes>> {
    match Limited::new(body, most)
        .collect()
        .await
        .map_err(|error| error.downcast::<kube::Error>())
    {
        Ok(whole) => Ok(Ok(whole.to_bytes())),
        Err(Ok(broken)) => Err(*broken),
        Err(Err(_)) => Ok(Err(Error::TooLarge {
            mebibytes: most >> 20,
        })),
    }
}

/// A copy that names its sender, for the cluster's audit log.
fn signed(request: &Request) -> Request {
    let mut request = request.clone();
    let sender = HeaderValue::from_static(concat!("nodeferry/", env!("CARGO_PKG_VERSION")));
    request.headers_mut().insert(USER_AGENT, sender);
    request
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn answer_is_read_only_up_to_the_limit() {
        let read = async |length| gather(vec![0; length].into(), 1 << 20).await.unwrap();
        assert_eq!(read(1 << 20).await.unwrap().len(), 1 << 20);
        assert!(
            read((1 << 20) + 1)
                .await
                .unwrap_err()
                .to_string()
                .contains("limit of 1 MiB")
        );
    }
}
