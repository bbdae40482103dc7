//! Where the server listens, and whom it keeps out.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;

use super::{LOCAL_TENANTS, Server, local_cluster};
use crate::harness::{Output, Run, Sandbox, wait_until};

const SERVE: [&str; 5] = ["serve", "--tenants", "tenants.yaml", "--state", "state"];

fn operators_machine() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("tenants.yaml", LOCAL_TENANTS);
    sandbox
}

fn serve(sandbox: &Sandbox, flags: &[&str]) -> Output {
    sandbox.command(&SERVE).args(flags).run()
}

#[test]
fn address_that_others_reach_needs_tls_or_a_proxy() {
    let sandbox = operators_machine();
    for address in ["0.0.0.0:0", "[::]:0", "192.0.2.1:8470"] {
        serve(&sandbox, &["--check", "--listen", address])
            .exits(2)
            .says("--behind-proxy");
        serve(
            &sandbox,
            &["--check", "--listen", address, "--behind-proxy"],
        )
        .ok();
    }
    serve(&sandbox, &["--listen", "0.0.0.0:0"])
        .exits(2)
        .says("in clear");
    serve(&sandbox, &["--listen", "example"])
        .exits(2)
        .says("unix:PATH");
    serve(&sandbox, &["--listen", "127.0.0.1:0", "-n", "research"])
        .exits(2)
        .says("only for --owner");
    assert_eq!(
        serve(&sandbox, &["--check", "--json"]).ok().json()["tenants"][1],
        "red"
    );
    assert!(!sandbox.path("state").exists());
}

#[test]
fn unix_socket_is_closed_to_others_and_is_taken_over_only_from_a_dead_server() {
    let sandbox = operators_machine();
    let socket = sandbox.path("socket");
    let listen = ["--listen", &format!("unix:{}", socket.display())];
    let server = Server::start_in(sandbox, &listen);
    assert_eq!(
        fs::metadata(&socket).unwrap().permissions().mode() & 0o777,
        0o660
    );
    server.anonymous().get("/v1/whoami").is(401);
    serve(&server.sandbox, &listen)
        .exits(1)
        .says("cannot listen");
    assert_eq!(
        server.writer("red").get("/v1/whoami").ok().json()["tenant"],
        "red"
    );

    let server = Server::start_in(server.stop(Signal::KILL).1, &listen);
    server.anonymous().get("/readyz").ok();
    let (output, sandbox) = server.stop(Signal::TERM);
    output.ok();
    assert!(!socket.exists());

    sandbox.write("socket", "someone's file");
    serve(&sandbox, &listen).exits(1).says("cannot listen");
    assert_eq!(sandbox.read("socket"), "someone's file");
}

#[test]
#[ignore = "needs openssl and curl"]
fn tls_is_served_and_a_renewed_certificate_needs_no_restart() {
    let sandbox = operators_machine();
    for name in ["old", "new"] {
        let make = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
             -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        );
        sandbox
            .program("openssl")
            .args(make.split_whitespace())
            .run()
            .ok();
    }
    let install = |sandbox: &Sandbox, name: &str| {
        fs::copy(
            sandbox.path(name),
            sandbox.path(format!("tls{}", &name[3..])),
        )
    };
    let flags = [
        "--listen",
        "127.0.0.1:0",
        "--tls-cert",
        "tls.crt",
        "--tls-key",
        "tls.key",
    ];
    install(&sandbox, "old.crt").unwrap();
    install(&sandbox, "new.key").unwrap();
    serve(&sandbox, &flags)
        .exits(2)
        .says("cannot be used with this key");
    install(&sandbox, "old.key").unwrap();

    let mut server = Server::start_in(sandbox, &flags);
    let answers = |server: &Server, url: &str, trusted: &str| {
        let mut curl = server.sandbox.program("curl");
        curl.args(["-s", "--cacert", trusted, &format!("{url}/healthz")])
            .run()
            .text()
            == "ok\n"
    };
    assert!(answers(&server, &server.url, "old.crt"));
    assert!(!answers(&server, &server.url, "new.crt"));
    assert!(!answers(
        &server,
        &server.url.replace("https:", "http:"),
        "old.crt"
    ));

    install(&server.sandbox, "new.crt").unwrap();
    server.process.wait_for("cannot be used with this key");
    assert!(answers(&server, &server.url, "old.crt"));
    install(&server.sandbox, "new.key").unwrap();
    wait_until("the new certificate is served", || {
        answers(&server, &server.url, "new.crt")
    });
}

#[test]
fn page_of_another_site_cannot_use_a_loopback_server() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    red.with_header("Origin", "https://other.example")
        .get("/v1/whoami")
        .is(403)
        .says("another site");
    red.with_header("Origin", "null").get("/v1/whoami").is(403);
    red.with_header("Origin", "http://localhost")
        .get("/v1/whoami")
        .ok();
    let mut rebound = red.with_header("Host", "other.example:8470");
    rebound.get("/v1/whoami").is(403).says("--behind-proxy");
    red.with_header("Host", "[::1]:8470").get("/v1/whoami").ok();
    let preflight =
        red.with_header("Origin", "https://other.example")
            .send("OPTIONS", "/v1/whoami", b"");
    assert_eq!(
        preflight.is(405).header("access-control-allow-origin"),
        None
    );

    let server = Server::start_in(
        server.stop(Signal::TERM).1,
        &["--listen", "127.0.0.1:0", "--behind-proxy"],
    );

    rebound.url.clone_from(&server.url);
    rebound.get("/v1/whoami").ok();
}

#[test]
fn connections_that_never_finish_a_request_keep_nobody_out() {
    let sandbox = operators_machine();
    let mut command = sandbox.program("sh");
    command
        .args(["-c", r#"ulimit -n 128 && exec "$@""#, "sh", Sandbox::BINARY])
        .args(SERVE);
    let server = Server::once_listening(command.args(["--listen", "127.0.0.1:0"]).start(), sandbox);
    let red = server.writer("red");
    let mut upload = red.connect();
    upload
        .write_all((red.head("PUT", "/v1/files?path=slow", 4) + "sl").as_bytes())
        .unwrap();
    wait_until("the upload is under way", || {
        let used = red.get("/metrics").ok().text();
        used.lines().any(|line| {
            line.contains("used") && line.contains("\"transfers\"") && line.ends_with(" 1")
        })
    });

    let idle = |_| {
        let mut stream = TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
        stream.write_all(b"GET /healthz HTTP/1.1\r\nho").unwrap();
        stream
    };
    let _idle: Vec<_> = (0..200).map(idle).collect();
    red.get("/v1/whoami").ok();
    upload.write_all(b"ow").unwrap();
    let mut reply = String::new();
    upload.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 204"), "{reply}");
    assert_eq!(red.get("/v1/files?path=slow").ok().text(), "slow");
    assert!(
        !server
            .stop(Signal::TERM)
            .0
            .ok()
            .stderr
            .contains("cannot accept")
    );
}

#[test]
fn server_that_is_flushing_is_healthy_but_not_ready_until_a_second_signal() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    red.put("/v1/clusters/test", local_cluster(1)).ok();
    let launch = json!({"config": {"command": ["sh", "-c", "mkdir out; head -c 8M /dev/urandom >out/big; echo written"]}});
    let node = red.post("/v1/clusters/test/nodes", launch).ok().json()[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    wait_until("it has written", || {
        red.get(&format!("/v1/clusters/test/nodes/{node}/logs"))
            .text()
            == "written\n"
    });
    // Its flush would take hours.
    red.put(
        "/v1/clusters/test/jobs/out",
        json!({"from": "*:out", "to": "out", "bandwidth": "1K"}),
    )
    .ok();

    server.process.signal(Signal::TERM);
    wait_until("it is not ready", || red.get("/readyz").status == 503);
    red.get("/healthz").ok();
    red.get("/v1/clusters").is(503).says("stopping");
    server.stop(Signal::TERM).0.exits(143);
}

#[test]
fn long_heads_that_never_end_keep_no_other_out() {
    let server = Server::start(LOCAL_TENANTS);
    let padding = "x".repeat(20_000);
    let mut stalled = Vec::new();
    for _ in 0..200 {
        let mut stream = server.anonymous().connect();
        write!(stream, "GET /healthz HTTP/1.1\r\nPadding: {padding}").unwrap();
        stalled.push(stream);
    }
    // The oldest is cut off to make room: its connection ends with no reply.
    assert!(matches!(stalled[0].read(&mut [0]), Ok(0) | Err(_)));
    server
        .writer("red")
        .with_header("Padding", &padding)
        .get("/v1/whoami")
        .ok();
}
