//! Many nodes under a low limit on open files.

use std::fs;

use crate::harness::{Output, Run, Sandbox, wait_until};

const JOB: &str = "sync: {job: {from: '*:out', to: 'results/{node}'}}\n";

/// `limit` is what `ulimit` takes.
fn run_under(sandbox: &Sandbox, limit: &str, arguments: &[&str]) -> Output {
    let script = format!("ulimit {limit} && exec \"$@\"");
    sandbox
        .program("sh")
        .args(["-c", &script, "sh", Sandbox::BINARY])
        .args(arguments)
        .run()
}

#[test]
fn only_the_hard_limit_bounds_a_flush_and_the_error_names_it() {
    let sandbox = Sandbox::with_local_nodes(30, JOB);
    for node in sandbox.node_ids() {
        sandbox.write(sandbox.node_home(&node).join("out/log"), "x");
    }
    run_under(&sandbox, "-n 64", &["flush"])
        .exits(1)
        .says("hard limit on open files here is 64");
    run_under(&sandbox, "-Sn 64", &["flush"]).ok();
    for node in sandbox.node_ids() {
        assert_eq!(sandbox.read(format!("results/{node}/log")), "x");
    }
}

#[test]
fn commands_on_local_nodes_keep_the_users_limit() {
    let sandbox = Sandbox::new();
    let config = "{cluster: test, provider: {plugin: local}, \
                  node_types: {worker: {config: {command: [sh, -c, 'ulimit -Sn > limit; exec sleep 600']}}}}";
    sandbox.write("nodeferry.yaml", config);
    run_under(&sandbox, "-Sn 200", &["up"]).ok();
    let node = sandbox.node_ids().remove(0);
    let limit = sandbox.node_home(&node).join("limit");
    wait_until("the node has written", || {
        fs::read(&limit).is_ok_and(|text| !text.is_empty())
    });
    assert_eq!(sandbox.read(limit), "200\n");
    let printed = run_under(
        &sandbox,
        "-Sn 300",
        &["exec", &node, "--", "sh", "-c", "ulimit -Sn"],
    );
    assert_eq!(printed.ok().text(), "300\n");
}
