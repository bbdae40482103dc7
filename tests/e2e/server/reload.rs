//! The tenants file, read again while the server runs.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::Server;
use crate::harness::{Sandbox, wait_until};

const RED: &str = "version: 1\ntenants: {red: {}}\n";
const RED_AND_BLUE: &str = "version: 1\ntenants: {red: {}, blue: {}}\n";

fn names(server: &Server) -> Vec<Value> {
    server
        .operator()
        .get("/v1/tenants")
        .ok()
        .list()
        .iter()
        .map(|tenant| tenant["name"].clone())
        .collect()
}

#[test]
fn config_map_that_is_swapped_by_a_link_is_noticed() {
    let sandbox = Sandbox::new();
    sandbox.write("..first/tenants.yaml", RED);
    sandbox.write("..second/tenants.yaml", RED_AND_BLUE);
    symlink("..first", sandbox.path("..data")).unwrap();
    symlink("..data/tenants.yaml", sandbox.path("tenants.yaml")).unwrap();
    let mut server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    assert_eq!(names(&server), ["red"]);

    symlink("..second", server.sandbox.path("..data_tmp")).unwrap();
    fs::rename(
        server.sandbox.path("..data_tmp"),
        server.sandbox.path("..data"),
    )
    .unwrap();
    fs::remove_dir_all(server.sandbox.path("..first")).unwrap();
    server.process.wait_for(r#""added":"blue""#);
    assert_eq!(names(&server), ["blue", "red"]);
}

#[test]
fn bad_file_keeps_the_old_tenants_and_says_so() {
    let mut server = Server::start(RED);
    let (red, operator) = (server.writer("red"), server.operator());
    server.sandbox.write(
        "tenants.yaml",
        "version: 1\ntenants:\n  blue: {qoutas: {}}\n",
    );
    server.process.wait_for("the tenants stay as they were");
    operator
        .post("/v1/reload", json!({}))
        .is(400)
        .says("tenants.yaml")
        .says("qoutas");
    fs::remove_file(server.sandbox.path("tenants.yaml")).unwrap();
    operator
        .post("/v1/reload", json!({}))
        .is(400)
        .says("tenants.yaml");
    red.get("/v1/clusters").ok();
    server.anonymous().get("/readyz").ok();
    assert_eq!(names(&server), ["red"]);

    server.sandbox.write("tenants.yaml", RED_AND_BLUE);
    wait_until("the mended file is read", || {
        names(&server) == ["blue", "red"]
    });
    let reloaded = operator.post("/v1/reload", json!({})).ok().json();
    assert_eq!(reloaded, json!({"added": [], "changed": [], "removed": []}));
}

#[test]
fn hangup_reloads_and_every_line_of_the_log_is_json() {
    let mut server = Server::start(RED);
    let red = server.writer("red");
    server.process.signal(Signal::HUP);
    server.process.wait_for("reloaded the tenants");
    red.put("/v1/folders?path=made", json!({})).ok();

    let log = server.stop(Signal::TERM).0.ok().stderr;
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    for line in &lines {
        assert!(
            ["time", "level", "message"]
                .iter()
                .all(|key| line[key].is_string()),
            "{line}"
        );
    }
    let audited = |line: &Value| {
        line["action"] == "putFolder" && line["tenant"] == "red" && line["status"] == 204
    };
    assert!(lines.iter().any(audited), "{log}");
    assert!(!log.contains(red.token.as_ref().unwrap()));
}
