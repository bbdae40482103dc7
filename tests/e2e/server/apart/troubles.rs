//! One tenant's trouble stays its own, and the server's is said to be the server's.

use std::io::BufRead;

use super::*;
use crate::harness::Run;

#[test]
fn missing_credential_file_holds_up_only_its_tenant_and_shows_until_it_comes() {
    let credentials = json!({"vendor": {"file": "red.key", "hosts": ["a.test"]}});
    let tenants = json!({"red": {"credentials": credentials}, "blue": {}});
    let server = Server::start(&roll(tenants.clone()));
    let (red, operator) = (server.writer("red"), server.operator());
    server.writer("blue").get("/v1/clusters").ok();
    red.get("/v1/clusters").is(503).says("cannot start");
    server
        .sandbox
        .run(&[
            "serve",
            "--tenants",
            "tenants.yaml",
            "--state",
            "state",
            "--check",
        ])
        .exits(2)
        .says("red.key");
    for (path, text) in [
        ("/metrics", "nodeferry_reload_refusals 1"),
        ("/", "red.key"),
        ("/v1/audit", "refuseReload"),
    ] {
        assert!(
            operator.get(path).ok().text().contains(text),
            "{path} lacks {text}"
        );
    }

    server.sandbox.write("red.key", "key");
    reload(&server, tenants);
    red.get("/v1/clusters").ok();
    assert!(
        operator
            .get("/metrics")
            .text()
            .contains("nodeferry_reload_refusals 0")
    );
}

#[test]
fn new_bucket_key_ends_no_command_but_a_narrower_prefix_does() {
    let terms = |prefix, key| json!({"red": {"buckets": [{"prefix": prefix, "aws": {"access_key_id": key, "secret_access_key": key}}]}});
    let server = Server::start(&roll(terms("s3://b/red", "old")));
    let red = server.writer("red");
    let path = exec_path(&bring_up(&red, C, local_cluster(1)));
    let start = |script: &str| {
        red.open(
            "POST",
            &path,
            json!({"argv": ["sh", "-c", script]}).to_string().as_bytes(),
        )
        .1
    };
    let (waiting, endless) = (
        start("until [ -e go ]; do sleep 0.05; done"),
        start("sleep 600"),
    );

    reload(&server, terms("s3://b/red", "new"));
    red.post(&path, json!({"argv": ["touch", "go"]})).ok();
    assert_eq!(
        waiting.lines().map(Result::unwrap).last().unwrap(),
        r#"{"exit":0}"#
    );
    reload(&server, terms("s3://b/red/less", "new"));
    assert!(
        endless
            .lines()
            .map_while(Result::ok)
            .all(|line| !line.contains("exit"))
    );
}

#[test]
fn state_folder_with_tenants_files_and_no_database_starts_no_blank_server() {
    let sandbox = Server::start(LOCAL_TENANTS).stop(Signal::TERM).1;
    std::fs::remove_file(sandbox.path("state/state.db")).unwrap();
    sandbox
        .run(&["serve", "--tenants", "tenants.yaml", "--state", "state"])
        .exits(2)
        .says("no state.db");
    let check = [
        "serve",
        "--tenants",
        "tenants.yaml",
        "--state",
        "state",
        "--check",
    ];
    sandbox.run(&check).exits(2).says("no state.db");
    sandbox
        .run(&["token", "create", "--state", "state", "--role", "operator"])
        .exits(2)
        .says("no state.db");
    assert!(!sandbox.path("state/state.db").exists());
}

#[test]
#[ignore = "needs Python: run tests/run"]
fn locked_database_is_the_servers_fault() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    let lock = "import sqlite3, time; db = sqlite3.connect('state/state.db'); db.execute('BEGIN IMMEDIATE'); \
                print('locked', flush=True); time.sleep(600)";
    let mut holder = server
        .sandbox
        .program("/usr/bin/python3")
        .args(["-c", lock])
        .start();
    holder.wait_for("locked");
    red.put(C, local_cluster(0)).is(503).says("database");
    red.get("/v1/clusters").ok();
    drop(holder);
    red.put(C, local_cluster(0)).ok();
    let entries = server.operator().get("/v1/audit").ok().list();
    assert!(
        entries.iter().any(|entry| entry["status"] == 503),
        "{entries:?}"
    );
}

#[test]
fn tenant_that_lacks_a_file_or_a_variable_still_has_its_folder_to_itself() {
    let aws = json!({"access_key_id": "id", "secret_access_key": {"$env": "UNSET"}});
    for (key, lacking) in [
        (
            "credentials",
            json!({"vendor": {"file": "gone.key", "hosts": ["a.test"]}}),
        ),
        ("trust", json!({"keys": ["gone.pub"]})),
        ("aws", aws),
    ] {
        let server = Server::start(&roll(
            json!({"red": {"folder": "a"}, "blue": {"folder": "b"}}),
        ));
        server
            .writer("red")
            .send("PUT", "/v1/files?path=mine", b"private")
            .ok();
        let with_blue_in =
            |folder| json!({"red": {"folder": "a", key: lacking}, "blue": {"folder": folder}});
        assert_eq!(
            reload(&server, with_blue_in("c"))["changed"],
            json!(["blue"]),
            "{key}"
        );

        server
            .sandbox
            .write("tenants.yaml", roll(with_blue_in("a")));
        server
            .operator()
            .post("/v1/reload", json!({}))
            .is(400)
            .says("is also tenant");
        server.writer("blue").get("/v1/files?path=mine").is(404);
    }
}

#[test]
fn check_refuses_a_state_that_is_no_folder_and_leaves_the_database_as_it_is() {
    let server = Server::start(LOCAL_TENANTS);
    server.writer("red").put(C, local_cluster(0)).ok();
    let sandbox = server.stop(Signal::KILL).1;
    let check = |state| {
        sandbox.run(&[
            "serve",
            "--tenants",
            "tenants.yaml",
            "--state",
            state,
            "--check",
        ])
    };
    check("tenants.yaml").exits(2).says("is not a folder");
    let before = std::fs::read(sandbox.path("state/state.db")).unwrap();
    check("state").ok();
    assert!(std::fs::read(sandbox.path("state/state.db")).unwrap() == before);
}
