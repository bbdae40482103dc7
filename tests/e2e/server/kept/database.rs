//! The database: backing it up, and reading another release's.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use super::*;
use crate::harness::Sandbox;

const SERVE: &[&str] = &[
    "serve",
    "--tenants=tenants.yaml",
    "--state=state",
    "--listen=127.0.0.1:0",
];

/// A sandbox whose state folder holds only this database.
fn restored(database: &[u8], tenants: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("tenants.yaml", tenants);
    sandbox.write("state/state.db", database);
    sandbox
}

#[test]
fn backup_that_is_taken_under_writes_restores_all_that_came_before_it() {
    const TENANTS: &str = "version: 1\ntenants: {red: {quotas: {request_rate: 10000}}}";
    let server = Server::start(TENANTS);
    let mut red = server.writer("red");
    upload(&red, "rogue", &component(ROGUE_PROVIDER));
    red.put("/v1/clusters/counter", counter()).ok();
    red.put(MAIN, local_cluster(0)).ok();
    let (counted, is_over) = (AtomicU32::new(0), AtomicBool::new(false));
    let (before, backup) = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                let number = count(&red, "counter");
                red.put(JOB, json!({"from": "*:out", "to": number.to_string()}))
                    .ok();
                counted.store(number, SeqCst);
            }
        });
        wait_until("it is writing", || counted.load(SeqCst) >= 3);
        let before = counted.load(SeqCst);
        let backup = server
            .sandbox
            .run(&["serve", "--state", "state", "--backup", "backup.db"]);
        is_over.store(true, SeqCst);
        (before, backup)
    });
    backup.ok();
    server
        .sandbox
        .run(&["serve", "--state", "state", "--backup", "backup.db"])
        .exits(2)
        .says("exists already");
    server
        .sandbox
        .run(&["serve", "--state", "stale", "--backup", "other.db"])
        .exits(2)
        .says("Check --state");

    let sandbox = restored(
        &fs::read(server.sandbox.path("backup.db")).unwrap(),
        TENANTS,
    );
    sandbox
        .run(&["token", "resume", "--state", "state", "--all"])
        .ok();
    let second = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    red.url.clone_from(&second.url);
    let config = red.get(MAIN).ok().json()["config"].clone();
    let number: u32 = config["sync"]["out"]["to"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    // The job and the provider's state are of one moment.
    assert!(
        number >= before && (number + 1..=number + 2).contains(&count(&red, "counter")),
        "{number}"
    );
    assert_eq!(
        red.get(&format!("{MAIN}/jobs")).ok().json()[0]["watching"],
        true
    );
}

#[test]
fn newer_schema_or_a_file_that_is_no_database_is_refused_and_left_as_it_is() {
    let mut newer = component("tests/fixtures/0.1/state.db");
    // SQLite's `user_version`.
    newer[60..64].copy_from_slice(&99u32.to_be_bytes());
    for (database, cause) in [
        (newer, "version 99"),
        (b"some notes\n".repeat(100), "not a database"),
    ] {
        let sandbox = restored(&database, LOCAL_TENANTS);
        let backup = ["serve", "--state", "state", "--backup", "backup.db"];
        for command in [
            SERVE,
            &backup,
            &["token", "create", "--state", "state", "--role", "operator"],
        ] {
            sandbox.run(command).exits(1).says("state.db").says(cause);
        }
        assert!(fs::read(sandbox.path("state/state.db")).unwrap() == database);
    }
}

#[test]
fn second_server_on_one_state_folder_is_refused() {
    let server = Server::start(LOCAL_TENANTS);
    server
        .sandbox
        .run(SERVE)
        .exits(1)
        .says("another server is using");
    server.writer("red").get("/v1/clusters").ok();
}

#[test]
fn database_of_release_0_1_is_served() {
    let sandbox = restored(&component("tests/fixtures/0.1/state.db"), LOCAL_TENANTS);
    let secrets: Value =
        serde_json::from_slice(&component("tests/fixtures/0.1/tokens.json")).unwrap();
    let server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    let client = |name: &str| {
        server
            .anonymous()
            .with_token(secrets[name].as_str().unwrap())
    };
    ["expired", "revoked"]
        .iter()
        .for_each(|name| _ = client(name).get("/v1/whoami").is(401));
    assert_eq!(
        client("folder").get("/v1/whoami").ok().json()["token"]["folder"],
        "results"
    );
    assert_eq!(
        column(&client("cluster").get("/v1/clusters").ok().list(), "name"),
        ["main"]
    );
    let audit = client("operator").get("/v1/audit?tenant=red").ok().list();
    let put = audit
        .iter()
        .find(|entry| entry["action"] == "putJob")
        .unwrap();
    assert!(
        put["plugins"]
            .as_object()
            .unwrap()
            .values()
            .any(|source| source == "uploaded:mine")
    );

    let red = client("write");
    assert_eq!(count(&red, "counter"), 3);
    let jobs = red.get(&format!("{MAIN}/jobs")).ok().list();
    assert_eq!(column(&jobs, "policy"), ["periodic", "uploaded:mine"]);
    assert_eq!(column(&jobs, "watching"), [true, true]);
    let rolled_back = red.post("/v1/plugins/mine/rollback", json!({})).ok().json();
    assert_eq!(
        rolled_back["swaps"][0]["digest"],
        rolled_back["versions"][0]["digest"]
    );
    assert_eq!(
        red.post(&format!("{MAIN}/rollback"), json!({})).ok().json()[0]["plugin"],
        "live"
    );
    assert_eq!(
        red.put(MAIN, local_cluster(1)).ok().json()["jobs"],
        json!(["out"])
    );
}
