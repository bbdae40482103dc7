//! The quotas on requests, and on what a tenant keeps on the server.

use rustix::process::Signal;

use super::*;

#[test]
fn rate_refuses_with_a_time_to_come_back_until_a_reload_raises_it() {
    let both = Neighbours::start(json!({"request_rate": 0.001}));
    let Neighbours {
        red,
        blue,
        operator,
        ..
    } = &both;
    red.get("/v1/clusters").ok();
    let refusal = over(red.put(C, local_cluster(0)), "request_rate");
    assert!((1..=1000).contains(&refusal.header("retry-after").unwrap().parse().unwrap()));
    (0..20).for_each(|_| _ = blue.get("/v1/clusters").ok());
    operator
        .with_header("Nodeferry-Tenant", "red")
        .get("/v1/clusters")
        .ok();

    both.set(json!({}));
    assert!(red.get("/v1/clusters").ok().list().is_empty());
}

#[test]
fn open_streams_count_as_requests_until_their_clients_leave() {
    let both = Neighbours::start(json!({"requests": 2}));
    let mut streams = vec![
        begin(&both.red, "/v1/events?follow=true"),
        begin(&both.red, "/v1/events?follow=true"),
    ];
    both.wait_until_red_uses("requests", 2);
    over(both.red.get("/v1/clusters"), "requests");
    both.blue.get("/v1/clusters").ok();

    streams.pop();
    both.wait_until_red_uses("requests", 1);
    both.red.get("/v1/clusters").ok();
}

#[test]
fn large_body_is_refused_and_a_file_is_bounded_only_by_the_disk() {
    let Neighbours {
        red,
        blue,
        server: _server,
        ..
    } = Neighbours::start(json!({"request_size": 1000, "plugin_size": "10KiB"}));
    let mut config = local_cluster(0);
    config["sync"] =
        json!({"out": {"from": "*:out", "to": "./out", "exclude": ["x".repeat(1000)]}});
    over(red.put(C, config.clone()), "request_size");
    let mut intricate = local_cluster(0);
    intricate["node_types"]["worker"]["config"] = json!(vec![[0]; 20]);
    over(red.put(C, intricate), "request_size").says("for each of its values");
    over(
        red.send("PUT", "/v1/plugins/big", &component("rogue-policy")),
        "plugin_size",
    );
    assert!(
        red.get("/v1/clusters").ok().list().is_empty()
            && red.get("/v1/plugins").ok().list().is_empty()
    );

    red.send("PUT", "/v1/files?path=big", &[0; 100_000]).ok();
    blue.put(C, config).ok();
}

#[test]
fn clusters_and_jobs_are_counted_together_and_a_lowered_quota_stops_none() {
    let both = Neighbours::start(json!({"clusters": 2, "jobs": 2}));
    let (red, job) = (&both.red, |to: &str| json!({"from": "*:out", "to": to}));
    for cluster in ["a", "b"] {
        red.put(&format!("/v1/clusters/{cluster}"), local_cluster(0))
            .ok();
        red.put(
            &format!("/v1/clusters/{cluster}/jobs/first"),
            job(&format!("./{cluster}")),
        )
        .ok();
    }
    over(red.put(C, local_cluster(0)), "clusters");
    over(
        red.put("/v1/clusters/a/jobs/second", job("./second")),
        "jobs",
    );
    let mut with_job = local_cluster(0);
    with_job["sync"] = json!({"second": job("./second")});
    over(red.put("/v1/clusters/a", with_job.clone()), "jobs");
    both.blue.put(C, with_job).ok();

    both.set(json!({"clusters": 1, "jobs": 1}));
    red.put("/v1/clusters/a/jobs/first", job("./changed")).ok();
    assert_eq!(
        red.get("/v1/clusters/b/jobs").ok().json()[0]["watching"],
        true
    );
    red.delete("/v1/clusters/a").ok();
    red.delete("/v1/clusters/b").ok();
    red.put(C, local_cluster(0)).ok();
}

#[test]
fn plugins_are_counted_by_name() {
    let Neighbours {
        red,
        blue,
        server: _server,
        ..
    } = Neighbours::start(json!({"plugins": 1}));
    let policy = component("rogue-policy");
    for name in ["first", "first"] {
        red.send("PUT", &format!("/v1/plugins/{name}"), &policy)
            .ok();
    }
    over(red.send("PUT", "/v1/plugins/second", &policy), "plugins");
    blue.send("PUT", "/v1/plugins/second", &policy).ok();
    red.delete("/v1/plugins/first").ok();
    red.send("PUT", "/v1/plugins/second", &policy).ok();
}

#[test]
fn nodes_are_counted_across_clusters_and_after_a_restart() {
    let Neighbours {
        red, blue, server, ..
    } = Neighbours::start(json!({"nodes": 3}));
    for (client, cluster, count) in [(&red, "a", 2), (&red, "b", 2), (&blue, "a", 4)] {
        client
            .put(&format!("/v1/clusters/{cluster}"), local_cluster(count))
            .ok();
    }
    red.post("/v1/clusters/a/up", json!({})).ok();
    over(red.post("/v1/clusters/b/up", json!({})), "nodes");
    assert!(red.get("/v1/clusters/b/nodes").ok().list().is_empty());
    blue.post("/v1/clusters/a/up", json!({})).ok();

    let server = server.restart(Signal::KILL);
    let red = server.writer("red");
    let statuses: Vec<_> = std::thread::scope(|scope| {
        let red = &red;
        let launch = |cluster| {
            scope.spawn(move || {
                red.post(&format!("/v1/clusters/{cluster}/nodes"), json!({}))
                    .status
            })
        };
        ["a", "b", "b", "a"]
            .map(launch)
            .map(|launch| launch.join().unwrap())
            .into()
    });
    assert_eq!(
        statuses.iter().filter(|status| **status == 200).count(),
        1,
        "{statuses:?}"
    );

    red.post("/v1/clusters/a/down", json!({})).ok();
    red.post("/v1/clusters/b/up", json!({})).ok();
}

#[test]
fn globs_that_would_take_a_gigabyte_to_compile_are_refused_first() {
    let Neighbours {
        red,
        server: _server,
        ..
    } = Neighbours::start(json!({}));
    red.put(C, local_cluster(0)).ok();
    let job = |glob: String| json!({"from": "*:out", "to": "out", "exclude": [glob]});
    red.put(&format!("{C}/jobs/out"), job("?*".repeat(450_000)))
        .says("over 64 KiB");
    red.put(&format!("{C}/jobs/out"), job("x".repeat(100_000)))
        .ok();
}
