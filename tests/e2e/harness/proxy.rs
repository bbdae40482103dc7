//! A proxy in front of the test cluster's API server, which drops connections as real ones do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::Sandbox;

pub(crate) struct Proxy {
    open: Arc<Mutex<Vec<TcpStream>>>,
}

impl Proxy {
    /// Points the sandbox's kubeconfig at a proxy that drops a connection when either direction has
    /// been silent for `idle`.
    pub(crate) fn before(sandbox: &Sandbox, idle: Option<Duration>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut config: Value = serde_json::from_str(&sandbox.read("../kubeconfig")).unwrap();
        let server = &mut config["clusters"][0]["cluster"]["server"];
        let address = server
            .as_str()
            .unwrap()
            .trim_start_matches("https://")
            .to_owned();
        *server = json!(format!("https://{}", listener.local_addr().unwrap()));
        sandbox.write("../kubeconfig", config.to_string());

        let proxy = Self {
            open: Arc::default(),
        };
        let open = Arc::clone(&proxy.open);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(&address).unwrap();
                forward(
                    client.try_clone().unwrap(),
                    server.try_clone().unwrap(),
                    idle,
                );
                forward(server, client.try_clone().unwrap(), idle);
                open.lock().unwrap().push(client);
            }
        });
        proxy
    }

    /// Drops every connection that is open now.
    pub(crate) fn cut(&self) {
        for connection in self.open.lock().unwrap().drain(..) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }
}

pub(super) fn forward(mut from: TcpStream, mut to: TcpStream, idle: Option<Duration>) {
    from.set_read_timeout(idle).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..length]).is_ok()
        {}
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    });
}
