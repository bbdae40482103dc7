//! Which host key a machine must show.

use std::fs;

use super::*;

#[test]
#[ignore = "needs root and sshd: run tests/run"]
fn key_belongs_to_the_node_and_not_to_its_address() {
    let site = Site::new();
    let (mut machine, sandbox) = (site.machine(1), site.sandbox());
    sandbox.write(
        "ssh_config",
        "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n",
    );
    let visit = |node, created| {
        configure(&sandbox, &cloud(&site, node, created));
        shell(&sandbox, node, "true")
    };
    visit("i-1", 1).ok();
    visit("i-2", 1).ok();
    visit("i-1", 1).ok();
    assert_eq!(machine.logins(), 2, "each node has a connection of its own");

    for kind in ["ed25519", "ecdsa"] {
        machine.replace(kind);
        visit("i-1", 1).exits(125).says("its host key has changed");
        assert_eq!(machine.logins(), 0);
    }
    visit("i-3", 1).ok();
    // An id that comes back is told by its time of creation, or by the end of its last bearer.
    visit("i-1", 2).ok();
    visit("i-2", 1).exits(125);
    sandbox.run(&["down", "i-2", "--yes"]).ok();
    visit("i-2", 1).ok();
}

#[test]
#[ignore = "needs root and sshd: run tests/run"]
fn machine_of_a_pool_keeps_its_key_from_claim_to_claim() {
    let site = Site::new();
    let (_first, mut second, mut config) = (site.machine(1), site.machine(2), pool(&site, 2));
    config["node_types"]["worker"]["config"] = json!({"hosts": ["m2"]});
    let sandbox = user(&site, &config);
    sandbox.run(&["up"]).ok();
    shell(&sandbox, "m2", "true").ok();
    sandbox.run(&["down", "--yes"]).ok();

    second.replace("ed25519");
    sandbox.run(&["up"]).ok();
    let refusal = shell(&sandbox, "m2", "true")
        .exits(125)
        .says("its host key has changed")
        .stderr;
    fs::remove_file(
        refusal
            .split_whitespace()
            .find(|word| word.ends_with("known_hosts"))
            .unwrap(),
    )
    .unwrap();
    shell(&sandbox, "m2", "true").ok();
}

#[test]
#[ignore = "needs root and sshd: run tests/run"]
fn user_who_accepts_only_known_keys_is_not_overruled() {
    let site = Site::new();
    let (machine, sandbox) = (site.machine(1), user(&site, &pool(&site, 1)));
    let known = sandbox.write("known", "");
    sandbox.write(
        "ssh_config",
        format!(
            "StrictHostKeyChecking yes\nUserKnownHostsFile {}\n",
            known.display()
        ),
    );
    sandbox
        .run(&["nodes"])
        .exits(1)
        .says("accepts only known host keys");
    let key = fs::read_to_string(machine.host_key().with_extension("pub")).unwrap();
    sandbox.write("known", format!("{} {key}", machine.address()));
    sandbox.run(&["nodes"]).ok();
}
