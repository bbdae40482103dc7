//! A job does not go blind, and `status` does not say `ok` for what it cannot see.

use std::os::unix::fs::symlink;

use rustix::process::Signal;

use super::*;

#[test]
fn live_follows_its_path_when_a_link_or_a_folder_in_it_is_replaced() {
    let rig = Rig::local(1, json!({"from": "*:out/latest/logs", "policy": live()}));
    let out = rig.out(0);
    ["one", "two", "three"]
        .iter()
        .for_each(|run| rig.append(0, &format!("{run}/logs/{run}.log"), "x"));
    symlink("one", out.join("latest")).unwrap();
    let _watch = rig.watch();
    rig.wait_for("one.log", "x");

    symlink("two", out.join("next")).unwrap();
    fs::rename(out.join("next"), out.join("latest")).unwrap();
    rig.wait_for("two.log", "x");

    fs::rename(out.join("two"), out.join("archived")).unwrap();
    wait_until("the source is seen to be gone", || {
        rig.hop(0)["state"] == "waiting"
    });
    fs::rename(out.join("three"), out.join("two")).unwrap();
    rig.wait_for("three.log", "x");
    rig.append(0, "two/logs/three.log", "y");
    rig.wait_for("three.log", "xy");
}

#[test]
#[ignore = "needs libfaketime: run tests/run"]
fn every_policy_goes_on_after_the_clock_steps_back() {
    let library = format!(
        "/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1",
        std::env::consts::ARCH
    );
    assert!(Path::new(&library).exists(), "install libfaketime");
    for policy in [
        live(),
        checkpoints(),
        policy("periodic", json!({"every": "200ms"})),
    ] {
        let rig = Rig::local(1, json!({"policy": policy}));
        let offset = rig.sandbox.write("offset", "+0");
        let mut watch = rig.sandbox.command(&["watch"]);
        watch
            .env("LD_PRELOAD", &library)
            .env("FAKETIME_TIMESTAMP_FILE", &offset);
        let _watch = watch
            .envs([
                ("FAKETIME_NO_CACHE", "1"),
                ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ])
            .start();
        rig.append(0, "train.log", "1");
        rig.wait_for("train.log", "1");

        fs::rename(rig.sandbox.write("next", "-5h"), &offset).unwrap();
        rig.append(0, "train.log", "2");
        rig.wait_for("train.log", "12");
        wait_until("the host has the new time", || {
            let success =
                humantime::parse_rfc3339(rig.hop(0)["last_success"].as_str().unwrap()).unwrap();
            success.elapsed().is_ok_and(|ago| ago.as_secs() > 4 * 3600)
        });
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn status_is_not_ok_while_the_provider_cannot_list() {
    let namespace = Namespace::new();
    let rig = on_pods(
        &namespace,
        1,
        Pod::busybox("worker"),
        json!({"policy": live()}),
    );
    namespace
        .shell(&rig.nodes[0], "mkdir /tmp/out; echo x >/tmp/out/x")
        .ok();
    let rules: [(&str, &[&str]); 2] = [
        ("pods", &["get", "list"]),
        ("pods/exec", &["get", "create"]),
    ];
    let limited = namespace.sandbox_as(json!({"token": namespace.account("lister", &rules)}));
    let rig = Rig {
        sandbox: limited,
        config: rig.config.clone(),
        nodes: rig.nodes.clone(),
    };
    rig.save();
    let watch = rig.watch();
    rig.flush();
    let states = || {
        rig.status()["hops"]
            .as_array()
            .unwrap()
            .iter()
            .map(|hop| hop["state"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(states(), ["ok"]);

    namespace
        .kubectl(&["delete", "rolebinding", "lister"])
        .run()
        .ok();
    wait_until("the watch says so", || states().contains(&json!("failing")));
    assert!(rig.status().to_string().contains("cannot list the nodes"));
    drop(watch);
    assert!(!states().contains(&json!("ok")));
}

#[test]
fn status_is_not_ok_for_a_node_that_is_frozen() {
    let rig = Rig::local(1, json!({"policy": live()}));
    let watch = rig.watch_past_first_pass();
    assert_eq!(rig.hop(0)["state"], "ok");
    let threads = fs::read_dir(format!("/proc/{}/task", watch.id())).unwrap();
    let children: String = threads
        .filter_map(|it| fs::read_to_string(it.ok()?.path().join("children")).ok())
        .collect();
    let agent = rustix::process::Pid::from_raw(children.trim().parse().unwrap()).unwrap();

    rustix::process::kill_process(agent, Signal::STOP).unwrap();
    let frozen = rig.hop(0);
    rustix::process::kill_process(agent, Signal::CONT).unwrap();
    assert_eq!(frozen["state"], "failing");
    wait_until("it is well again", || rig.hop(0)["state"] == "ok");
}

#[test]
fn sent_bytes_counts_only_what_was_appended() {
    let rig = Rig::local(1, json!({"policy": dormant()}));
    let _watch = rig.watch_past_first_pass();
    rig.append(0, "train.log", noise("log", 100_000));
    rig.flush();
    let before = rig.status()["sent_bytes"].as_u64().unwrap();
    rig.append(0, "train.log", "a line\n");
    rig.flush();
    assert_eq!(rig.status()["sent_bytes"], before + 7);
}

#[test]
fn flush_names_each_link_that_leads_out_of_the_jobs_folder() {
    let rig = Rig::local(1, json!({}));
    let out = rig.out(0);
    rig.write(0, "../hub/blob", "weights");
    rig.write(0, "ckpt_1/w", "w");
    symlink("../hub/blob", out.join("relative")).unwrap();
    symlink(out.with_file_name("hub").join("blob"), out.join("absolute")).unwrap();
    symlink(out.join("ckpt_1"), out.join("latest")).unwrap();
    let flushed = rig.sandbox.run(&["flush", "--json"]).ok().json();
    let warnings = flushed[0]["warnings"].as_array().unwrap();
    let links: Vec<_> = warnings
        .iter()
        .map(|text| text.as_str().unwrap().split('"').nth(1).unwrap())
        .collect();
    assert_eq!(links, ["absolute", "relative"]);
}
