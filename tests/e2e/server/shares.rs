//! A folder that the owner shares, as a worker on another machine reaches it.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};

use super::{Client, LOCAL_TENANTS, Server};
use crate::harness::Sandbox;

/// The status and body of a request by a client that trusts the share's certificate alone.
fn ask(share: &Value, method: &str, path: &str, body: &str) -> io::Result<(u16, String)> {
    let mut roots = RootCertStore::empty();
    roots
        .add(
            CertificateDer::from_pem_slice(share["certificate"].as_str().unwrap().as_bytes())
                .unwrap(),
        )
        .unwrap();
    #[allow(deprecated, reason = "ring is the one provider of the workspace")]
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots);
    let tls = ClientConnection::new(
        config.with_no_client_auth().into(),
        "nodeferry-share".try_into().unwrap(),
    );
    let socket = TcpStream::connect(format!(
        "{}:{}",
        share["host"].as_str().unwrap(),
        share["port"]
    ))?;
    let (mut stream, mut reply) = (StreamOwned::new(tls.unwrap(), socket), String::new());
    let head = Client::new("")
        .with_token(share["token"].as_str().unwrap())
        .head(method, path, body.len());
    stream.write_all((head + body).as_bytes())?;
    stream.read_to_string(&mut reply)?;
    Ok((
        reply[9..12].parse().unwrap(),
        reply.split_once("\r\n\r\n").unwrap().1.to_owned(),
    ))
}

fn with(share: &Value, key: &str, value: &Value) -> Value {
    let mut share = share.clone();
    share[key] = value.clone();
    share
}

#[test]
fn share_serves_one_folder_and_nothing_else_to_whoever_has_its_token() {
    let (host, _stdin) = Server::owner(Sandbox::new(), &[]);
    let (owner, sandbox) = (host.anonymous(), &host.sandbox);
    sandbox.write("private", "the owner's");
    let open = |folder| {
        owner
            .post(
                "/v1/shares",
                json!({"folder": folder, "address": "127.0.0.1"}),
            )
            .ok()
            .json()
    };
    let (share, other) = (open("results"), open("elsewhere"));
    let status = |share: &Value, method, path| ask(share, method, path, "").unwrap().0;

    assert_eq!(
        ask(&share, "PUT", "/v1/files?path=trial/weights", "w")
            .unwrap()
            .0,
        204
    );
    assert_eq!(sandbox.read("results/trial/weights"), "w");
    assert_eq!(
        ask(&share, "GET", "/v1/files?path=trial/weights", "").unwrap(),
        (200, "w".to_owned())
    );
    assert_eq!(status(&other, "GET", "/v1/files?path=trial/weights"), 404);
    assert_eq!(status(&share, "GET", "/v1/files?path=private"), 404);
    assert_eq!(status(&share, "GET", "/v1/files?path=../private"), 400);
    for (method, path) in [
        ("GET", "/"),
        ("GET", "/v1/clusters"),
        ("POST", "/v1/shares"),
        ("GET", "/metrics"),
    ] {
        assert_eq!(status(&share, method, path), 404, "{path}");
    }
    assert_eq!(
        status(
            &with(&share, "token", &other["token"]),
            "GET",
            "/v1/entries"
        ),
        401
    );
    let mistrusted = ask(
        &with(&share, "certificate", &other["certificate"]),
        "GET",
        "/v1/entries",
        "",
    );
    assert!(
        mistrusted
            .unwrap_err()
            .to_string()
            .contains("invalid peer certificate")
    );

    let taken = json!({"folder": "results", "address": "127.0.0.1", "port": share["port"]});
    owner
        .post("/v1/shares", taken)
        .is(422)
        .says("cannot listen on 127.0.0.1:");
    owner
        .post(
            "/v1/shares",
            json!({"folder": "private", "address": "127.0.0.1"}),
        )
        .is(422)
        .says("cannot make");
}

#[test]
fn new_host_resumes_a_share_for_the_workers_of_the_old_one() {
    let sandbox = Sandbox::new();
    // An address of this test's own, so that no other takes the port meanwhile.
    let wanted = json!({"folder": sandbox.path("results"), "address": "127.0.84.70"});
    let (host, _stdin) = Server::owner(Sandbox::new(), &[]);
    let share = host
        .anonymous()
        .post("/v1/shares", wanted.clone())
        .ok()
        .json();
    assert_eq!(
        ask(&share, "PUT", "/v1/files?path=weights", "w").unwrap().0,
        204
    );
    drop(host);

    let (host, _stdin) = Server::owner(Sandbox::new(), &[]);
    let resume = |share: Value| {
        host.anonymous()
            .post("/v1/shares", with(&wanted, "resume", &share))
    };
    resume(with(&share, "token", &json!("")))
        .is(400)
        .says("too short");
    resume(with(&share, "key", &json!("none")))
        .is(400)
        .says("private key");
    assert_eq!(resume(share.clone()).ok().json(), share);
    assert_eq!(
        ask(&share, "GET", "/v1/files?path=weights", "").unwrap(),
        (200, "w".to_owned())
    );
}

#[test]
fn server_with_tenants_shares_nothing_even_for_its_operator() {
    let server = Server::start(LOCAL_TENANTS);
    let wanted = json!({"folder": "made", "address": "127.0.0.1"});
    server
        .writer("red")
        .post("/v1/shares", wanted.clone())
        .is(403);
    server
        .operator()
        .with_header("nodeferry-tenant", "red")
        .post("/v1/shares", wanted)
        .is(403)
        .says("--owner");
    assert!(!server.folder("red").join("made").exists());
}
