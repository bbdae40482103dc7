//! Uploaded plugins, and their swaps.

use super::*;

/// The same code under another digest: it ends in an empty custom section.
fn rebuilt(path: &str) -> Vec<u8> {
    [component(path), b"\0\x06\x05again".to_vec()].concat()
}

#[test]
fn policy_is_swapped_into_a_running_job_at_its_activation_and_out_at_its_rollback() {
    let server = Server::start(LOCAL_TENANTS);
    let site = Site::new(&server, "red");
    site.client
        .put(JOB, job("uploaded:mine"))
        .is(404)
        .says("plugin upload");
    let dormant = upload(&site.client, "mine", &component(PERIODIC));
    site.start_job("uploaded:mine");
    site.client
        .post("/v1/plugins/mine/rollback", json!({}))
        .is(409);
    site.write("outstanding");
    let live = upload(&site.client, "mine", &component(LIVE));
    assert_eq!(
        (&site.status()["policy_digest"], site.has("outstanding")),
        (&dormant, false)
    );

    let swap = site
        .client
        .post("/v1/plugins/mine/activate", json!({}))
        .ok()
        .json()["swaps"][0]
        .clone();
    assert_eq!(
        json!([
            swap["cluster"],
            swap["job"],
            swap["outcome"],
            swap["digest"]
        ]),
        json!(["main", "out", "swapped", live])
    );
    wait_until("the new policy takes over what was outstanding", || {
        site.has("outstanding")
    });
    site.sees_copied("later");

    assert_eq!(
        site.client
            .post("/v1/plugins/mine/rollback", json!({}))
            .ok()
            .json()["active"],
        dormant
    );
    assert_eq!(site.status()["policy_digest"], dormant);
    site.client
        .post("/v1/plugins/mine/activate", json!({"digest": "sha256:0"}))
        .is(404);
    site.client
        .post("/v1/plugins/mine/activate", json!({"digest": live}))
        .ok();
    site.sees_copied("last");
    assert_eq!(site.events("node-joined").len(), 1, "the job never stopped");

    site.client
        .delete("/v1/plugins/mine")
        .is(409)
        .says("cluster main");
    site.client.delete(JOB).ok();
    site.client.delete("/v1/plugins/mine").is(204);
    assert_eq!(
        server
            .restart(Signal::KILL)
            .writer("red")
            .get("/v1/plugins")
            .ok()
            .json(),
        json!([])
    );
}

#[test]
fn activation_that_one_job_refuses_swaps_none() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    let periodic = upload(&red, "mine", &component(PERIODIC));
    for (cluster, config) in [("a", json!({})), ("b", json!({"every": "1h"}))] {
        let mut whole =
            json!({"provider": {"plugin": "local"}, "sync": {"out": job("uploaded:mine")}});
        whole["sync"]["out"]["policy"]["config"] = config;
        red.put(&format!("/v1/clusters/{cluster}"), whole).ok();
    }
    for (version, cause) in [(LIVE, "cluster b: job out"), (LOCAL, "cluster a: job out")] {
        upload(&red, "mine", &component(version));
        red.post("/v1/plugins/mine/activate", json!({}))
            .is(400)
            .says("nothing was swapped")
            .says(cause);
    }
    assert_eq!(red.get("/v1/plugins/mine").ok().json()["active"], periodic);
    assert_eq!(
        red.get("/v1/clusters/a/jobs").ok().json()[0]["policy_digest"],
        periodic
    );
    assert_eq!(
        red.put("/v1/clusters/a/jobs/new", job("uploaded:mine"))
            .ok()
            .json()[0]["digest"],
        periodic
    );
}

#[test]
fn provider_is_swapped_under_its_nodes_and_jobs() {
    let (_server, site) = Site::with_job("live");
    let first = upload(&site.client, "cloud", &component(LOCAL));
    site.client
        .put(MAIN, json!({"provider": {"plugin": "uploaded:cloud"}}))
        .ok();
    let second = upload(&site.client, "cloud", &rebuilt(LOCAL));
    for (step, digest) in [("activate", second), ("rollback", first)] {
        let swaps = site
            .client
            .post(&format!("/v1/plugins/cloud/{step}"), json!({}))
            .ok()
            .json()["swaps"]
            .clone();
        assert_eq!(
            (&swaps[0]["job"], &swaps[0]["digest"]),
            (&Value::Null, &digest)
        );
        assert_eq!(site.client.get(MAIN).ok().json()["provider_digest"], digest);
        site.sees_copied(step);
    }
    assert_eq!(site.events("node-joined").len(), 1);
}

#[test]
fn upload_that_is_no_plugin_is_not_kept() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    for bytes in [
        Vec::new(),
        b"#!/bin/sh".to_vec(),
        component("tests/plugins/components/other-world.wasm"),
    ] {
        red.send("PUT", "/v1/plugins/mine", &bytes)
            .is(400)
            .says("uploaded:mine");
    }
    red.send("PUT", "/v1/plugins/-", &component(LIVE))
        .is(400)
        .says("not a valid name");
    assert_eq!(red.get("/v1/plugins").ok().json(), json!([]));
}

#[test]
fn one_plugin_under_one_name_has_its_own_state_in_each_tenant_and_cluster() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, blue) = (server.writer("red"), server.writer("blue"));
    upload(&red, "rogue", &component(ROGUE_PROVIDER));
    blue.put(MAIN, counter()).is(404);
    upload(&blue, "rogue", &component(ROGUE_PROVIDER));
    for (client, cluster) in [(&red, MAIN), (&red, "/v1/clusters/other"), (&blue, MAIN)] {
        client.put(cluster, counter()).ok();
    }
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| count(&red, "main"))));
    assert_eq!(
        [
            count(&red, "main"),
            count(&red, "other"),
            count(&blue, "main")
        ],
        [5, 1, 1]
    );

    red.delete(&format!("{MAIN}?force=true")).ok();
    red.put(MAIN, counter()).ok();
    // The deletion listed a node, so the state that may be the only way to it has stayed.
    assert_eq!([count(&red, "main"), count(&blue, "main")], [7, 2]);
}
