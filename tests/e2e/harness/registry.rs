//! Debian's docker-registry, and other makers' clients for it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use serde_json::{Value, json};

use super::{Run, Running, Sandbox, wait_until};

pub(crate) struct Registry {
    pub(crate) address: SocketAddr,
    server: Option<Running>,
    machine: Sandbox,
}

impl Registry {
    pub(crate) const USER: &str = "tester";
    pub(crate) const PASSWORD: &str = "not-a-secret";
    const HTPASSWD: &str = "tester:$2b$04$R1cc6D0JmL2yzGSyZhcuqeRliw2ojL1OqUz9jymdQDnHTir3Cj5Sa\n";

    /// On loopback, and open to all.
    pub(crate) fn start() -> Self {
        Self::start_with("127.0.0.1", |_, _| {})
    }

    /// It takes only `USER` and `PASSWORD`.
    pub(crate) fn with_login() -> Self {
        Self::start_with("127.0.0.1", |machine, config| {
            let path = machine.write("htpasswd", Self::HTPASSWD);
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path}});
        })
    }

    /// On an address of this machine, with a config that `adjust` may change.
    pub(crate) fn start_with(host: &str, adjust: impl FnOnce(&Sandbox, &mut Value)) -> Self {
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap();
        let machine = Sandbox::new();
        let mut config = json!({
            "version": "0.1",
            "log": {"level": "warn"},
            "storage": {"filesystem": {"rootdirectory": "data"}},
            "http": {"addr": address},
        });
        adjust(&machine, &mut config);
        machine.write("config.yml", config.to_string());
        let mut registry = Self {
            address,
            server: None,
            machine,
        };
        registry.restart();
        registry
    }

    /// Begins an outage.
    pub(crate) fn stop(&mut self) {
        self.server = None;
    }

    /// Ends an outage, with the same contents at the same address.
    pub(crate) fn restart(&mut self) {
        self.stop();
        let mut server = tool(&self.machine, "debian/usr/bin/docker-registry")
            .args(["serve", "config.yml"])
            .start();
        wait_until("the registry listens", || {
            let output = server.output();
            assert!(output.code.is_none(), "{output}");
            self.answers().unwrap_or(false)
        });
        self.server = Some(server);
    }

    /// A connection proves nothing: a process that is being started may still hold the socket that chose the port.
    fn answers(&self) -> io::Result<bool> {
        let mut connection = TcpStream::connect(self.address)?;
        connection.set_read_timeout(Some(Duration::from_secs(5)))?;
        connection.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut start = [0; 5];
        connection.read_exact(&mut start)?;
        Ok(start == *b"HTTP/")
    }

    /// The `oci://` name of `REPOSITORY:TAG`.
    pub(crate) fn name(&self, path: &str) -> String {
        format!("oci://{}/{path}", self.address)
    }

    /// Where it keeps a blob or a manifest.
    pub(crate) fn file(&self, digest: &str) -> PathBuf {
        let hex = digest.strip_prefix("sha256:").unwrap();
        self.machine.path(format!(
            "data/docker/registry/v2/blobs/sha256/{}/{hex}/data",
            &hex[..2]
        ))
    }

    /// `cosign` or `oras`, in a user's sandbox.
    pub(crate) fn client(sandbox: &Sandbox, program: &str) -> Command {
        let routes = fs::read_to_string("/proc/self/net/route").unwrap();
        assert!(
            !routes
                .lines()
                .any(|route| route.split('\t').nth(1) == Some("00000000")),
            "{program} runs only where there is no route out: use tests/run"
        );
        let mut command = tool(sandbox, &format!("bin/{program}"));
        command.env("COSIGN_PASSWORD", "");
        command
    }
}

fn tool(sandbox: &Sandbox, path: &str) -> Command {
    let usual =
        || PathBuf::from(env::var_os("HOME").unwrap()).join(".cache/nodeferry-dev/registry");
    let path = env::var_os("NODEFERRY_REGISTRY_TOOLS")
        .map_or_else(usual, PathBuf::from)
        .join(path);
    assert!(
        path.exists(),
        "there is no {}: use tests/run",
        path.display()
    );
    sandbox.program(path.to_str().unwrap())
}
