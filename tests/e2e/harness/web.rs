//! An HTTP server that answers as a test tells it to, and counts what reaches it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::{Run, Sandbox};

#[derive(Clone, Debug)]
pub(crate) struct WebRequest {
    /// The request line and the headers, with the empty line after them.
    pub(crate) head: String,
    pub(crate) body: String,
}

impl WebRequest {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }
}

/// `headers` is whole lines.
pub(crate) fn web_response(status: u16, headers: &str, body: &str) -> Option<String> {
    Some(format!(
        "HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n{body}",
        body.len()
    ))
}

pub(crate) struct WebServer {
    pub(crate) address: SocketAddr,
    seen: Arc<Seen>,
}

#[derive(Default)]
struct Seen {
    connections: AtomicUsize,
    requests: Mutex<Vec<WebRequest>>,
}

/// Gives the whole response, or None to hang up.
type Answer = dyn Fn(&WebRequest) -> Option<String> + Send + Sync;

impl WebServer {
    pub(crate) fn start(
        address: &str,
        answer: impl Fn(&WebRequest) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self::start_with(address, None, Arc::new(answer))
    }

    pub(crate) fn start_with(
        address: &str,
        tls: Option<Arc<ServerConfig>>,
        answer: Arc<Answer>,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            seen: Arc::default(),
        };
        let seen = server.seen.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                seen.connections.fetch_add(1, Ordering::SeqCst);
                let (seen, answer, tls) = (seen.clone(), answer.clone(), tls.clone());
                thread::spawn(move || match tls {
                    Some(tls) => serve(
                        StreamOwned::new(ServerConnection::new(tls).unwrap(), stream),
                        &seen,
                        &*answer,
                    ),
                    None => serve(stream, &seen, &*answer),
                });
            }
        });
        server
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub(crate) fn connections(&self) -> usize {
        self.seen.connections.load(Ordering::SeqCst)
    }

    /// Those since the last call.
    pub(crate) fn take_requests(&self) -> Vec<WebRequest> {
        std::mem::take(&mut self.seen.requests.lock().unwrap())
    }
}

fn serve(stream: impl Read + Write, seen: &Seen, answer: &Answer) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut request = WebRequest {
            head: String::new(),
            body: String::new(),
        };
        while !request.head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut request.head)? == 0 {
                return Ok(());
            }
        }
        let length = request
            .header("content-length")
            .map_or(0, |length| length.parse().unwrap());
        let mut body = Vec::new();
        stream.by_ref().take(length).read_to_end(&mut body)?;
        request.body = String::from_utf8_lossy(&body).into_owned();
        seen.requests.lock().unwrap().push(request.clone());
        let Some(response) = answer(&request) else {
            return Ok(());
        };
        stream.get_mut().write_all(response.as_bytes())?;
        stream.get_mut().flush()?;
    }
}

impl Sandbox {
    /// Writes a certificate for `names` to `file`, and returns the settings of a server that has it. `openssl req -x509`
    /// gives the constraint `CA:TRUE` unless it is told otherwise.
    pub(crate) fn self_signed(
        &self,
        file: &str,
        names: &str,
        constraint: &str,
    ) -> Arc<ServerConfig> {
        let make = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=server -keyout key \
             -out {file} -addext subjectAltName={names} -addext basicConstraints={constraint}"
        );
        self.program("openssl")
            .args(make.split_whitespace())
            .run()
            .ok();
        let certificate = CertificateDer::from_pem_file(self.path(file)).unwrap();
        let key = PrivateKeyDer::from_pem_file(self.path("key")).unwrap();
        #[allow(deprecated, reason = "ring is the one provider of the workspace")]
        let builder =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        builder
            .with_single_cert(vec![certificate], key)
            .unwrap()
            .into()
    }
}
