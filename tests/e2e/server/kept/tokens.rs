//! `nodeferry token`, beside a running server.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::harness::{Output, Sandbox};

fn token(sandbox: &Sandbox, line: &str) -> Output {
    sandbox.run(
        &format!("token {line} --state state")
            .split(' ')
            .collect::<Vec<_>>(),
    )
}

#[test]
fn token_works_from_its_creation_until_its_revocation_and_its_secret_is_kept_nowhere() {
    let mut server = Server::start(LOCAL_TENANTS);
    let made = token(&server.sandbox, "create --tenant red --name ci --json")
        .ok()
        .json();
    let (id, secret) = (
        made["id"].as_str().unwrap(),
        made["secret"].as_str().unwrap(),
    );
    let (reader, other) = (server.anonymous().with_token(secret), server.writer("blue"));
    assert_eq!(reader.get("/v1/whoami").ok().json()["role"], "read");
    let listed = token(&server.sandbox, "list --tenant red --json")
        .ok()
        .json();
    assert_eq!(listed, json!([reader.get("/v1/whoami").json()["token"]]));
    let table = token(&server.sandbox, "list").ok().text();
    assert!(
        table.contains(&format!("{id}  red     read   never    ci")),
        "{table}"
    );

    let (_, mut own_stream) = reader.open("GET", "/v1/events?follow=true", b"");
    let (_, mut other_stream) = other.open("GET", "/v1/events?follow=true", b"");
    assert_eq!(
        token(&server.sandbox, &format!("revoke {id} --json"))
            .ok()
            .json()["name"],
        "ci"
    );
    reader.get("/v1/whoami").is(401);
    _ = own_stream.read_to_end(&mut Vec::new());
    other.get("/v1/audit").is(403);
    assert_eq!(events::next(&mut other_stream)["event"], "denied");
    token(&server.sandbox, &format!("revoke {id}"))
        .exits(1)
        .says("no such token");

    assert!(!server.process.output().stderr.contains(secret));
    for file in ["state.db", "state.db-wal"].map(|name| server.sandbox.path("state").join(name)) {
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(&secret[4..]));
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn leaked_token_is_revoked_by_its_secret() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    red.get("/v1/clusters").ok();
    token(
        &server.sandbox,
        &format!("revoke {}", red.token.as_ref().unwrap()),
    )
    .ok();
    red.get("/v1/clusters").is(401);
}

#[test]
fn token_that_expires_ends_its_stream() {
    let server = Server::start(LOCAL_TENANTS);
    // A busy machine may let a few expire unused.
    let mut streams = (1..).map(|seconds| {
        let red = server.client(&["--tenant", "red", "--expires", &format!("{seconds}s")]);
        (red.open("GET", "/v1/events?follow=true", b""), red)
    });
    let ((_, mut stream), red) = streams.find(|((head, _), _)| head.status == 200).unwrap();
    _ = stream.read_to_end(&mut Vec::new());
    red.get("/v1/whoami").is(401);
    assert!(
        token(&server.sandbox, "list")
            .ok()
            .text()
            .contains("expired")
    );
}

#[test]
fn token_that_makes_no_sense_is_refused_before_anything_is_written() {
    let sandbox = Sandbox::new();
    for (line, remedy) in [
        ("create --role write", "--tenant"),
        ("create --role operator --tenant red", "whole server"),
        ("create --role admin", "read, write or operator"),
        (
            "create --tenant red --cluster a --folder b",
            "one token for each",
        ),
        (
            "create --tenant red --folder ../blue",
            "inside the tenant's folder",
        ),
        (
            "create --tenant red --folder /",
            "inside the tenant's folder",
        ),
        ("create --tenant a/b", "not a valid name"),
        ("create --tenant red --expires soon", "12h or 90d"),
        ("create --tenant red --expires 9000y", "Leave out --expires"),
        ("list", "Check --state"),
        ("revoke 1", "Check --state"),
    ] {
        token(&sandbox, line).exits(2).says(remedy);
    }
    assert!(!sandbox.path("state").exists());
}

#[test]
fn tokens_are_made_side_by_side_in_a_folder_that_is_new() {
    let sandbox = Sandbox::new();
    std::thread::scope(|scope| {
        (0..8).for_each(|_| _ = scope.spawn(|| token(&sandbox, "create --tenant red").ok()))
    });
    assert_eq!(
        token(&sandbox, "list --json")
            .ok()
            .json()
            .as_array()
            .unwrap()
            .len(),
        8
    );
}
