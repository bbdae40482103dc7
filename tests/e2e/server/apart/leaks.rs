//! Quotas count what is really there: no less, and no more.

use super::*;

#[test]
fn nodes_of_a_cluster_that_was_deleted_by_force_count_until_they_are_taken_down() {
    let server = Server::start(&roll(json!({"red": {"quotas": {"nodes": 2}}})));
    let red = server.writer("red");
    bring_up(&red, C, local_cluster(2));
    red.delete(&format!("{C}?force=true")).ok();

    let server = server.restart(Signal::KILL);
    let red = server.writer("red");
    red.put("/v1/clusters/next", local_cluster(1)).ok();
    red.post("/v1/clusters/next/up", json!({}))
        .is(429)
        .says("Deleted clusters left 2");
    red.put(C, local_cluster(2)).ok();
    red.post("/v1/clusters/next/up", json!({})).is(429);
    assert_eq!(
        red.post(&format!("{C}/down"), json!({})).ok().list().len(),
        2
    );
    red.post("/v1/clusters/next/up", json!({})).ok();
}

#[test]
fn launch_that_is_repeated_at_the_quota_gives_the_same_nodes() {
    let server = Server::start(&roll(json!({"red": {"quotas": {"nodes": 2}}})));
    let red = server.writer("red");
    red.put(C, local_cluster(0)).ok();
    let launch = |key| {
        red.post(
            &format!("{C}/nodes"),
            json!({"count": 2, "idempotency_key": key}),
        )
    };
    let ids = |key| {
        Vec::from_iter(
            launch(key)
                .ok()
                .list()
                .iter()
                .map(|node| node["id"].clone()),
        )
    };
    assert_eq!(ids("one"), ids("one"));
    launch("another").is(429);
}

#[test]
fn commands_that_run_for_long_take_no_place_of_a_transfer() {
    let server = Server::start(&roll(
        json!({"red": {"quotas": {"transfers": 1, "commands": 3}}}),
    ));
    let red = server.writer("red");
    let path = exec_path(&bring_up(&red, C, local_cluster(1)));
    let sleep = json!({"argv": ["sleep", "600"]});
    let workers: Vec<_> = (0..3)
        .map(|_| red.open("POST", &path, sleep.to_string().as_bytes()))
        .collect();
    assert!(workers.iter().all(|(response, _)| response.status == 200));
    assert_eq!(
        red.post(&path, sleep).is(429).json()["error"]["quota"],
        "commands"
    );
    red.send("PUT", "/v1/files?path=a", b"a").ok();
}
