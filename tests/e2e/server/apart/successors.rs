//! Rights end with their owner.

use super::*;

#[test]
fn removed_tenant_is_flushed_and_its_name_inherits_nothing_unasked() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, mut config) = (server.writer("red"), local_cluster(1));
    config["sync"] = json!({"job": {"from": "*:out", "to": "out", "policy": {"plugin": "periodic", "config": {"every": "1h"}}}});
    let node = bring_up(&red, C, config);
    red.post(&format!("{C}/flush"), json!({})).ok();
    red.post(
        &exec_path(&node),
        json!({"argv": ["sh", "-c", "mkdir out; echo last >out/model"]}),
    )
    .ok();

    reload(&server, json!({"blue": {}}));
    red.get(C).is(401);
    wait_until("its last file is home", || {
        server.folder("red").join("out/model").exists()
    });

    let reloaded = reload(&server, json!({"blue": {}, "red": {}}));
    assert!(
        reloaded["refused"]["red"]
            .as_str()
            .unwrap()
            .contains("resume: true"),
        "{reloaded}"
    );
    let check = [
        "serve",
        "--tenants",
        "tenants.yaml",
        "--state",
        "state",
        "--check",
    ];
    server
        .sandbox
        .run(&check)
        .exits(2)
        .says("tenant red")
        .says("resume: true");
    let server = server.restart(Signal::TERM);
    let red = server.anonymous().with_token(red.token.as_ref().unwrap());
    red.get(C).is(401);
    reload(&server, json!({"red": {"resume": true}}));
    red.get("/v1/files?path=out/model").ok();
}

#[test]
fn tenant_that_is_removed_while_the_server_is_stopped_has_its_unflushed_jobs_named() {
    let server = Server::start(LOCAL_TENANTS);
    let mut config = local_cluster(0);
    config["sync"] = json!({"job": {"from": "*:out", "to": "out"}});
    server.writer("red").put(C, config).ok();
    server.sandbox.write("next.yaml", roll(json!({"blue": {}})));
    let sandbox = server.stop(Signal::TERM).1;
    std::fs::rename(sandbox.path("next.yaml"), sandbox.path("tenants.yaml")).unwrap();

    let server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    let entries = server.operator().get("/v1/audit?tenant=red").ok().list();
    let removal = entries
        .iter()
        .find(|entry| entry["action"] == "removeTenant")
        .unwrap();
    assert!(
        removal["detail"]
            .as_str()
            .unwrap()
            .contains("not flushed: c/job"),
        "{removal}"
    );
}

#[test]
fn restored_backup_revives_no_token_until_the_operator_says_so() {
    let server = Server::start(LOCAL_TENANTS);
    let [leaked, good] = [(); 2].map(|()| server.writer("red"));
    let id = good.get("/v1/whoami").ok().json()["token"]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    server
        .sandbox
        .run(&["serve", "--state", "state", "--backup", "backup.db"])
        .ok();
    server
        .sandbox
        .run(&[
            "token",
            "revoke",
            "--state",
            "state",
            leaked.token.as_ref().unwrap(),
        ])
        .ok();
    good.get("/v1/whoami").ok();

    let restored = Sandbox::new();
    restored.write("tenants.yaml", LOCAL_TENANTS);
    restored.write(
        "state/state.db",
        std::fs::read(server.sandbox.path("backup.db")).unwrap(),
    );
    let server = Server::start_in(restored, &["--listen", "127.0.0.1:0"]);
    let whoami = |client: &Client| {
        server
            .anonymous()
            .with_token(client.token.as_ref().unwrap())
            .get("/v1/whoami")
    };
    whoami(&good).is(401).says("token resume");
    server
        .sandbox
        .run(&["token", "resume", "--state", "state", &id])
        .ok();
    whoami(&good).ok();
    whoami(&leaked).is(401);
}

#[test]
fn two_tenants_get_one_ssh_account_only_if_both_may_share() {
    let sandbox = Sandbox::new();
    let check = |hosts: [&str; 2], users: [&str; 2], may_share: &[&str]| {
        let terms = |index: usize| json!({"grants": {"connect": {"ssh": {"hosts": [hosts[index]], "users": [users[index]]}}}, "may_share": may_share});
        sandbox.write(
            "tenants.yaml",
            json!({"tenants": {"blue": terms(0), "red": terms(1)}}).to_string(),
        );
        sandbox.run(&[
            "serve",
            "--tenants",
            "tenants.yaml",
            "--state",
            "state",
            "--check",
        ])
    };
    check(["10.0.0.0/24", "10.0.0.7"], ["*", "lab"], &[])
        .exits(2)
        .says("lab@10.0.0.7")
        .says("[accounts]");
    check(["gpu-1.lab", "gpu-*.lab"], ["lab", "lab"], &[])
        .exits(2)
        .says("lab@gpu-1.lab");
    check(["gpu-1.lab", "gpu-*.lab"], ["lab", "lab"], &["accounts"]).ok();
    check(["gpu-1.lab", "gpu-1.lab"], ["blue", "red"], &[]).ok();
    check(["gpu-1.lab", "gpu-2.lab"], ["lab", "lab"], &[]).ok();
}
