//! Claims on a pool. Only its state host need be running.

use super::*;

#[test]
#[ignore = "needs root and sshd: run tests/run"]
fn laptop_and_head_node_agree_though_they_use_different_addresses() {
    let site = Site::new();
    let (_machine, mut config) = (site.machine(1), pool(&site, 3));
    config["provider"]["config"]["hosts"][0]["external"] = json!("10.215.1.2");
    let head = user(&site, &config);
    config["provider"]["config"]["use_external"] = json!(true);
    let laptop = user(&site, &config);

    laptop.run(&["up"]).ok();
    head.run(&["up", "worker=3"]).ok();
    laptop.run(&["tag", "m3", "role=it's \"é\""]).ok();
    head.run(&["down", "m2", "--yes"]).ok();
    let nodes = head.run(&["nodes", "--json"]).ok().json();
    assert_eq!(nodes, laptop.run(&["nodes", "--json"]).ok().json());
    assert_eq!(laptop.node_ids(), ["m1", "m3"]);
    assert_eq!(nodes[1]["tags"]["role"], "it's \"é\"");
    assert_eq!(
        head.run(&["find", "tcp://10.215.1.2:4021"]).ok().text(),
        "m1\n"
    );
    for (user, address) in [(&head, " 10.214.1.2 22"), (&laptop, " 10.215.1.2 22")] {
        assert!(
            shell(user, "m1", "echo $SSH_CONNECTION")
                .ok()
                .text()
                .contains(address)
        );
    }
}

#[test]
#[ignore = "needs root and sshd: run tests/run"]
fn clusters_that_claim_at_once_from_separate_homes_never_share_a_machine() {
    let site = Site::new();
    let _machine = site.machine(1);
    let users = ["a", "b", "c", "d", "e"].map(|name| {
        let mut config = pool(&site, 8);
        config["cluster"] = json!(name);
        user(&site, &config)
    });
    // With their connections open and the plugin compiled, they start within moments of each other.
    users
        .iter()
        .for_each(|user| assert!(user.node_ids().is_empty()));
    let claims = users
        .each_ref()
        .map(|user| user.command(&["up", "worker=2"]).start())
        .map(|up| up.wait());
    let mut losers: Vec<_> = claims
        .into_iter()
        .zip(&users)
        .filter(|(up, _)| up.code != Some(0))
        .collect();
    assert_eq!(losers.len(), 1);
    let (refusal, loser) = losers.remove(0);
    refusal
        .exits(1)
        .says("too few free machines (2 wanted, 0 of 8 free");
    let mut claimed: Vec<String> = users.iter().flat_map(Sandbox::node_ids).collect();
    claimed.sort();
    assert_eq!(claimed, ["m1", "m2", "m3", "m4", "m5", "m6", "m7", "m8"]);

    let winner = users
        .iter()
        .find(|user| !std::ptr::eq(*user, loser))
        .unwrap();
    let released = winner.node_ids();
    winner.run(&["down", "--yes"]).ok();
    loser.run(&["up", "worker=2"]).ok();
    assert_eq!(loser.node_ids(), released);
}

#[test]
#[ignore = "needs root and sshd: run tests/run"]
fn provider_passes_the_conformance_suite_over_one_connection() {
    let site = Site::new();
    let (mut machine, sandbox) = (site.machine(1), user(&site, &pool(&site, 4)));
    let report = sandbox.run(&["plugin", "check", "--yes"]).ok().text();
    for rule in [
        "connect",
        "isolated-changes",
        "concurrent-creates",
        "concurrent-tags",
        "cleanup",
    ] {
        assert!(report.contains(&format!("\nok    {rule} ")), "{report}");
    }
    assert_eq!(machine.logins(), 1);

    let mut config = pool(&site, 4);
    config["credentials"] = json!({"ssh": {"ssh_key": site.key(), "hosts": [machine.address()]}});
    configure(&sandbox, &config);
    let report = sandbox.run(&["plugin", "check", "--yes"]).exits(1).text();
    assert!(
        report.contains("\nFAIL  connect ") && report.contains("the key ssh on 10.214.2.2"),
        "{report}"
    );
}

#[test]
#[ignore = "needs root and sshd: run tests/run"]
fn adopted_machines_need_no_claim_and_keep_their_keys_by_name() {
    let site = Site::new();
    let mut machine = site.machine(1);
    let adopting = |name: &str| {
        let hosts = json!([{"name": name, "host": "10.214.1.2"}, "10.214.2.2"]);
        let config =
            json!({"adopt": true, "hosts": hosts, "user": "worker", "key_file": site.key()});
        json!({"cluster": "test", "provider": {"plugin": "ssh", "config": config}})
    };
    let sandbox = user(&site, &adopting("first"));
    assert_eq!(sandbox.node_ids(), ["10.214.2.2", "first"]);
    assert_eq!(machine.logins(), 0);
    assert_eq!(
        shell(&sandbox, "10.214.1.2", "hostname").ok().text(),
        "machine1\n"
    );
    sandbox
        .run(&["down", "--yes"])
        .exits(2)
        .says("only adopts its nodes");

    machine.replace("ed25519");
    shell(&sandbox, "first", "true").exits(125).says("host key");
    configure(&sandbox, &adopting("second"));
    shell(&sandbox, "second", "true").ok();
}
