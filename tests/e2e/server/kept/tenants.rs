//! What a reload of the tenants file does to what is running.

use std::io::Read;

use super::*;

const WITHOUT_RED: &str = "version: 1\ntenants: {blue: {grants: {connect: {local: true}}}}";

fn with_red(terms: Value) -> String {
    json!({"version": 1, "tenants": {"red": terms, "blue": {"grants": {"connect": {"local": true}}}}})
        .to_string()
}

#[test]
fn removed_tenant_loses_its_jobs_and_tokens_but_no_data_and_gets_all_back() {
    let (mut server, red) = Site::with_job("live");
    let blue = Site::new(&server, "blue");
    blue.start_job("live");
    upload(&red.client, "mine", &component(LIVE));
    let (_, mut stream) = red.client.open("GET", "/v1/events?follow=true", b"");

    set_tenants(&server, WITHOUT_RED);
    red.client
        .get("/v1/clusters")
        .is(401)
        .says("not in the tenants file");
    _ = stream.read_to_end(&mut Vec::new());
    server.process.wait_for("its jobs have stopped");
    red.write("meanwhile");
    blue.sees_copied("later");
    // Not even the server's last flush is for it.
    let (output, sandbox) = server.stop(Signal::TERM);
    output.ok();
    assert!(red.has("first") && !red.has("meanwhile"));

    let server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    set_tenants(
        &server,
        &LOCAL_TENANTS.replace("red: {}", "red: {resume: true}"),
    );
    wait_until("its job is back", || red.has("meanwhile"));
    let client = server
        .anonymous()
        .with_token(red.client.token.as_ref().unwrap());
    client.get("/v1/plugins/mine").ok();
    assert_eq!(client.get(&format!("{MAIN}/nodes")).ok().list().len(), 1);
}

#[test]
fn grant_that_is_taken_away_stops_the_job_until_it_is_given_back() {
    let (server, red) = Site::with_job("live");
    set_tenants(&server, &with_red(json!({})));
    red.write("meanwhile");
    let flushed = red.client.post(&format!("{MAIN}/flush"), json!({}));
    assert!(flushed.text().contains("local: true"), "{flushed}");
    assert!(!red.has("meanwhile"));

    // More than it had, which must not make it another cluster.
    let grants = json!({"connect": {"local": true}, "http": [{"url": "https://cloud.example/"}]});
    set_tenants(&server, &with_red(json!({"grants": grants})));
    wait_until("its job is back", || red.has("meanwhile"));
}

#[test]
fn change_of_quotas_alone_disturbs_no_job_or_stream() {
    let (server, red) = Site::with_job("live");
    let (_, mut stream) = red.client.open("GET", "/v1/events?follow=true", b"");
    set_tenants(
        &server,
        &with_red(json!({"grants": {"connect": {"local": true}}, "quotas": {"jobs": 1}})),
    );
    red.client
        .put(&format!("{MAIN}/jobs/second"), job("live"))
        .is(429);
    red.sees_copied("later");
    assert_eq!(events::next(&mut stream)["event"], "pass-finished");
}

#[test]
fn job_that_the_new_rights_forbid_stops_alone_and_keeps_its_nodes_from_going_down() {
    let (server, mut red) = Site::with_job("live");
    let local = json!({"connect": {"local": true}});
    let keys = json!({"access_key_id": "a", "secret_access_key": "b"});
    let bucket = json!({"prefix": "s3://runs/red", "endpoint": "http://127.0.0.1:9", "aws": keys});
    set_tenants(
        &server,
        &with_red(json!({"grants": local, "buckets": [bucket]})),
    );
    let archive = json!({"from": "*:old", "to": "old", "upload": "s3://runs/red/old"});
    red.client
        .put(&format!("{MAIN}/jobs/archive"), archive)
        .ok();

    set_tenants(&server, &with_red(json!({"grants": local})));
    let _server = red.restart(server, Signal::KILL);
    red.sees_copied("later");
    let jobs = red.client.get(&format!("{MAIN}/jobs")).ok().list();
    assert_eq!(column(&jobs, "job"), ["out", "archive"]);
    assert_eq!(column(&jobs, "watching"), [true, false]);
    assert!(
        jobs[1]["refused"]
            .as_str()
            .unwrap()
            .contains("s3://runs/red/old")
    );
    assert_eq!(column(&red.events("start-failed"), "job"), ["archive"]);
    let down = || {
        red.client
            .post(&format!("{MAIN}/down"), json!({}))
            .ok()
            .json()[0]["terminated"]
            .clone()
    };
    assert_eq!(down(), false);

    red.client
        .delete(&format!("{MAIN}/jobs/archive"))
        .is(422)
        .says("force=true");
    red.client
        .delete(&format!("{MAIN}/jobs/archive?force=true"))
        .ok();
    assert_eq!(down(), true);
}

#[test]
fn cluster_that_the_new_rights_forbid_says_why_and_can_be_replaced() {
    let (server, red) = Site::with_job("live");
    let mut config = local_cluster(1);
    config["limits"] = json!({"max_nodes": 5});
    red.client.put(MAIN, config).ok();
    set_tenants(
        &server,
        &with_red(json!({"grants": {"connect": {"local": true}}, "limits": {"max_nodes": 2}})),
    );
    red.client
        .get(&format!("{MAIN}/nodes"))
        .is(403)
        .says("max_nodes");
    assert!(
        red.client.get("/v1/clusters").ok().json()[0]["error"]
            .as_str()
            .unwrap()
            .contains("max_nodes")
    );
    assert_eq!(column(&red.events("start-failed"), "cluster"), ["main"]);

    assert_eq!(
        red.client.put(MAIN, local_cluster(1)).ok().json()["error"],
        Value::Null
    );
    red.sees_copied("later");
}
