//! A command gives through a server what it gives without one.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{config, one_node, user_of, user_of_owner};
use crate::harness::{Output, Run, Sandbox, wait_until};
use crate::server::{LOCAL_TENANTS, Server};

/// What commands printed and how they ended, less what differs from one run to the next.
struct Transcript<'a> {
    user: &'a Sandbox,
    nodes: Vec<String>,
    entries: Vec<String>,
}

impl Transcript<'_> {
    /// `A` and `B` stand for the nodes.
    #[track_caller]
    fn run(&mut self, code: i32, line: &str) {
        let word = |word: &str| match word.split_at(word.find(':').unwrap_or(word.len())) {
            ("A", rest) => format!("{}{rest}", self.nodes[0]),
            ("B", rest) => format!("{}{rest}", self.nodes[1]),
            _ => word.replace('_', " "),
        };
        let output = self.user.command(&[]).args(line.split(' ').map(word)).run();
        self.record(line, &output.exits(code));
    }

    fn record(&mut self, line: &str, output: &Output) {
        let text = serde_json::from_slice(&output.stdout)
            .map_or_else(|_| output.text(), |json| timeless(json).to_string());
        let text = format!("{text}\n{}", output.stderr)
            .replace(&self.nodes[0], "A")
            .replace(&self.nodes[1], "B");
        let is_measure = |word: &&str| {
            word.starts_with(|first: char| first.is_ascii_digit()) && word.contains(['s', 'm', '.'])
        };
        let words = |line: &str| {
            line.split_whitespace()
                .filter(|word| !is_measure(word))
                .collect::<Vec<_>>()
                .join(" ")
        };
        // Nodes answer in any order.
        let mut lines: Vec<_> = text.lines().map(words).collect();
        lines.sort();
        self.entries.push(format!("$ {line}\n{}", lines.join("\n")));
    }
}

/// With each time and address replaced, and what depends on them.
fn timeless(json: Value) -> Value {
    let varies = |key: &str| {
        key.contains("second")
            || [
                "created",
                "last_success",
                "internal_addresses",
                "wire_bytes",
            ]
            .contains(&key)
    };
    match json {
        Value::Array(items) => items.into_iter().map(timeless).collect(),
        Value::Object(entries) => {
            let entry = |(key, value): (String, Value)| {
                let value = if varies(&key) {
                    json!("…")
                } else {
                    timeless(value)
                };
                (key, value)
            };
            entries.into_iter().map(entry).collect()
        }
        other => other,
    }
}

/// A day's work on two nodes. Without a server, the jobs need a watch.
fn work(user: &Sandbox, needs_watch: bool) -> Vec<String> {
    user.write("nodeferry.yaml", config(1).to_string());
    let first = user.run(&["up"]).ok();
    let second = user.run(&["up", "worker=2", "--json"]).ok();
    let mut day = Transcript {
        user,
        nodes: user.node_ids(),
        entries: Vec::new(),
    };
    day.record("up", &first);
    day.record("up worker=2", &second);
    let _watch = needs_watch.then(|| {
        let mut watch = user.command(&["watch"]).start();
        watch.wait_for("Watching");
        watch
    });
    wait_until("both nodes have had their first pass", || {
        let hops = user.run(&["status", "--json"]).ok().json()[0]["hops"].clone();
        hops.as_array()
            .unwrap()
            .iter()
            .filter(|hop| hop["state"] == "waiting")
            .count()
            == 2
    });

    user.write("data/weights", "12345");
    for (code, line) in [
        (0, "up"),
        (2, "up gpu=1"),
        (0, "tag A role=trainer"),
        (0, "tag B role=a&b=ü --json"),
        (0, "nodes"),
        (0, "nodes --tag role=a&b=ü --json"),
        (0, "nodes --tag role=none"),
        (1, "find tcp://192.0.2.7:4021"),
        (2, "find nonsense"),
        (1, "tag no/such_node a=b"),
        (0, "logs A"),
        (2, "logs A -c side"),
        (3, "exec A -- sh -c echo_out;echo_err_>&2;exit_3"),
        (0, "exec A --json -- echo hello"),
        (0, "exec --all -- echo hello"),
        (127, "exec A -- no-such-program"),
        (126, "exec A -- /etc/passwd"),
        (125, "exec nobody -- true"),
        (0, "cp data A:out --json"),
        (0, "sync A:out back --dry-run"),
        (0, "sync A:out B:out --json"),
        (1, "cp A:missing back"),
        (0, "flush"),
        (0, "flush --json"),
        (0, "status --json"),
        (0, "hint finished ./x/ --node A --json"),
        (2, "hint finished x --job other"),
        (0, "reload"),
        (0, "reload --json"),
        (0, "plugin list --json"),
        (2, "down A"),
        (0, "exec A -- sh -c echo_late_>out/late"),
        (0, "down A --yes"),
        (0, "down --yes --json"),
        (0, "nodes"),
        (0, "down --yes"),
    ] {
        day.run(code, line);
    }
    day.entries
}

#[test]
fn output_and_exit_codes_are_the_same_with_a_server_an_owners_host_and_neither() {
    let expected = work(&Sandbox::new(), true);
    let server = Server::start(LOCAL_TENANTS);
    let (owner, _stdin) = Server::owner(Sandbox::new(), &[]);
    for user in [user_of(&server), user_of_owner(&owner)] {
        for (found, expected) in work(&user, false).iter().zip(&expected) {
            assert_eq!(found, expected);
        }
        assert!(!user.path("results").exists(), "a job ran on the client");
        assert!(
            user.cluster_folders().is_empty(),
            "the client opened the cluster"
        );
    }
    assert_eq!(
        std::fs::read_dir(server.folder("red").join("results"))
            .unwrap()
            .count(),
        2
    );
}

#[test]
fn up_expands_the_clients_own_variables_and_files_and_other_commands_need_neither() {
    let server = Server::start(LOCAL_TENANTS);
    let user = user_of(&server);
    user.write("sub/count", "2\n");
    let file = "cluster: test\nprovider: {plugin: {$env: PLUGIN}}\nnode_types:\n  worker: {count: {$file: count}}\n";
    user.write("sub/c.yaml", file);
    user.run(&["up", "-f", "sub/c.yaml"])
        .exits(2)
        .says("sub/c.yaml:2: the variable PLUGIN is not set");
    user.command(&["up", "-f", "sub/c.yaml"])
        .env("PLUGIN", "local")
        .run()
        .ok()
        .says("created 2 nodes");
    user.run(&["nodes", "-f", "sub/c.yaml"]).ok();

    user.write("sub/c.yaml", "cluster: test\nprovder: {}\n");
    user.run(&["up", "-f", "sub/c.yaml"])
        .exits(2)
        .says("sub/c.yaml:2: unknown key `provder`");
    user.run(&["up", "worker=3"]).ok().says("created 1 node");
    user.run(&["reload"]).exits(2).says("-f");
}

#[test]
fn cluster_is_the_flags_or_the_files_or_the_only_one() {
    let server = Server::start(LOCAL_TENANTS);
    let user = user_of(&server);
    user.run(&["nodes"]).exits(2).says("no cluster of yours");
    for (name, count) in [("one", 1), ("two", 2)] {
        let config = json!({"cluster": name, "provider": {"plugin": "local"}, "node_types": {"w": {"count": count}}});
        user.write(format!("{name}/nodeferry.yaml"), config.to_string());
    }
    let run = |folder: &str, arguments: &[&str]| {
        user.command(arguments).current_dir(user.path(folder)).run()
    };
    let count = |output: Output| output.ok().json().as_array().unwrap().len();
    run("one", &["up"]).ok();
    assert_eq!(count(run("", &["nodes", "--json"])), 1);
    run("two", &["up"]).ok();
    run("", &["nodes"]).exits(2).says("--cluster: one, two");
    assert_eq!(count(run("two", &["nodes", "--json"])), 2);
    assert_eq!(
        count(run("two", &["nodes", "--json", "--cluster", "one"])),
        1
    );
    // One cluster's file never becomes another's config.
    assert_eq!(
        count(run("two", &["up", "--json", "--cluster", "one"]).says("not sent")),
        1
    );
    run("", &["up", "-f", "two/nodeferry.yaml", "--cluster", "one"])
        .exits(2)
        .says("--cluster names one");
    run("", &["nodes", "--cluster", "three"])
        .exits(1)
        .says("three");
}

#[test]
fn watch_follows_the_servers_events_and_flushes_at_the_end() {
    let (server, user, node) = one_node();
    let mut watch = user.command(&["watch", "--json"]).start();
    watch.wait_for(r#"{"event":"watching","jobs":["job"]}"#);
    let mut live = config(1);
    live["sync"]["job"]["policy"] = json!({"plugin": "live"});
    user.write("nodeferry.yaml", live.to_string());
    assert!(
        user.run(&["reload"])
            .ok()
            .text()
            .contains("job: swapped to live")
    );
    watch.wait_for(r#"{"event":"swap","job":"job","plugin":"live""#);
    user.run(&[
        "exec",
        &node,
        "--",
        "sh",
        "-c",
        "mkdir out; echo 1 > out/log",
    ])
    .ok();
    watch.wait_for(&format!(
        r#"{{"event":"pass-finished","job":"job","hop":"node-to-driver","node":"{node}","files":1"#
    ));
    assert!(
        user.run(&["plugin", "rollback"])
            .ok()
            .text()
            .contains("job: swapped to periodic")
    );

    user.run(&["exec", &node, "--", "sh", "-c", "echo 2 > out/late"])
        .ok();
    watch.signal(Signal::INT);
    assert!(
        watch
            .wait()
            .ok()
            .text()
            .lines()
            .last()
            .unwrap()
            .starts_with(r#"{"event":"flushed""#)
    );
    assert!(
        server
            .folder("red")
            .join(format!("results/{node}/late"))
            .exists()
    );
    assert_eq!(
        user.run(&["status", "--json"]).ok().json()[0]["watching"],
        true
    );

    let mut watch = user.command(&["watch"]).start();
    watch.wait_for("Watching job");
    server.process.signal(Signal::KILL);
    watch.wait().exits(1).says("stopped sending events");
}

#[test]
fn owner_runs_the_jobs_of_its_own_config_file_once_that_is_sent() {
    let home = Sandbox::new();
    home.write("nodeferry.yaml", config(1).to_string());
    let (owner, _stdin) = Server::owner(home, &[]);
    let run = |arguments: &[&str]| {
        owner
            .sandbox
            .command(&["--server", &owner.url])
            .args(arguments)
            .run()
    };
    run(&["watch"]).exits(2).says("runs no job");
    run(&["up"]).ok();
    assert_eq!(run(&["status", "--json"]).ok().json()[0]["watching"], true);
    run(&[
        "exec",
        "--all",
        "--",
        "sh",
        "-c",
        "mkdir out; echo 1 > out/log",
    ])
    .ok();
    let node = owner.sandbox.node_ids().remove(0);
    run(&["down", "--yes"]).ok();
    assert_eq!(owner.sandbox.read(format!("results/{node}/log")), "1\n");
}

#[test]
fn refused_config_changes_nothing_and_down_spares_a_node_that_was_not_flushed() {
    let (server, user, node) = one_node();
    let mut outside = config(1);
    outside["sync"]["job"]["to"] = json!("../outside");
    user.write("nodeferry.yaml", outside.to_string());
    user.run(&["reload"])
        .exits(2)
        .says("left as it was")
        .says("sync.job.to");
    user.run(&["down", "--yes"])
        .exits(1)
        .says("nothing was terminated");
    user.write("nodeferry.yaml", config(1).to_string());

    let results = server.folder("red").join("results");
    std::fs::write(&results, "in the way").unwrap();
    user.run(&[
        "exec",
        &node,
        "--",
        "sh",
        "-c",
        "mkdir out; echo 1 > out/log",
    ])
    .ok();
    user.run(&["flush"]).exits(1).says("not flushed");
    let fates = user
        .run(&["down", "--yes", "--json"])
        .exits(1)
        .says("its flush failed")
        .json();
    assert_eq!(
        (&fates[0]["id"], &fates[0]["terminated"]),
        (&json!(node), &json!(false))
    );

    std::fs::remove_file(&results).unwrap();
    user.run(&["down", "--yes"]).ok();
    assert!(results.join(node).join("log").exists());
}
