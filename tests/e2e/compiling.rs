//! The process that compiles a plugin, as seen from outside.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Run, Running, Sandbox, wait_until};

/// Starts a command that must compile its provider, and stops the compiler once that is confined.
fn with_stopped_compiler(sandbox: &mut Sandbox) -> (Running, Pid) {
    sandbox.set("XDG_CACHE_HOME", sandbox.path("cache"));
    sandbox.set("A_SECRET", "hunter2");
    sandbox.write(
        "nodeferry.yaml",
        "{cluster: test, provider: {plugin: kubernetes}}",
    );
    let parent = sandbox.command(&["nodes"]).start();
    let is_confined_child = |pid: &Pid| {
        about(*pid, "status").contains(&format!("\nPPid:\t{}\n", parent.id()))
            && about(*pid, "limits").lines().any(|line| {
                line.split_whitespace()
                    .take(4)
                    .eq(["Max", "open", "files", "0"])
            })
    };
    let mut child = None;
    wait_until("the compiler runs", || {
        let names = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .map(|entry| entry.file_name());
        child = names
            .filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?))
            .find(is_confined_child);
        child.is_some()
    });
    kill_process(child.unwrap(), Signal::STOP).unwrap();
    (parent, child.unwrap())
}

/// Empty once the process has gone.
fn about(pid: Pid, file: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default()
}

#[test]
fn compiler_gets_no_variable_and_its_death_is_an_error() {
    let mut sandbox = Sandbox::new();
    let (parent, child) = with_stopped_compiler(&mut sandbox);
    let variables = about(child, "environ");
    assert!(
        variables.starts_with("RAYON_NUM_THREADS=") && variables.matches('=').count() == 1,
        "{variables}"
    );
    kill_process(child, Signal::KILL).unwrap();
    parent
        .wait()
        .exits(1)
        .says("plugin kubernetes: its compiler ended with signal: 9");
}

#[test]
fn compiler_ends_when_its_parent_does() {
    // The parent is this test, and its death is the end of the child's stdin, with a component yet to compile.
    let component = include_bytes!("../../providers/components/kubernetes.wasm");
    let order = serde_json::json!({"layout": "Roomy", "cpu_seconds": 300, "memory": 1 << 30, "length": component.len()});
    let input = [format!("{order}\n").as_bytes(), component].concat();
    let ended = Sandbox::new()
        .command(&["compile-plugin"])
        .run_with(&input)
        .exits(1);
    assert!(
        ended.stdout.is_empty() && ended.stderr.is_empty(),
        "{ended}"
    );
}

#[test]
fn compiler_works_within_a_small_limit_on_memory() {
    let mut sandbox = Sandbox::new();
    sandbox.set("XDG_CACHE_HOME", sandbox.path("cache"));
    let config = "{cluster: test, provider: {plugin: local}, limits: {compile_memory: 128MiB}}";
    sandbox.write("nodeferry.yaml", config);
    sandbox.run(&["nodes"]).ok();
}
