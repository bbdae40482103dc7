//! The jobs of `serve --owner`, beside those of the same user's commands.

use super::*;
use crate::harness::{Run, Sandbox};

const TEST: &str = "/v1/clusters/test";

/// Makes the first node's folder `out`, with a file in it.
fn source(sandbox: &Sandbox) -> PathBuf {
    let source = sandbox.node_home("local-1").join("out");
    fs::create_dir(&source).unwrap();
    fs::write(source.join("first"), "first").unwrap();
    source
}

#[test]
fn users_commands_see_and_flush_the_owners_jobs_and_change_none() {
    let sandbox = Sandbox::with_local_nodes(1, "sync: {filed: {from: '*:filed', to: filed}}");
    let (source, (server, _stdin)) = (source(&sandbox), Server::owner(sandbox, &[]));
    let (owner, sandbox) = (server.anonymous(), &server.sandbox);
    owner
        .put(&format!("{TEST}/jobs/filed"), job("live"))
        .is(409)
        .says("config file");
    owner.put(&format!("{TEST}/jobs/out"), job("periodic")).ok();
    wait_until("the first pass has ended", || {
        owner.get("/v1/events").text().contains("pass-finished")
    });
    sandbox.run(&["reload"]).ok();
    for jobs in [
        sandbox.run(&["status", "--json"]).ok().json(),
        owner.get(&format!("{TEST}/jobs")).ok().json(),
    ] {
        let jobs = jobs
            .as_array()
            .unwrap()
            .iter()
            .map(|job| json!([job["job"], job["watching"]]));
        assert_eq!(
            Value::from_iter(jobs),
            json!([["filed", false], ["out", true]])
        );
    }
    for command in [&["flush"][..], &["down", "--yes"]] {
        fs::write(source.join(command[0]), "kept").unwrap();
        sandbox.run(command).ok();
        assert_eq!(sandbox.read(format!("results/{}", command[0])), "kept");
    }
}

#[test]
fn owners_down_flushes_the_jobs_of_other_processes_and_of_the_config_file() {
    let sandbox = Sandbox::with_local_nodes(1, "sync: {filed: {from: '*:out', to: filed}}");
    let source = source(&sandbox);
    let _watch = sandbox
        .command(&[
            "sync",
            "local-1:out",
            "watched",
            "--watch",
            "--policy",
            "periodic",
        ])
        .start();
    wait_until("the first pass has come", || {
        sandbox.path("watched/first").exists()
    });
    let (server, _stdin) = Server::owner(sandbox, &[]);
    fs::write(source.join("last"), "kept").unwrap();
    assert_eq!(
        server
            .anonymous()
            .post(&format!("{TEST}/down"), json!({}))
            .ok()
            .json()[0]["terminated"],
        true
    );
    assert_eq!(
        ["watched/last", "filed/last"].map(|path| server.sandbox.read(path)),
        ["kept"; 2]
    );
}

#[test]
fn config_that_is_put_takes_the_place_of_a_broken_one_that_lies_there() {
    let sandbox = Sandbox::new();
    sandbox.write("nodeferry.yaml", "clutser: test");
    let (server, _stdin) = Server::owner(sandbox, &[]);
    let owner = server.anonymous();
    owner
        .get("/v1/clusters/default/nodes")
        .is(400)
        .says("clutser");
    owner.put("/v1/clusters/default", local_cluster(0)).ok();
    owner.get("/v1/clusters/default/nodes").ok();
    owner
        .send("PUT", "/v1/plugins/mine", b"")
        .is(400)
        .says("by its path");
}
