//! The audit log says who did what from where, and nobody can push that out.

use super::*;
use crate::harness::Registry;

fn entries(server: &Server, action: &str) -> Vec<Value> {
    let all = server.operator().get("/v1/audit?after=0").ok().list();
    all.into_iter()
        .filter(|entry| entry["action"] == action)
        .collect()
}

#[test]
fn entry_has_the_peer_and_the_program_that_a_command_line_ran() {
    let (server, mut user) = (Server::start(LOCAL_TENANTS), Sandbox::new());
    let red = server.writer("red");
    let node = bring_up(
        &red.with_header("x-forwarded-for", "192.0.2.7"),
        C,
        local_cluster(1),
    );
    let put = &entries(&server, "putCluster")[0];
    assert!(
        put["peer"].as_str().unwrap().starts_with("127.0.0.1:")
            && put["forwarded_for"] == "192.0.2.7",
        "{put}"
    );

    user.set("NODEFERRY_TOKEN", red.token.as_ref().unwrap());
    user.run(&[
        "--server",
        &server.url,
        "exec",
        &node,
        "--",
        "echo",
        "private",
    ])
    .ok();
    assert_eq!(entries(&server, "connect")[0]["detail"], "ran echo");
}

#[test]
fn safe_to_scale_may_change_things_so_it_is_audited() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, path) = (server.writer("red"), format!("{C}/provider/safe-to-scale"));
    red.put(C, local_cluster(0)).ok();
    server.client(&["--tenant", "red"]).get(&path).ok();
    red.get(&path).ok();
    assert_eq!(
        Vec::from_iter(
            entries(&server, "safeToScale")
                .iter()
                .map(|entry| entry["status"].clone())
        ),
        [200, 200]
    );
}

#[test]
fn changes_have_a_quota_that_files_and_reading_are_free_of() {
    let server = Server::start(&roll(json!({"red": {"quotas": {"change_rate": 0.001}}})));
    let red = server.writer("red");
    let statuses: Vec<_> = (0..25)
        .map(|_| red.put(C, local_cluster(0)).status)
        .collect();
    assert_eq!((statuses[20], statuses[24]), (200, 429));
    red.send("PUT", "/v1/files?path=a", b"a").ok();
    red.get(C).ok();
}

#[test]
#[ignore = "needs docker-registry"]
fn tag_that_moves_changes_nothing_until_the_config_is_put_again() {
    let registry = Registry::start();
    let server = Server::start(&roll(
        json!({"red": {"registries": [registry.address.to_string()]}}),
    ));
    let name = registry.name("pace:1");
    let push =
        |server: &Server, plugin| server.sandbox.run(&["plugin", "push", plugin, &name]).ok();
    let digest = |server: &Server| {
        server.writer("red").get(&format!("{C}/jobs")).ok().json()[0]["policy_digest"].clone()
    };
    let mut config = local_cluster(0);
    config["sync"] = json!({"job": {"from": "*:out", "to": "out", "policy": {"plugin": name}}});
    push(&server, "periodic");
    server.writer("red").put(C, config.clone()).ok();
    let first = digest(&server);
    assert!(first.is_string());

    push(&server, "live");
    std::fs::remove_dir_all(server.sandbox.path("state/tenants/red/cache")).unwrap();
    let server = server.restart(Signal::KILL);
    assert_eq!(digest(&server), first);
    server.writer("red").put(C, config).ok();
    assert_ne!(digest(&server), first);
}

#[test]
fn secret_in_a_request_that_is_refused_reaches_no_reply_log_or_audit_entry() {
    let server = Server::start(LOCAL_TENANTS);
    for key in ["to", "route"] {
        let mut config = local_cluster(0);
        config["sync"] = json!({"job": {"from": "*:out", "to": "./out"}});
        config["sync"]["job"][key] = json!({"$secret": "../../top-secret"});
        let reply = server.writer("red").put(C, config).text();
        assert!(
            reply.contains("[hidden]") && !reply.contains("top-secret"),
            "{reply}"
        );
    }
    assert!(
        !server
            .operator()
            .get("/v1/audit")
            .ok()
            .text()
            .contains("top-secret")
    );
    assert!(!server.stop(Signal::TERM).0.stderr.contains("top-secret"));
}
