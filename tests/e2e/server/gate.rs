//! What holds for every route: errors, bodies, the audit log, and clients that leave.

use std::io::{Read, Write};

use rustix::process::Signal;
use serde_json::json;

use super::{LOCAL_TENANTS, Server, local_cluster};
use crate::harness::{Run, Sandbox, wait_until};

#[test]
fn every_refusal_is_json_that_names_its_cause() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, up) = (server.writer("red"), "/v1/clusters/test/up");
    red.put("/v1/clusters/test", local_cluster(0)).ok();
    red.get("/v2/clusters").is(404).says("openapi.json");
    assert_eq!(
        red.get(up).is(405).says("POST").header("allow"),
        Some("POST")
    );
    red.send("POST", up, b"{").is(400).says("body");
    red.post(up, json!({"count": 1}))
        .is(400)
        .says("unknown field `count`");
    red.post(up, json!({"counts": {"worker": -1}}))
        .is(400)
        .says("counts.worker");
    red.post(&format!("{up}?dry_run=true"), json!({}))
        .is(400)
        .says("takes no query");
    red.get("/v1/clusters/test/nodes/n/logs?follow=maybe")
        .is(400)
        .says("in the query");
    red.get("/v1/clusters/%FF/nodes").is(400).says("UTF-8");
    red.send("POST", up, b"").ok();
    assert!(red.send("HEAD", "/v1/whoami", b"").ok().body.is_empty());

    let refusal = server
        .anonymous()
        .get("/v1/whoami")
        .is(401)
        .says("NODEFERRY_TOKEN");
    assert_eq!(refusal.header("www-authenticate"), Some("Bearer"));
    let operator = server.operator();
    operator
        .post(up, json!({}))
        .is(400)
        .says("Nodeferry-Tenant");
    operator
        .with_header("Nodeferry-Tenant", "green")
        .post(up, json!({}))
        .is(404)
        .says("no tenant green");
    operator
        .with_header("Nodeferry-Tenant", "red")
        .post(up, json!({}))
        .ok();
}

#[test]
fn body_of_no_declared_length_is_bounded_too() {
    let server = Server::start("version: 1\ntenants: {red: {quotas: {request_size: 1024}}}");
    let red = server.writer("red");
    let head = red
        .head("POST", "/v1/moves", 0)
        .replace("content-length: 0", "transfer-encoding: chunked");
    let (mut stream, mut reply) = (red.connect(), String::new());
    stream
        .write_all((head + &format!("258\r\n{:600}\r\n", "").repeat(2)).as_bytes())
        .unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(
        reply.starts_with("HTTP/1.1 413") && reply.contains(r#""quota":"request_size""#),
        "{reply}"
    );
}

#[test]
fn write_whose_client_leaves_is_finished_and_audited_with_its_plugin() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, operator) = (server.writer("red"), server.operator());
    red.put("/v1/clusters/test", local_cluster(2)).ok();
    red.post("/v1/clusters/test/up", json!({"counts": {"worker": 1}}))
        .ok();
    // `up` waits for this lock, so the client can leave while it is under way.
    let lock = server
        .sandbox
        .program("find")
        .args(["state", "-name", "up.lock"])
        .run()
        .ok()
        .text();
    let lock = std::fs::File::open(server.sandbox.path(lock.trim())).unwrap();
    lock.lock().unwrap();
    let mut stream = red.connect();
    stream
        .write_all(red.head("POST", "/v1/clusters/test/up", 0).as_bytes())
        .unwrap();
    let pid = format!(" {} ", server.process.id());
    wait_until("`up` waits", || {
        std::fs::read_to_string("/proc/locks")
            .unwrap()
            .lines()
            .any(|line| line.contains("->") && line.contains(&pid))
    });
    drop(stream);
    red.get("/v1/tenants").is(403);
    drop(lock);

    let audit = || operator.get("/v1/audit?tenant=red").ok().list();
    wait_until("it is audited", || {
        audit()
            .iter()
            .filter(|entry| entry["action"] == "up")
            .count()
            == 2
    });
    assert_eq!(red.get("/v1/clusters/test/nodes").ok().list().len(), 2);
    let (entries, provider) = (audit(), red.get("/v1/clusters/test/provider").ok().json());
    let (denial, up) = (&entries[entries.len() - 2], &entries[entries.len() - 1]);
    assert_eq!(
        (&denial["action"], &denial["status"]),
        (&json!("listTenants"), &json!(403))
    );
    assert_eq!(
        up["token"],
        red.get("/v1/whoami").ok().json()["token"]["id"]
    );
    assert_eq!(
        up["plugins"],
        json!({provider["digest"].as_str().unwrap(): "local"})
    );
}

#[test]
fn stream_ends_when_its_token_is_revoked() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    let (head, mut events) = red.open("GET", "/v1/events?follow=true", b"");
    head.ok();
    let id = red.get("/v1/whoami").ok().json()["token"]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    server
        .sandbox
        .run(&["token", "revoke", "--state", "state", &id])
        .ok();
    let reader = std::thread::spawn(move || events.read_to_end(&mut Vec::new()).is_ok());
    wait_until("the stream ends", || reader.is_finished());
    red.get("/v1/events").is(401);
}

#[test]
fn reply_that_is_not_read_keeps_its_place_in_the_quota() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "tenants.yaml",
        LOCAL_TENANTS.replace("red: {}", "red: {quotas: {requests: 1}}"),
    );
    // Unlike TCP's, its buffers do not grow to hold the reply.
    let listen = format!("--listen=unix:{}", sandbox.path("socket").display());
    let server = Server::start_in(sandbox, &[&listen]);
    let (red, mut config) = (server.writer("red"), local_cluster(0));
    config["node_types"]["worker"]["config"] = json!({"command": ["x".repeat(900_000)]});
    server
        .operator()
        .with_header("Nodeferry-Tenant", "red")
        .put("/v1/clusters/test", config)
        .ok();
    let (head, mut rest) = red.open("GET", "/v1/clusters/test", b"");
    head.ok();
    assert_eq!(
        red.get("/v1/whoami").is(429).json()["error"]["quota"],
        "requests"
    );
    assert!(rest.read_to_end(&mut Vec::new()).unwrap() > 900_000);
    wait_until("its place is free", || red.get("/v1/whoami").status == 200);
}

#[test]
fn body_that_comes_after_its_token_was_revoked_changes_nothing() {
    let server = Server::start(LOCAL_TENANTS);
    let plugin = include_bytes!("../../../providers/components/live.wasm");
    let config = local_cluster(0).to_string();
    for (path, body) in [
        ("clusters/c", config.as_bytes()),
        ("plugins/p", plugin),
        ("files?path=f", b"late"),
    ] {
        let red = server.writer("red").with_header("expect", "100-continue");
        let (mut stream, mut reply) = (red.connect(), [0; 25]);
        stream
            .write_all(
                red.head("PUT", &format!("/v1/{path}"), body.len())
                    .as_bytes(),
            )
            .unwrap();
        stream.read_exact(&mut reply).unwrap();
        assert!(reply.starts_with(b"HTTP/1.1 100"));
        server
            .sandbox
            .run(&[
                "token",
                "revoke",
                "--state",
                "state",
                red.token.as_ref().unwrap(),
            ])
            .ok();
        // The server may have hung up by now.
        _ = stream
            .write_all(body)
            .and_then(|()| stream.read(&mut reply));
        server.writer("red").get(&format!("/v1/{path}")).is(404);
    }
}

#[test]
fn config_that_is_accepted_can_be_read_back_at_the_next_start() {
    let server = Server::start(LOCAL_TENANTS);
    let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
    let put = |value: &str| {
        let config = r#"{"provider": {"plugin": "local"}, "node_types": {"a": {"config": VALUE}}}"#;
        server.writer("red").send(
            "PUT",
            "/v1/clusters/c",
            config.replace("VALUE", value).as_bytes(),
        )
    };
    put(&nested(124)).is(400).says("64 levels");
    put(&format!(
        r#"{{"\u0024serde_json::private::RawValue": "{}"}}"#,
        nested(124)
    ))
    .is(400)
    .says("reserved");
    put(&format!(r#"[{}, "\"{}"]"#, nested(60), nested(124))).ok();
    server
        .restart(Signal::KILL)
        .writer("red")
        .get("/v1/clusters/c/nodes")
        .ok();
}

#[test]
fn key_in_a_buckets_address_reaches_no_log() {
    let server = Server::start(LOCAL_TENANTS);
    let order = json!({"from": "s3://id:hunter2@bucket/runs", "to": "runs"});
    server
        .writer("red")
        .post("/v1/clusters/c/copies", order)
        .is(400);
    let log = server.stop(Signal::TERM).0.stderr;
    assert!(
        log.contains("/c/copies") && !log.contains("hunter2"),
        "{log}"
    );
}
