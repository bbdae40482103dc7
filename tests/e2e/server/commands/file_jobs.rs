//! The jobs of the file at hand, beside those that the server has.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{config, one_node, user_of};
use crate::harness::{Run, Sandbox};

/// Writes a config file whose one job copies `out` only when it is flushed.
fn write_job(user: &Sandbox, name: &str, to: &str) {
    let mut file = config(1);
    let mut job = file["sync"]["job"].take();
    job["to"] = json!(to);
    file["sync"] = json!({name: job});
    user.write("nodeferry.yaml", file.to_string());
}

fn write_on_node(user: &Sandbox, name: &str) {
    user.run(&[
        "exec",
        "--all",
        "--",
        "sh",
        "-c",
        &format!("mkdir -p out; echo 1 > out/{name}"),
    ])
    .ok();
}

fn running_jobs(user: &Sandbox) -> Vec<Value> {
    let jobs = user.run(&["status", "--json"]).ok().json();
    let running = jobs
        .as_array()
        .unwrap()
        .iter()
        .filter(|job| job["watching"] == true);
    running.map(|job| job["job"].clone()).collect()
}

#[test]
fn flush_a_stopped_watch_and_down_bring_home_the_files_jobs_and_stop_no_other() {
    let (server, user, node) = one_node();
    let is_home = |path: &str| server.folder("red").join(path).exists();
    write_on_node(&user, "first");
    write_job(&user, "a", "a");
    user.run(&["flush"]).ok().says("a: started");
    assert!(is_home("a/first"));

    write_job(&user, "b", "b");
    let mut watch = user.command(&["watch"]).start();
    watch.wait_for("Watching a, b, job");
    write_job(&user, "c", "c");
    watch.signal(Signal::INT);
    watch.wait().ok();
    assert!(is_home("b/first") && is_home("c/first"));

    write_on_node(&user, "last");
    write_job(&user, "d", "d");
    user.run(&["down", "--yes"]).ok();
    assert!(is_home("d/last") && is_home("a/last") && is_home(&format!("results/{node}/last")));
    assert_eq!(running_jobs(&user), ["a", "b", "c", "d", "job"]);
}

#[test]
fn only_reload_stops_or_replaces_anothers_job_and_it_says_so() {
    let (server, first, _) = one_node();
    let second = user_of(&server);
    write_job(&second, "mine", "mine");
    second
        .run(&["up"])
        .ok()
        .says("job: not in the file, and runs on");
    assert_eq!(running_jobs(&first), ["job", "mine"]);

    write_job(&second, "job", "elsewhere");
    for command in [&["up"][..], &["flush"], &["watch"], &["down", "--yes"]] {
        second.run(command).exits(1).says("nodeferry reload");
    }
    assert_eq!(first.node_ids().len(), 1);
    first.run(&["flush"]).ok();

    let reloaded = second.run(&["reload"]).ok().says("job: stopped as it was");
    assert!(reloaded.text().contains("mine: stopped"));
    second.run(&["down", "--yes"]).ok();
}

#[test]
fn token_that_cannot_add_the_files_job_fails_and_spares_the_nodes() {
    let (server, mut user, node) = one_node();
    user.set(
        "NODEFERRY_TOKEN",
        server.token(&["--tenant", "red", "--role", "write", "--cluster", "test"]),
    );
    write_job(&user, "job", "./results/{node}");
    user.run(&["flush"]).ok();

    write_on_node(&user, "log");
    write_job(&user, "new", "new");
    user.run(&["flush"]).exits(1).says("cannot add one");
    assert!(
        server
            .folder("red")
            .join(format!("results/{node}/log"))
            .exists()
    );
    user.run(&["down", "--yes"])
        .exits(1)
        .says("nothing was terminated")
        .says("cannot add one");
    assert_eq!(user.node_ids(), [node]);
    assert_eq!(running_jobs(&user), ["job"]);
    user.run(&["down", "--yes", "--force"]).ok();
}
