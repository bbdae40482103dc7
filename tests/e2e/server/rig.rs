//! A server of a test's own, and a plain HTTP client for it that shares no code with the product's.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Output, Run, Running, Sandbox};

/// Two tenants that may have local nodes.
pub(crate) const LOCAL_TENANTS: &str =
    "version: 1\ndefaults:\n  grants: {connect: {local: true}}\ntenants:\n  red: {}\n  blue: {}\n";

/// The config of a cluster of `count` local nodes.
pub(crate) fn local_cluster(count: u32) -> Value {
    json!({"provider": {"plugin": "local"}, "node_types": {"worker": {"count": count}}})
}

/// It runs in its sandbox, on `tenants.yaml` and the folder `state`. Dropping it kills it.
pub(crate) struct Server {
    pub(crate) process: Running,
    pub(crate) sandbox: Sandbox,
    /// What `--server` takes.
    pub(crate) url: String,
}

impl Server {
    /// On a free port of loopback.
    pub(crate) fn start(tenants: &str) -> Self {
        let sandbox = Sandbox::new();
        sandbox.write("tenants.yaml", tenants);
        Self::start_in(sandbox, &["--listen", "127.0.0.1:0"])
    }

    /// The sandbox must hold a `tenants.yaml`.
    pub(crate) fn start_in(sandbox: Sandbox, flags: &[&str]) -> Self {
        let mut command =
            sandbox.command(&["serve", "--tenants", "tenants.yaml", "--state", "state"]);
        let process = command.args(flags).start();
        Self::once_listening(process, sandbox)
    }

    /// `serve --owner`, and the writing end of its stdin.
    pub(crate) fn owner(sandbox: Sandbox, flags: &[&str]) -> (Self, File) {
        sandbox.program("mkfifo").arg("../stdin").run().ok();
        let stdin = File::options()
            .read(true)
            .write(true)
            .open(sandbox.path("../stdin"))
            .unwrap();
        let listen = format!("--listen=unix:{}", sandbox.path("../socket").display());
        let mut command = sandbox.program("sh");
        command.args([
            "-c",
            r#"exec "$@" <../stdin"#,
            "sh",
            Sandbox::BINARY,
            "serve",
            "--owner",
            &listen,
        ]);
        (
            Self::once_listening(command.args(flags).start(), sandbox),
            stdin,
        )
    }

    pub(crate) fn once_listening(mut process: Running, sandbox: Sandbox) -> Self {
        process.wait_for("{\"listening\"");
        let url = process.output().json()["listening"]
            .as_str()
            .unwrap()
            .to_owned();
        Self {
            process,
            sandbox,
            url,
        }
    }

    pub(crate) fn stop(self, signal: Signal) -> (Output, Sandbox) {
        self.process.signal(signal);
        (self.process.wait(), self.sandbox)
    }

    /// Ends it, and starts another on the same state. That one has another port.
    pub(crate) fn restart(self, signal: Signal) -> Self {
        Self::start_in(self.stop(signal).1, &["--listen", "127.0.0.1:0"])
    }

    /// The secret of a new token. `flags` are those of `nodeferry token create`.
    #[track_caller]
    pub(crate) fn token(&self, flags: &[&str]) -> String {
        let mut command = self
            .sandbox
            .command(&["token", "create", "--state", "state"]);
        command.args(flags).run().ok().text().trim().to_owned()
    }

    /// A client with a new token.
    #[track_caller]
    pub(crate) fn client(&self, flags: &[&str]) -> Client {
        self.anonymous().with_token(&self.token(flags))
    }

    #[track_caller]
    pub(crate) fn writer(&self, tenant: &str) -> Client {
        self.client(&["--tenant", tenant, "--role", "write"])
    }

    #[track_caller]
    pub(crate) fn operator(&self) -> Client {
        self.client(&["--role", "operator"])
    }

    pub(crate) fn anonymous(&self) -> Client {
        Client::new(&self.url)
    }

    /// A tenant's folder, where the tenants file names none.
    pub(crate) fn folder(&self, tenant: &str) -> PathBuf {
        self.sandbox.path("state/files").join(tenant)
    }
}

/// Each request has a connection of its own, and its path is sent as it is.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) url: String,
    pub(crate) token: Option<String>,
    headers: String,
}

pub(crate) trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

impl Client {
    pub(crate) fn new(url: &str) -> Self {
        Self {
            url: url.to_owned(),
            token: None,
            headers: String::new(),
        }
    }

    pub(crate) fn with_token(&self, token: &str) -> Self {
        Self {
            token: Some(token.to_owned()),
            ..self.clone()
        }
    }

    pub(crate) fn with_header(&self, name: &str, value: &str) -> Self {
        Self {
            headers: format!("{}{name}: {value}\r\n", self.headers),
            ..self.clone()
        }
    }

    pub(crate) fn get(&self, path: &str) -> Response {
        self.send("GET", path, b"")
    }

    pub(crate) fn delete(&self, path: &str) -> Response {
        self.send("DELETE", path, b"")
    }

    pub(crate) fn put(&self, path: &str, body: Value) -> Response {
        self.send("PUT", path, body.to_string().as_bytes())
    }

    pub(crate) fn post(&self, path: &str, body: Value) -> Response {
        self.send("POST", path, body.to_string().as_bytes())
    }

    pub(crate) fn patch(&self, path: &str, body: Value) -> Response {
        self.send("PATCH", path, body.to_string().as_bytes())
    }

    pub(crate) fn send(&self, method: &str, path: &str, body: &[u8]) -> Response {
        let (mut response, mut rest) = self.open(method, path, body);
        if response.status != 101 {
            rest.read_to_end(&mut response.body).unwrap();
        }
        response
    }

    /// Returns the reply's head, and its body as it arrives.
    pub(crate) fn open(
        &self,
        method: &str,
        path: &str,
        body: &[u8],
    ) -> (Response, impl BufRead + Send + use<>) {
        let mut stream = self.connect();
        stream
            .write_all(self.head(method, path, body.len()).as_bytes())
            .unwrap();
        // A server that refuses a request need not read all of it.
        _ = stream.write_all(body);
        let mut stream = BufReader::new(stream);
        let (request, mut head) = (format!("{method} {path:.200}"), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert!(
                stream.read_line(&mut head).unwrap() > 0,
                "{request} got no whole reply: {head:?}"
            );
        }
        let response = Response {
            status: head[9..12].parse().unwrap(),
            request,
            head,
            body: Vec::new(),
        };
        let body: Box<dyn Read + Send> = match response.header("content-length") {
            Some(length) if method != "HEAD" => Box::new(stream.take(length.parse().unwrap())),
            None if response.header("transfer-encoding").is_some() => {
                Box::new(Chunks(stream.take(0)))
            }
            _ => Box::new(stream),
        };
        (response, BufReader::new(body))
    }

    /// For a test that sends the body itself, on [`Self::connect`].
    pub(crate) fn head(&self, method: &str, path: &str, length: usize) -> String {
        let token = self
            .token
            .as_ref()
            .map(|token| format!("authorization: Bearer {token}\r\n"));
        let headers = token.unwrap_or_default() + &self.headers;
        let unless_given = |name, line| {
            if headers.to_lowercase().contains(name) {
                ""
            } else {
                line
            }
        };
        let host = unless_given("host:", "host: localhost\r\n");
        let close = unless_given("connection:", "connection: close\r\n");
        format!(
            "{method} {path} HTTP/1.1\r\n{headers}{host}{close}content-length: {length}\r\n\r\n"
        )
    }

    pub(crate) fn connect(&self) -> Box<dyn Stream> {
        match self.url.strip_prefix("unix:") {
            Some(path) => Box::new(UnixStream::connect(path).unwrap()),
            None => {
                Box::new(TcpStream::connect(self.url.strip_prefix("http://").unwrap()).unwrap())
            }
        }
    }
}

/// A chunked body. The limit is what is left of the present chunk.
struct Chunks<R>(std::io::Take<R>);

impl<R: BufRead> Read for Chunks<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let mut size = String::new();
        while self.0.limit() == 0
            && size.trim().is_empty()
            && self.0.get_mut().read_line(&mut size)? > 0
        {
            self.0
                .set_limit(u64::from_str_radix(size.trim(), 16).unwrap_or(0));
        }
        self.0.read(buffer)
    }
}

pub(crate) struct Response {
    request: String,
    head: String,
    pub(crate) status: u16,
    pub(crate) body: Vec<u8>,
}

impl Response {
    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        assert!((200..300).contains(&self.status), "{self}");
        self
    }

    #[track_caller]
    pub(crate) fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{self}");
        self
    }

    /// Asserts that it is an error whose message holds `text`.
    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        let said = self.json()["error"]["message"]
            .as_str()
            .is_some_and(|message| message.contains(text));
        assert!(said, "the error lacks {text:?}: {self}");
        self
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    /// The items of a JSON array.
    #[track_caller]
    pub(crate) fn list(&self) -> Vec<Value> {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    /// The lines of NDJSON.
    pub(crate) fn lines(&self) -> Vec<Value> {
        self.text()
            .lines()
            .filter(|line| !line.is_empty())
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

impl fmt::Display for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} got\n{}{:.4000}",
            self.request,
            self.head,
            self.text()
        )
    }
}
