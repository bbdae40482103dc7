//! A proxy in front of MinIO that notes each request, and can hold back or refuse those of nodes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::harness::Sandbox;
use crate::minio::Minio;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) target: String,
    pub(super) headers: Vec<(String, String)>,
}

impl Request {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, value)| value.as_str())
    }

    pub(super) fn is_of_node(&self) -> bool {
        self.header("user-agent")
            .is_some_and(|agent| agent.starts_with("ureq"))
    }

    pub(super) fn length(&self) -> u64 {
        self.header("content-length")
            .map_or(0, |length| length.parse().unwrap())
    }
}

/// What becomes of a request.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    Pass,
    /// Its connection is closed.
    Drop,
    /// It is never answered.
    Hold,
    /// One byte of its body is changed.
    Damage,
}

pub(super) struct Wiretap {
    pub(super) endpoint: String,
    shared: Arc<Mutex<Shared>>,
}

type Rule = dyn FnMut(&Request) -> Fate + Send;

struct Shared {
    requests: Vec<Request>,
    rule: Box<Rule>,
}

impl Wiretap {
    /// Points the sandbox at itself.
    pub(super) fn before(minio: &Minio, sandbox: &mut Sandbox) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        minio
            .env()
            .iter()
            .for_each(|(name, value)| sandbox.set(name, value));
        sandbox.set("AWS_ENDPOINT_URL", &endpoint);
        let shared = Arc::new(Mutex::new(Shared {
            requests: Vec::new(),
            rule: Box::new(|_| Fate::Pass),
        }));
        let address = minio.endpoint().replace("http://", "");
        let noting = shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&address) else {
                    return;
                };
                let mut answers = server.try_clone().unwrap();
                let mut back = client.try_clone().unwrap();
                thread::spawn(move || {
                    (
                        io::copy(&mut answers, &mut back),
                        back.shutdown(Shutdown::Both),
                    )
                });
                let noting = noting.clone();
                thread::spawn(move || {
                    (
                        forward(&client, &server, &noting),
                        server.shutdown(Shutdown::Both),
                    )
                });
            }
        });
        Self { endpoint, shared }
    }

    pub(super) fn set_rule(&self, rule: impl FnMut(&Request) -> Fate + Send + 'static) {
        self.shared.lock().unwrap().rule = Box::new(rule);
    }

    /// Returns the requests since the last call.
    pub(super) fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.shared.lock().unwrap().requests)
    }
}

fn forward(client: &TcpStream, mut server: &TcpStream, shared: &Mutex<Shared>) -> io::Result<()> {
    let mut client = BufReader::new(client);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if client.read_line(&mut head)? == 0 {
                return Ok(());
            }
        }
        let mut words = head.split(' ').map(str::to_owned);
        let headers = head.lines().filter_map(|line| line.split_once(": "));
        let request = Request {
            method: words.next().unwrap(),
            target: words.next().unwrap(),
            headers: headers
                .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
                .collect(),
        };
        let mut body = vec![0; request.length() as usize];
        client.read_exact(&mut body)?;
        let fate = {
            let mut shared = shared.lock().unwrap();
            shared.requests.push(request.clone());
            (shared.rule)(&request)
        };
        match fate {
            // As for a far driver. On a busy machine it could else be done before a node has found its own way.
            Fate::Pass if request.target.contains("list-type") => {
                thread::sleep(Duration::from_millis(500))
            }
            Fate::Pass => {}
            Fate::Drop => return Ok(()),
            Fate::Hold => return io::copy(&mut client, &mut io::sink()).map(drop),
            Fate::Damage => body[0] ^= 1,
        }
        server.write_all(&[head.as_bytes(), &body].concat())?;
    }
}
