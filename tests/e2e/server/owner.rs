//! `serve --owner`: one user's command line, over a private socket.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::{Server, local_cluster};
use crate::harness::Sandbox;

#[test]
fn owner_needs_no_config_until_a_cluster_is_used() {
    let (mut server, stdin) = Server::owner(Sandbox::new(), &[]);
    let (owner, socket) = (server.anonymous(), server.sandbox.path("../socket"));
    assert_eq!(
        fs::metadata(&socket).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(owner.get("/v1/whoami").ok().json()["role"], "operator");
    let stand_in = server.process.output().json()["cluster"]
        .as_str()
        .unwrap()
        .to_owned();
    owner
        .get(&format!("/v1/clusters/{stand_in}/nodes"))
        .is(400)
        .says("kubeconfig");
    owner.get("/v1/audit").is(404).says("--owner");

    owner.put("/v1/clusters/own", local_cluster(1)).ok();
    assert_eq!(
        owner.post("/v1/clusters/own/up", json!({})).ok().json()[0]["created"],
        1
    );
    drop(stdin);
    server.process.wait().ok();
    assert!(!socket.exists());
}

#[test]
fn owner_has_the_command_lines_nodes_and_flushes_when_stdin_closes() {
    let (server, stdin) = Server::owner(Sandbox::with_local_nodes(1, ""), &[]);
    let (owner, node) = (server.anonymous(), server.sandbox.node_ids().remove(0));
    let listed = server.sandbox.run(&["nodes", "--json"]).ok().json();
    assert_eq!(owner.get("/v1/clusters/test/nodes").ok().json(), listed);

    let job = json!({"from": "*:out", "to": "./out", "policy": {"plugin": "periodic", "config": {"every": "1h"}}});
    owner.put("/v1/clusters/test/jobs/out", job).ok();
    owner.post("/v1/clusters/test/flush", json!({})).ok();
    let out = server.sandbox.node_home(&node).join("out");
    fs::create_dir(&out).unwrap();
    fs::write(out.join("last"), "words").unwrap();
    drop(stdin);
    server.process.wait().ok();
    assert_eq!(server.sandbox.read("out/last"), "words");
}

#[test]
fn owner_listens_on_no_port_and_refuses_a_bad_file_that_it_was_given() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["serve", "--owner", "--listen", "127.0.0.1:0"])
        .exits(2)
        .says("unix:PATH");
    sandbox.write("nodeferry.yaml", "clutser: test");
    sandbox
        .run(&[
            "serve",
            "--owner",
            "--listen",
            "unix:socket",
            "-f",
            "nodeferry.yaml",
        ])
        .exits(2)
        .says("clutser");
    sandbox
        .run(&["serve", "--owner", "--listen", "unix:socket"])
        .ok();
}
