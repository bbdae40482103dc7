//! Putting and deleting clusters and jobs.

use super::*;
use crate::harness::noise;

#[test]
fn config_replaces_its_own_jobs_with_a_last_flush_and_keeps_those_that_were_put_alone() {
    let server = Server::start(LOCAL_TENANTS);
    let (site, mut config) = (Site::new(&server, "red"), local_cluster(1));
    config["sync"] = json!({"out": job("periodic")});
    site.client.put(MAIN, config.clone()).ok();
    site.start_job("periodic");
    site.client
        .put(
            &format!("{MAIN}/jobs/alone"),
            json!({"from": "*:other", "to": "other"}),
        )
        .ok();
    let again = site.client.put(MAIN, config).ok().json();
    assert_eq!(
        column(again["swaps"].as_array().unwrap(), "outcome"),
        ["unchanged", "unchanged"]
    );

    site.write("last");
    fs::remove_dir_all(&site.results).unwrap();
    fs::write(&site.results, "not a folder").unwrap();
    site.client
        .put(MAIN, local_cluster(1))
        .is(422)
        .says("drops a job that cannot be flushed");
    assert_eq!(
        site.client.get(MAIN).ok().json()["jobs"],
        json!(["alone", "out"])
    );

    fs::remove_file(&site.results).unwrap();
    let changed = site.client.put(MAIN, local_cluster(1)).ok().json();
    assert_eq!(
        (&changed["jobs"], &changed["swaps"][1]["outcome"]),
        (&json!(["alone"]), &json!("stopped"))
    );
    assert!(site.has("last"));
}

#[test]
fn change_that_is_refused_leaves_no_trace() {
    let (server, mut site) = Site::with_job("live");
    let before = site.client.get(MAIN).ok().json();
    let with_jobs = |jobs| json!({"provider": {"plugin": "local"}, "sync": jobs});
    upload(&site.client, "rogue", &component(ROGUE_PROVIDER));
    for (path, body, status, cause) in [
        (JOB, job("no-such"), 400, "no such built-in"),
        (JOB, json!({"from": "a", "to": "b"}), 400, "ends are two of"),
        (
            "/v1/clusters/main/jobs/a%20b",
            job("live"),
            400,
            "not a valid name",
        ),
        (
            "/v1/clusters/none/jobs/out",
            job("live"),
            404,
            "no cluster none",
        ),
        (
            MAIN,
            with_jobs(json!({"a": job("live"), "b": job("no-such")})),
            400,
            "job b",
        ),
        (MAIN, with_jobs(json!([1])), 400, "sync"),
        (MAIN, counter(), 409, "local-1"),
        (
            "/v1/clusters/new",
            with_jobs(json!({"b": job("no-such")})),
            400,
            "job b",
        ),
    ] {
        site.client.put(path, body).is(status).says(cause);
    }
    site.sees_copied("later");
    assert_eq!(
        site.client.get(&format!("{MAIN}/jobs")).ok().list().len(),
        1
    );
    let _server = site.restart(server, Signal::KILL);
    assert_eq!(site.client.get(MAIN).ok().json(), before);
    assert_eq!(site.client.get("/v1/clusters").ok().list().len(), 1);
}

#[test]
fn deleting_a_job_flushes_it_and_a_failed_flush_keeps_it() {
    let (mut server, site) = Site::with_job("periodic");
    site.write("last");
    fs::remove_dir_all(&site.results).unwrap();
    fs::write(&site.results, "not a folder").unwrap();
    let refusal = site
        .client
        .delete(JOB)
        .is(422)
        .says("nothing was deleted")
        .text();
    let shown = [
        refusal,
        site.status().to_string(),
        json!(site.events("pass-failed")).to_string(),
    ];
    let top = server.sandbox.path("state");
    assert!(
        shown
            .iter()
            .all(|text| text.contains("results") && !text.contains(top.to_str().unwrap())),
        "{shown:?}"
    );

    server
        .process
        .wait_for(r#""level":"WARN","message":"out: local-1 → driver"#);

    fs::remove_file(&site.results).unwrap();
    assert_eq!(site.client.delete(JOB).ok().json()[0]["error"], Value::Null);
    assert!(site.has("last"));
    assert_eq!(site.status(), Value::Null);
    site.client.delete(JOB).is(404);
}

#[test]
fn job_that_is_replaced_or_deleted_by_force_gives_up_its_pass() {
    let server = Server::start(&LOCAL_TENANTS.replace("red: {}", "red: {quotas: {transfers: 1}}"));
    let site = Site::new(&server, "red");
    for (name, is_deleted) in [("replaced", false), ("deleted", true)] {
        let weights = noise(name, 4 << 20);
        fs::write(site.source.join(name), &weights).unwrap();
        site.client
            .put(
                JOB,
                json!({"from": "*:out", "to": "results", "bandwidth": "1K"}),
            )
            .ok();
        let take_transfer = || site.client.send("PUT", "/v1/files?path=probe", b"").status;
        wait_until("the slow pass holds the only transfer", || {
            site.results.join(".nodeferry").exists() && take_transfer() == 429
        });
        if is_deleted {
            site.client.delete(&format!("{JOB}?force=true")).ok();
        }
        site.client.put(JOB, job("periodic")).ok();
        site.client.post(&format!("{MAIN}/flush"), json!({})).ok();
        assert!(fs::read(site.results.join(name)).unwrap() == weights);
    }
}

#[test]
fn tenant_with_a_full_disk_can_swap_a_policy_but_add_no_job() {
    let (server, site) = Site::with_job("live");
    set_tenants(
        &server,
        &LOCAL_TENANTS.replace("red: {}", "red: {quotas: {disk: 1KiB}}"),
    );
    site.client
        .put(&format!("{MAIN}/jobs/new"), job("live"))
        .is(429)
        .says("`disk`");
    site.client
        .put("/v1/clusters/new", local_cluster(0))
        .is(429)
        .says("`disk`");
    site.client.put(JOB, job("periodic")).ok();
}

#[test]
fn cluster_is_deleted_only_without_nodes_or_by_force_and_its_files_stay() {
    let (server, red) = Site::with_job("live");
    red.client.delete(MAIN).is(409).says("local-1");
    red.client.post(&format!("{MAIN}/down"), json!({})).ok();
    red.client.delete(MAIN).ok();
    red.client.get(MAIN).is(404);
    assert!(red.has("first"));

    let blue = Site::new(&server, "blue");
    blue.client.delete(&format!("{MAIN}?force=true")).ok();
    assert_eq!(blue.client.get("/v1/clusters").ok().json(), json!([]));
}

#[test]
fn rollback_undoes_the_last_swaps_one_by_one_even_after_a_restart() {
    let (server, mut site) = Site::with_job("live");
    let rollback = format!("{MAIN}/rollback");
    site.client
        .post(&rollback, json!({}))
        .is(409)
        .says("no such swap");
    upload(&site.client, "cloud", &component(LOCAL));
    site.client
        .put(MAIN, json!({"provider": {"plugin": "uploaded:cloud"}}))
        .ok();
    assert_eq!(
        site.client.put(JOB, job("periodic")).ok().json()[0]["outcome"],
        "swapped"
    );

    let _server = site.restart(server, Signal::KILL);
    assert_eq!(
        site.client
            .post(&rollback, json!({"provider": true}))
            .ok()
            .json()[0]["plugin"],
        "local"
    );
    assert_eq!(
        site.client.post(&rollback, json!({})).ok().json()[0]["plugin"],
        "live"
    );
    site.client.post(&rollback, json!({})).is(409);
    site.sees_copied("later");
    assert_eq!(
        site.client.get(MAIN).ok().json()["config"]["sync"]["out"],
        job("live")
    );
}

#[test]
fn hint_reaches_the_policy_and_flush_takes_the_jobs_that_it_names() {
    let (_server, site) = Site::with_job("checkpoints");
    let policy = json!({"plugin": "checkpoints", "config": {"marker": ".done"}});
    site.client
        .put(
            JOB,
            json!({"from": "*:out", "to": "results", "policy": policy}),
        )
        .ok();
    fs::create_dir(site.source.join("checkpoint_1")).unwrap();
    site.write("checkpoint_1/weights");
    let hint = json!({"name": "finished", "path": "checkpoint_1", "node": "local-1"});
    assert_eq!(
        site.client.post(&format!("{MAIN}/hint"), hint).ok().json(),
        json!(["out"])
    );
    wait_until("the checkpoint is copied", || {
        site.has("checkpoint_1/weights")
    });

    site.client
        .put(
            &format!("{MAIN}/jobs/other"),
            json!({"from": "*:other", "to": "other"}),
        )
        .ok();
    let flush = |jobs| {
        site.client
            .post(&format!("{MAIN}/flush"), json!({"jobs": jobs}))
    };
    assert_eq!(column(&flush(["other"]).ok().list(), "job"), ["other"]);
    flush(["none"]).is(404).says("no job none");
}

#[test]
fn config_is_not_shown_to_a_read_token() {
    let server = Server::start(LOCAL_TENANTS);
    server
        .writer("red")
        .put(
            MAIN,
            json!({"provider": {"plugin": "local"}, "node_types": {"w": {"config": "hunter2"}}}),
        )
        .ok();
    assert!(
        server
            .writer("red")
            .get(MAIN)
            .ok()
            .text()
            .contains("hunter2")
    );
    assert!(
        !server
            .client(&["--tenant", "red"])
            .get(MAIN)
            .ok()
            .text()
            .contains("hunter2")
    );
}

#[test]
fn cluster_with_an_idle_job_takes_no_file_and_no_thread() {
    let server = Server::start(&LOCAL_TENANTS.replace("red: {}", "red: {quotas: {clusters: 60}}"));
    let red = server.writer("red");
    let config = json!({"provider": {"plugin": "local"}, "sync": {"out": job("live")}});
    red.put(MAIN, config.clone()).ok();
    let held = |what| {
        fs::read_dir(format!("/proc/{}/{what}", server.process.id()))
            .unwrap()
            .count()
    };
    let (files, threads) = (held("fd"), held("task"));
    (0..50).for_each(|number| {
        _ = red
            .put(&format!("/v1/clusters/{number}"), config.clone())
            .ok()
    });
    wait_until("it holds about as many as before", || {
        held("fd") < files + 10 && held("task") < threads + 10
    });
}
