//! `POST …/exec` and `GET …/connect`, as any client would use them.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::{Client, LOCAL_TENANTS, Server, local_cluster};
use crate::harness::{Run, noise, wait_until};

/// Its shell writes its process id to the file `$0`, and then stays.
const LINGER: &str = r#"echo $$ > "$0"; echo started; exec sleep 1000"#;

struct Node {
    server: Server,
    client: Client,
    exec: String,
}

impl Node {
    fn start(tenants: &str) -> Self {
        let server = Server::start(tenants);
        let client = server.writer("red");
        client.put("/v1/clusters/c", local_cluster(1)).ok();
        let id =
            client.post("/v1/clusters/c/up", json!({})).ok().json()[0]["nodes"][0]["id"].clone();
        Self {
            exec: format!("/v1/clusters/c/nodes/{}/exec", id.as_str().unwrap()),
            server,
            client,
        }
    }

    fn run(&self, command: Value) -> Vec<Value> {
        self.client.post(&self.exec, command).ok().lines()
    }

    /// Returns once it has printed something.
    fn open(&self, script: &str, more: Value) -> impl BufRead + use<> {
        let mut command = json!({"argv": ["sh", "-c", script, self.server.sandbox.path("pid")]});
        command
            .as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        let (head, mut lines) =
            self.client
                .open("POST", &self.exec, command.to_string().as_bytes());
        head.ok();
        assert!(!lines.fill_buf().unwrap().is_empty());
        lines
    }

    fn command_runs(&self) -> bool {
        Path::new("/proc")
            .join(self.server.sandbox.read("pid").trim())
            .join("cwd")
            .exists()
    }

    fn base64(&self, flags: &str, bytes: &[u8]) -> Vec<u8> {
        self.server
            .sandbox
            .program("base64")
            .arg(flags)
            .run_with(bytes)
            .ok()
            .stdout
    }

    fn bytes_of(&self, stream: &str, lines: &[Value]) -> Vec<u8> {
        self.base64(
            "-d",
            lines
                .iter()
                .filter_map(|line| line[stream].as_str())
                .collect::<String>()
                .as_bytes(),
        )
    }
}

#[test]
fn every_byte_passes_and_the_last_line_is_the_exit_code() {
    let node = Node::start(LOCAL_TENANTS);
    let bytes = [(0..=255).collect(), noise("input", 600_000)].concat();
    let stdin = String::from_utf8(node.base64("-w0", &bytes)).unwrap();
    let lines =
        node.run(json!({"argv": ["sh", "-c", "tee copy; cat copy >&2; exit 42"], "stdin": stdin}));
    assert!(node.bytes_of("stdout", &lines) == bytes && node.bytes_of("stderr", &lines) == bytes);
    assert_eq!(lines.last(), Some(&json!({"exit": 42})));

    assert_eq!(
        node.run(json!({"argv": ["cat"]})).last(),
        Some(&json!({"exit": 0}))
    );
    assert_eq!(
        node.run(json!({"argv": ["cat"], "stdin": ""})).last(),
        Some(&json!({"exit": 0}))
    );
    assert_eq!(
        node.run(json!({"argv": ["true"], "stdin": stdin})).last(),
        Some(&json!({"exit": 0}))
    );
    assert_eq!(
        node.run(json!({"argv": ["sh", "-c", "kill -9 $$"]})).last(),
        Some(&json!({"exit": 137}))
    );
    let lines = node.run(json!({"argv": ["no-such-program"]}));
    assert_eq!(lines.last(), Some(&json!({"exit": 127})));
    assert!(
        String::from_utf8(node.bytes_of("stderr", &lines))
            .unwrap()
            .contains("cannot run no-such-program")
    );
}

#[test]
fn bad_request_is_refused_before_anything_runs() {
    let node = Node::start(LOCAL_TENANTS);
    let touch = json!(["touch", node.server.sandbox.path("ran")]);
    for (command, cause) in [
        (json!({"argv": []}), "`argv`"),
        (json!({"argv": ["a\0b"]}), "NUL"),
        (json!({"argv": touch, "stdin": "not base64"}), "`stdin`"),
        (json!({"argv": touch, "timeout": -1}), "`timeout`"),
        (json!({"argv": touch, "container": "side"}), "no containers"),
        (json!({"argv": touch, "tty": true}), "tty"),
    ] {
        node.client.post(&node.exec, command).is(400).says(cause);
    }
    node.client
        .post("/v1/clusters/c/nodes/nobody/exec", json!({"argv": touch}))
        .is(404)
        .says("no node nobody");
    node.client
        .get(&node.exec.replace("/exec", "/connect"))
        .is(400)
        .says("WebSocket");
    assert!(!node.server.sandbox.path("ran").exists());
}

#[test]
fn command_holds_a_place_and_ends_when_its_client_leaves() {
    let node = Node::start(&LOCAL_TENANTS.replace("red: {}", "red: {quotas: {commands: 1}}"));
    let lines = node.open(LINGER, json!({}));
    let refusal = node
        .client
        .post(&node.exec, json!({"argv": ["true"]}))
        .is(429);
    assert_eq!(refusal.json()["error"]["quota"], "commands");
    assert!(node.command_runs());
    drop(lines);
    wait_until("the command has ended", || !node.command_runs());
    wait_until("there is room", || {
        node.client
            .post(&node.exec, json!({"argv": ["true"]}))
            .status
            == 200
    });
}

#[test]
fn client_that_does_not_read_holds_the_command_up_and_the_timeout_still_ends_it() {
    let node = Node::start(LOCAL_TENANTS);
    let flood = r#"echo $$ > "$0"; head -c 100000000 /dev/urandom; touch "$0.done""#;
    let lines = node.open(flood, json!({"timeout": 3}));
    wait_until("the command has ended", || !node.command_runs());
    assert!(!node.server.sandbox.path("pid.done").exists());
    let lines: Vec<String> = lines.lines().map(Result::unwrap).collect();
    assert!(
        lines.iter().map(String::len).sum::<usize>() < 32 << 20,
        "the server read far ahead"
    );
    assert!(
        lines.last().unwrap().contains("ran past its timeout of 3s"),
        "{:.200}",
        lines.last().unwrap()
    );
}

#[test]
fn command_ends_with_its_token_and_with_its_tenant() {
    let mut node = Node::start(LOCAL_TENANTS);
    let _lines = node.open(LINGER, json!({}));
    let tokens = node
        .server
        .sandbox
        .run(&["token", "list", "--state", "state", "--json"])
        .ok()
        .json();
    node.server
        .sandbox
        .run(&[
            "token",
            "revoke",
            tokens[0]["id"].as_str().unwrap(),
            "--state",
            "state",
        ])
        .ok();
    wait_until("the revoked token's command has ended", || {
        !node.command_runs()
    });

    node.client = node.server.writer("red");
    let _lines = node.open(LINGER, json!({}));
    assert!(node.command_runs());
    node.server.sandbox.write(
        "tenants.yaml",
        LOCAL_TENANTS.replace("red: {}", "red: {grants: {}}"),
    );
    wait_until("the command has ended with its grant", || {
        !node.command_runs()
    });

    node.server.sandbox.write("tenants.yaml", LOCAL_TENANTS);
    node.server.operator().post("/v1/reload", json!({})).ok();
    let _lines = node.open(LINGER, json!({}));
    assert!(node.command_runs());
    node.server
        .sandbox
        .write("tenants.yaml", LOCAL_TENANTS.replace("  red: {}\n", ""));
    wait_until("the removed tenant's command has ended", || {
        !node.command_runs()
    });
}

const TEXT: u8 = 0x81;
const BINARY: u8 = 0x82;

/// Sends short WebSocket messages, and returns those of the server, up to its close.
fn converse(node: &Node, messages: &[(u8, &[u8])]) -> Vec<Vec<u8>> {
    // The key and its answer are the example of RFC 6455.
    let client = (node
        .client
        .with_header("connection", "upgrade")
        .with_header("upgrade", "websocket"))
    .with_header("sec-websocket-version", "13")
    .with_header("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
    let path = node.exec.replace("/exec", "/connect");
    client
        .get(&format!("{path}?instance=older"))
        .is(404)
        .says("a new node has its name");
    let (mut socket, mut head) = (BufReader::new(client.connect()), String::new());
    socket
        .get_mut()
        .write_all(client.head("GET", &path, 0).as_bytes())
        .unwrap();
    while socket.read_line(&mut head).unwrap() > 2 {}
    assert!(
        head.starts_with("HTTP/1.1 101") && head.contains("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="),
        "{head}"
    );
    for (kind, message) in messages {
        // A mask of zeros changes nothing.
        socket
            .get_mut()
            .write_all(&[&[*kind, 0x80 | message.len() as u8, 0, 0, 0, 0], *message].concat())
            .unwrap();
    }
    let mut read = |length: usize| {
        let mut bytes = vec![0; length];
        socket.read_exact(&mut bytes).map(|()| bytes).unwrap()
    };
    let mut answers = Vec::new();
    loop {
        let frame = read(2);
        let message = read(frame[1].into());
        match frame[0] {
            TEXT | BINARY => answers.push(message),
            0x88 => return answers,
            _ => {}
        }
    }
}

#[test]
fn websocket_speaks_the_documented_protocol() {
    let node = Node::start(LOCAL_TENANTS);
    let start = br#"{"start": {"argv": ["sh", "-c", "cat; exit 3"], "stdin": true}}"#;
    let answers = converse(
        &node,
        &[
            (TEXT, start),
            (BINARY, b"\0\xff"),
            (TEXT, br#"{"close_stdin": {}}"#),
        ],
    );
    assert_eq!(
        answers,
        [
            &br#"{"started":{"can_close_stdin":true}}"#[..],
            b"\x01\xff",
            br#"{"exit":3}"#
        ]
    );

    for first in [&br#"{"start": {"argv": []}}"#[..], b"nonsense"] {
        let answer: Value =
            serde_json::from_slice(&converse(&node, &[(TEXT, first)]).concat()).unwrap();
        assert_eq!(answer["error"]["kind"], "usage");
    }
}
