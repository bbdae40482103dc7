//! Sockets: where the server may listen, and how many connections it keeps, for how long.

mod slot;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures::TryFutureExt;
use http::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nodeferry_base::{Error, Result};
use parking_lot::Mutex;
use rustix::process::{Resource, geteuid, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use self::slot::Bounded;
pub(crate) use self::slot::ConnectionSlot;
use crate::tls::Tls;

/// For a request's head to arrive, and so for a connection to idle. A load balancer commonly keeps
/// one for a minute, and fails a request if the server closes it first.
const HEAD_PATIENCE: Duration = Duration::from_secs(75);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
/// For a closing connection's last reply to be read.
const LINGER: Duration = Duration::from_secs(2);
const MOST_CONNECTIONS: u64 = 8192;
/// Connections that may wait to be accepted. With the usual 128, one client's burst costs others a second.
const BACKLOG: u32 = 4096;
/// Bounds a request's head, and what a connection buffers.
const BUFFER_BYTES: usize = 64 << 10;

/// `unix:PATH` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        if let Some(path) = text.strip_prefix("unix:").filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path.into()));
        }
        let numeric = text
            .strip_prefix("localhost:")
            .map(|port| format!("127.0.0.1:{port}"));
        let address = numeric.as_deref().unwrap_or(text).parse();
        address
            .map(Self::Tcp)
            .map_err(|_| "write unix:PATH, or an address such as 127.0.0.1:8470 or [::]:8470")
    }
}

pub(crate) struct Listener {
    socket: Socket,
    tls: Option<Tls>,
}

enum Socket {
    Tcp(TcpListener),
    Unix {
        listener: UnixListener,
        file: SocketFile,
        private: bool,
    },
}

struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

impl Listener {
    pub(crate) fn tcp(address: SocketAddr, tls: Option<Tls>) -> Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() {
                TcpSocket::new_v4()?
            } else {
                TcpSocket::new_v6()?
            };
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let listener = listen().map_err(|error| {
            Error::failure(format!(
                "cannot listen on {address}: {error}. Choose another address"
            ))
        })?;
        Ok(Self {
            socket: Socket::Tcp(listener),
            tls,
        })
    }

    /// A `private` socket serves only this user. Any other also serves the file's group.
    pub(crate) async fn unix(path: &Path, private: bool) -> Result<Self> {
        // One that refuses connections was left by a server that was killed.
        if path
            .symlink_metadata()
            .is_ok_and(|found| found.file_type().is_socket())
            && UnixStream::connect(path)
                .await
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            _ = fs::remove_file(path);
        }
        let failed = |error| {
            Error::failure(format!(
                "cannot listen on unix:{}: {error}. Choose another path",
                path.display()
            ))
        };
        let listener = UnixListener::bind(path).map_err(failed)?;
        let file = SocketFile(path.to_owned());
        fs::set_permissions(
            path,
            Permissions::from_mode(if private { 0o600 } else { 0o660 }),
        )
        .map_err(failed)?;
        Ok(Self {
            socket: Socket::Unix {
                listener,
                file,
                private,
            },
            tls: None,
        })
    }

    /// With the port that the system chose. None for a Unix socket.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        match &self.socket {
            Socket::Tcp(listener) => listener.local_addr().ok(),
            Socket::Unix { .. } => None,
        }
    }

    /// What a client passes to `--server`.
    pub(crate) fn url(&self) -> String {
        if let Socket::Unix { file, .. } = &self.socket {
            return format!("unix:{}", file.0.display());
        }
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!(
            "{scheme}://{}",
            self.address()
                .map(|address| address.to_string())
                .unwrap_or_default()
        )
    }

    /// Serves until `stop`, and then until the requests under way have been answered.
    pub(crate) async fn serve(self, router: Router, stop: CancellationToken) {
        let connections = TaskTracker::new();
        stop.run_until_cancelled(self.accept_all(router, &connections, &stop))
            .await;
        drop(self);
        connections.close();
        connections.wait().await;
    }

    async fn accept_all(
        &self,
        router: Router,
        connections: &TaskTracker,
        stop: &CancellationToken,
    ) {
        // The rest of the open files are for nodes, buckets and state.
        let most = getrlimit(Resource::Nofile)
            .current
            .map_or(MOST_CONNECTIONS, |files| files / 2);
        let slots = Arc::new(Semaphore::new(most.min(MOST_CONNECTIONS) as usize));
        let open = Arc::new(Mutex::new(BTreeMap::<u64, CancellationToken>::new()));
        for number in 0u64.. {
            let (stream, peer) = self.accept().await;
            // When full, the oldest make room, or idle connections could keep everyone else out.
            let slot = loop {
                if slots.available_permits() == 0
                    && let Some((_, oldest)) = open.lock().pop_first()
                {
                    oldest.cancel();
                }
                if let Ok(Ok(permit)) =
                    timeout(Duration::from_millis(5), slots.clone().acquire_owned()).await
                {
                    break ConnectionSlot::new(peer, permit);
                }
            };
            let close = stop.child_token();
            open.lock().insert(number, close.clone());
            let router = router.clone();
            let tls = self.tls.as_ref().map(Tls::acceptor);
            let open = open.clone();
            connections.spawn(async move {
                match tls {
                    None => converse(stream, router, slot, &close).await,
                    Some(tls) => {
                        let handshake = timeout(HANDSHAKE_PATIENCE, tls.accept(stream));
                        if let Some(Ok(Ok(stream))) = close.run_until_cancelled(handshake).await {
                            converse(stream, router, slot, &close).await;
                        }
                    }
                }
                open.lock().remove(&number);
            });
        }
    }

    async fn accept(&self) -> (Either<TcpStream, UnixStream>, Option<SocketAddr>) {
        loop {
            let error = match &self.socket {
                Socket::Tcp(listener) => match listener.accept().await {
                    Ok((stream, peer)) => {
                        _ = stream.set_nodelay(true);
                        return (Either::Left(stream), Some(peer));
                    }
                    Err(error) => error,
                },
                Socket::Unix {
                    listener, private, ..
                } => match listener.accept().await {
                    // The file's mode is set only after it exists, and root ignores it.
                    Ok((stream, _)) if *private && !is_own_user(&stream) => continue,
                    Ok((stream, _)) => return (Either::Right(stream), None),
                    Err(error) => error,
                },
            };
            if error.kind() != io::ErrorKind::ConnectionAborted {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn is_own_user(stream: &UnixStream) -> bool {
    stream
        .peer_cred()
        .is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

/// Answers a connection's requests until either side closes it.
async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: Router,
    slot: ConnectionSlot,
    close: &CancellationToken,
) {
    let holders = slot.holders();
    let stream = Bounded::new(stream, holders.clone());
    let service = service_fn(move |mut request| {
        request.extensions_mut().insert(slot.lend());
        let slot = slot.clone();
        router.clone().oneshot(request).inspect_ok(move |response| {
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                slot.upgrade();
            }
        })
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_PATIENCE)
        .max_buf_size(BUFFER_BYTES);
    // Or it might copy a whole reply into a buffer that is charged to no one.
    http.writev(true);
    let mut connection = std::pin::pin!(
        http.serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
    );
    if close
        .run_until_cancelled(connection.as_mut())
        .await
        .is_some()
    {
        return;
    }
    if !holders.are_known() {
        return;
    }
    connection.as_mut().graceful_shutdown();
    // A request at work may finish, but a peer that only refuses to read cannot stay.
    let mut at_work = true;
    while timeout(LINGER, connection.as_mut()).await.is_err() && at_work {
        at_work = holders.are_at_work();
    }
}
