//! `nodeferry exec`.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Namespace, Pod, Proxy, Run, Sandbox, SharedPod, Terminal, noise, wait_until};

fn local_node() -> (Sandbox, String) {
    let sandbox = Sandbox::with_local_nodes(1, "");
    let id = sandbox.node_ids().remove(0);
    (sandbox, id)
}

#[test]
fn exit_code_tells_how_the_command_ended() {
    let (sandbox, node) = local_node();
    let exec = |command: &[&str]| sandbox.run(&[&["exec", &node, "--"], command].concat());
    exec(&["sh", "-c", "exit 42"]).exits(42);
    exec(&["sh", "-c", "kill -9 $$"]).exits(137);
    exec(&["no-such-program"])
        .exits(127)
        .says("no-such-program");
    exec(&["/etc/passwd"]).exits(126).says("Permission denied");
    sandbox
        .run(&["exec", "nobody", "--", "true"])
        .exits(125)
        .says("no node nobody");
}

#[test]
fn arguments_reach_the_program_unread_and_input_is_empty_without_the_flag() {
    let (sandbox, node) = local_node();
    let printed = sandbox
        .run(&[
            "exec", &node, "--", "printf", "<%s>", "$(x)", "a b", "", "-f", "*",
        ])
        .ok();
    assert_eq!(printed.text(), "<$(x)><a b><><-f><*>");
    assert_eq!(
        sandbox
            .command(&["exec", &node, "--", "cat"])
            .run_with(b"unread")
            .ok()
            .text(),
        ""
    );
}

#[test]
fn all_runs_side_by_side_and_prefixes_lines_and_exits_with_the_highest_code() {
    let sandbox = Sandbox::with_local_nodes(3, "");
    let nodes = sandbox.node_ids();
    for (code, node) in [0, 7, 3].iter().zip(&nodes) {
        std::fs::write(sandbox.node_home(node).join("code"), code.to_string()).unwrap();
    }
    // None ends until all have started.
    let meet = r#"touch "$0/$$"; while [ "$(ls "$0" | wc -l)" -lt 3 ]; do sleep 0.05; done"#;
    let script = format!("{meet}; cat; printf unfinished; echo oops >&2; exit $(cat code)");
    let folder = tempfile::tempdir().unwrap();
    let mut command = sandbox.command(&["exec", "--all", "-i", "--", "sh", "-c", &script]);
    let output = command.arg(folder.path()).run_with(b"input\n").exits(7);

    assert_eq!(output.text().lines().count(), 6);
    for node in &nodes {
        assert!(
            output.text().contains(&format!("{node}: input\n")),
            "{output}"
        );
        assert!(
            output.text().contains(&format!("{node}: unfinished\n")),
            "{output}"
        );
        assert!(
            output.stderr.contains(&format!("{node}: oops\n")),
            "{output}"
        );
    }
    output.says(&format!("{}: exited with code 7", nodes[1]));
}

#[test]
fn json_holds_the_output_and_the_code() {
    let (sandbox, node) = local_node();
    let expected =
        json!({"node": node, "exit_code": 3, "stdout": "out\n", "stderr": "err\n", "error": null});
    let script = "echo out; echo err >&2; exit 3";
    assert_eq!(
        sandbox
            .run(&["exec", "--json", &node, "--", "sh", "-c", script])
            .exits(3)
            .json(),
        expected
    );
    assert_eq!(
        sandbox
            .run(&["exec", "--json", "--all", "--", "sh", "-c", script])
            .exits(3)
            .json(),
        json!([expected])
    );
}

#[test]
fn endless_command_ends_when_its_output_is_no_longer_read() {
    let (sandbox, node) = local_node();
    let pipeline = r#"{ "$0" exec "$1" -- yes; echo $? >&2; } | head -n 1"#;
    let output = sandbox
        .program("sh")
        .args(["-c", pipeline, Sandbox::BINARY, &node])
        .run()
        .ok();
    assert_eq!(
        (output.text().as_str(), output.stderr.as_str()),
        ("y\n", "141\n")
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn every_byte_passes_through_input_and_both_outputs() {
    let pod = SharedPod::start();
    let bytes = [(0..=255).collect(), noise("input", 8 << 20)].concat();
    let output = pod
        .sandbox
        .command(&["exec", "w", "-i", "--", "cat"])
        .run_with(&bytes)
        .ok();
    assert!(
        output.stdout == bytes,
        "{} bytes came back",
        output.stdout.len()
    );

    let swapped = r#""$0" exec w -i -- sh -c 'cat >&2' 2>&1 >/dev/null"#;
    let output = pod
        .sandbox
        .program("sh")
        .args(["-c", swapped, Sandbox::BINARY])
        .run_with(&bytes)
        .ok();
    assert!(
        output.stdout == bytes,
        "{} bytes came back",
        output.stdout.len()
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn command_has_the_containers_folder_and_variables() {
    let namespace = Namespace::new();
    let mut pod = Pod::busybox("w").container("workingDir", json!("/etc"));
    let side = json!({"name": "side", "image": Pod::IMAGE, "imagePullPolicy": "Never", "env": [{"name": "WHO", "value": "side"}]});
    pod.0["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(side);
    namespace.start([pod]);
    let sandbox = namespace.sandbox();

    let script = "pwd; umask; env | sort | grep -v '^SHLVL=\\|^_='";
    for _first_contact_and_later in 0..2 {
        let ours = sandbox.run(&["exec", "w", "--", "sh", "-c", script]).ok();
        assert_eq!(ours.text(), namespace.shell("w", script).ok().text());
    }
    assert_eq!(
        sandbox
            .run(&["exec", "w", "-c", "side", "--", "sh", "-c", "echo $WHO"])
            .ok()
            .text(),
        "side\n"
    );
    sandbox
        .run(&["exec", "w", "-c", "nope", "--", "true"])
        .exits(125)
        .says("main, side");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn terminal_is_raw_and_follows_its_size_and_is_restored() {
    let pod = SharedPod::start();
    let script = r#"trap 'stty size' WINCH; trap 'exit 9' INT; echo "$TERM $(stty size)"; while :; do sleep 0.1; done"#;
    let mut terminal = Terminal::start(
        pod.sandbox
            .command(&["exec", "w", "-it", "--", "sh", "-c", script]),
        30,
        100,
    );
    terminal.wait_for("vt220 30 100");
    assert!(terminal.is_raw());
    terminal.resize(50, 132);
    terminal.wait_for("50 132");
    terminal.press("\x03");
    assert_eq!(terminal.exit_code(), Some(9));
    assert!(!terminal.is_raw());
}

/// A child that ignores SIGTERM, and a leader that does not read its input.
const STUBBORN: &str = "(trap '' TERM; echo started; exec sleep 1234) & wait";

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn interruption_ends_the_process_group_even_behind_unread_input() {
    let pod = SharedPod::start();
    let mut exec = pod
        .sandbox
        .command(&["exec", "w", "-i", "--", "sh", "-c", STUBBORN])
        .start_with(&vec![0; 16 << 20]);
    exec.wait_for("started");
    assert!(pod.runs("sleep 1234"));
    exec.signal(Signal::INT);
    exec.wait().exits(130);
    assert!(!pod.runs("sleep 1234"));
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn lost_connection_ends_the_process_group_and_the_command_is_not_repeated() {
    let pod = SharedPod::start();
    let proxy = Proxy::before(&pod.sandbox, None);
    let script = format!("echo run >> /data/runs; {STUBBORN}");
    let mut exec = pod
        .sandbox
        .command(&["exec", "w", "--", "sh", "-c", &script])
        .start();
    exec.wait_for("started");
    proxy.cut();
    exec.wait().exits(125).says("outcome is unknown");
    wait_until("the command has ended", || !pod.runs("sleep 1234"));
    pod.wait_until_no_agent_runs();
    assert_eq!(pod.sandbox.read("pod/runs"), "run\n");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn daemon_that_holds_the_output_is_left_running() {
    let pod = SharedPod::start();
    let output = pod
        .sandbox
        .run(&["exec", "w", "--", "sh", "-c", "sleep 4321 & echo done"])
        .ok();
    assert_eq!(output.text(), "done\n");
    pod.wait_until_no_agent_runs();
    assert!(pod.runs("sleep 4321"));
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn quiet_command_outlives_a_proxy_that_drops_idle_connections() {
    let pod = SharedPod::start();
    let _proxy = Proxy::before(&pod.sandbox, Some(Duration::from_secs(10)));
    assert_eq!(
        pod.sandbox
            .run(&["exec", "w", "--", "sh", "-c", "sleep 13; echo alive"])
            .ok()
            .text(),
        "alive\n"
    );
}
