//! Recent events, and their stream.

use std::io::BufRead;

use super::*;

pub(super) fn next(stream: &mut impl BufRead) -> Value {
    let line = stream
        .lines()
        .map(Result::unwrap)
        .find(|line| !line.is_empty());
    serde_json::from_str(&line.unwrap()).unwrap()
}

#[test]
fn stream_has_what_happens_next_and_is_taken_up_where_it_broke_off() {
    let (server, mut site) = Site::with_job("live");
    let recent = site.client.get("/v1/events").ok().lines();
    let kinds = column(&recent, "event");
    assert!(
        ["node-joined", "swap", "pass-finished"]
            .iter()
            .all(|kind| kinds.contains(&json!(kind))),
        "{kinds:?}"
    );
    let (_, mut stream) = site
        .client
        .open("GET", "/v1/events?follow=true&cluster=main", b"");
    site.sees_copied("second");
    let event = next(&mut stream);
    assert!(event["id"].as_u64() > recent.last().unwrap()["id"].as_u64());
    assert_eq!(
        json!([event["event"], event["cluster"], event["node"]]),
        json!(["pass-finished", "main", "local-1"])
    );

    let taken_up = format!("/v1/events?follow=true&after={}", event["id"]);
    site.client.delete(JOB).ok();
    assert_eq!(
        next(&mut site.client.open("GET", &taken_up, b"").1)["id"],
        event["id"].as_u64().unwrap() + 1
    );
    let _server = site.restart(server, Signal::KILL);
    site.client.put(JOB, job("live")).ok();
    assert_eq!(
        next(&mut site.client.open("GET", &taken_up, b"").1)["event"],
        "node-joined"
    );
}

#[test]
fn token_sees_the_events_of_only_its_tenant_and_its_cluster() {
    let (server, site) = Site::with_job("live");
    site.client
        .put(
            "/v1/clusters/other",
            json!({"provider": {"plugin": "local"}, "sync": {"out": job("live")}}),
        )
        .ok();
    let held = server.client(&["--tenant", "red", "--cluster", "other"]);
    held.get(MAIN).is(403);
    assert_eq!(
        column(&held.get("/v1/events").ok().lines(), "cluster"),
        ["other"]
    );
    held.get("/v1/events?cluster=main").is(403);
    assert_eq!(server.writer("blue").get("/v1/events").ok().text(), "");
}

#[test]
fn only_the_latest_are_kept_and_a_repeated_denial_once() {
    let server =
        Server::start(&LOCAL_TENANTS.replace("red: {}", "red: {quotas: {request_rate: 10000}}"));
    let red = server.writer("red");
    (0..3).for_each(|_| _ = red.get("/v1/audit").is(403));
    assert_eq!(
        column(&red.get("/v1/events").ok().lines(), "event"),
        ["denied"]
    );

    let with_jobs = |plugin| {
        let jobs: Value = (0..60)
            .map(|number| (format!("{number:060}"), job(plugin)))
            .collect();
        json!({"provider": {"plugin": "local"}, "sync": jobs})
    };
    ["live", "periodic"]
        .repeat(7)
        .into_iter()
        .for_each(|plugin| _ = red.put(MAIN, with_jobs(plugin)).ok());
    let kept = red.get("/v1/events").ok().lines();
    assert!((400..14 * 60).contains(&kept.len()), "{}", kept.len());
    assert_eq!(
        (&kept[0]["event"], &kept[kept.len() - 1]["plugin"]),
        (&json!("swap"), &json!("periodic"))
    );
}

#[test]
fn job_that_cannot_follow_its_source_says_so() {
    let server = Server::start(LOCAL_TENANTS);
    let site = Site::new(&server, "red");
    std::os::unix::fs::symlink("loop", site.source.join("loop")).unwrap();
    site.client
        .put(
            JOB,
            json!({"from": "*:out/loop/in", "to": "results", "policy": {"plugin": "live"}}),
        )
        .ok();
    wait_until("there is an event", || {
        json!(site.events("pass-failed"))
            .to_string()
            .contains("cannot follow it")
    });
}

#[test]
fn stream_of_a_quiet_cluster_has_a_heartbeat_beside_a_busy_one() {
    let (_server, site) = Site::with_job("live");
    let (_, mut stream) = site
        .client
        .open("GET", "/v1/events?follow=true&cluster=quiet", b"");
    let reading = std::thread::spawn(move || stream.read_line(&mut String::new()).unwrap());
    let mut names = (0..).map(|number| number.to_string());
    wait_until("there is a heartbeat", || {
        site.sees_copied(&names.next().unwrap());
        reading.is_finished()
    });
    assert_eq!(reading.join().unwrap(), 1);
}
