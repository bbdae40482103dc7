//! The routes for nodes, their provider, and copies.

use serde_json::{Value, json};

use super::{Client, LOCAL_TENANTS, Server, local_cluster};
use crate::harness::wait_until;

const C: &str = "/v1/clusters/test";

/// With `count` nodes, whose ids it returns.
fn cluster(count: u32) -> (Server, Client, Vec<String>) {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    red.put(C, local_cluster(count)).ok();
    red.post(&format!("{C}/up"), json!({})).ok();
    let ids = ids(&red, "");
    (server, red, ids)
}

fn ids(client: &Client, query: &str) -> Vec<String> {
    let nodes = client.get(&format!("{C}/nodes?{query}")).ok().list();
    nodes
        .iter()
        .map(|node| node["id"].as_str().unwrap().to_owned())
        .collect()
}

fn shell(client: &Client, node: &str, script: &str) {
    let lines = client
        .post(
            &format!("{C}/nodes/{node}/exec"),
            json!({"argv": ["sh", "-c", script]}),
        )
        .ok()
        .lines();
    assert_eq!(lines.last(), Some(&json!({"exit": 0})), "{lines:?}");
}

#[test]
fn nodes_are_made_found_tagged_and_terminated() {
    let (_server, red, first) = cluster(2);
    assert_eq!(
        red.post(&format!("{C}/up"), json!({})).ok().json()[0]["created"],
        0
    );
    red.post(&format!("{C}/up"), json!({"counts": {"gpu": 1}}))
        .is(400)
        .says("worker");
    let launch = json!({"config": {"command": ["echo", "born"]}, "tags": {"role": "head"}, "idempotency_key": "k"});
    let head = red
        .post(&format!("{C}/nodes"), launch.clone())
        .ok()
        .list()
        .remove(0);
    let id = head["id"].as_str().unwrap();
    assert_eq!(
        red.post(&format!("{C}/nodes"), launch).ok().json()[0]["id"],
        id
    );
    assert_eq!(ids(&red, "running=true").len(), 3);
    wait_until("its log is there", || {
        red.get(&format!("{C}/nodes/{id}/logs")).ok().text() == "born\n"
    });

    let tagged = red
        .patch(&format!("{C}/nodes/{id}/tags"), json!({"zone": "a=b"}))
        .ok()
        .json();
    assert_eq!(tagged["tags"], json!({"role": "head", "zone": "a=b"}));
    assert_eq!(ids(&red, "tag=role=head&tag=zone=a=b"), [id]);
    assert_eq!(ids(&red, &format!("id={id}&id=gone")), [id]);
    let address = head["internal_addresses"][0].as_str().unwrap();
    assert_eq!(
        red.get(&format!("{C}/nodes/tcp:%2F%2F{address}:4021"))
            .ok()
            .json(),
        tagged
    );
    red.get(&format!("{C}/nodes/gone"))
        .is(404)
        .says("no node gone");
    red.get(&format!("{C}/nodes?tag=role"))
        .is(400)
        .says("KEY=VALUE");
    red.get(&format!("{C}/nodes?tags=a=b"))
        .is(400)
        .says("no parameter `tags`");

    assert_eq!(
        red.post(&format!("{C}/down"), json!({"nodes": []}))
            .ok()
            .list(),
        [] as [Value; 0]
    );
    let fates = red
        .post(&format!("{C}/down"), json!({"nodes": [address, "gone"]}))
        .ok()
        .list();
    let told = Vec::from_iter(
        fates
            .iter()
            .map(|fate| (fate["terminated"] == true, fate["found"] == true)),
    );
    assert_eq!(told, [(true, true), (false, false)], "{fates:?}");
    // A node that is not among those that the user agreed to is left running.
    assert_eq!(
        red.post(&format!("{C}/down"), json!({"nodes": [], "whole": true}))
            .ok()
            .list(),
        [] as [Value; 0]
    );
    assert_eq!(ids(&red, ""), first);
    red.post(&format!("{C}/down"), json!({})).ok();
    assert_eq!(ids(&red, ""), [] as [&str; 0]);
}

#[test]
fn down_flushes_first_and_spares_a_node_whose_flush_fails() {
    let (server, red, nodes) = cluster(2);
    let policy = json!({"plugin": "periodic", "config": {"every": "1h"}});
    red.put(
        &format!("{C}/jobs/out"),
        json!({"from": "*:out", "to": "out/{node}", "policy": policy}),
    )
    .ok();
    red.post(&format!("{C}/flush"), json!({})).ok();
    for node in &nodes {
        shell(&red, node, "mkdir out && echo last > out/words");
    }
    let [saved, blocked] = &nodes[..] else {
        panic!("{nodes:?}")
    };
    let fate = red
        .post(&format!("{C}/down"), json!({"nodes": [saved]}))
        .ok()
        .list()
        .remove(0);
    assert_eq!(
        (&fate["terminated"], &fate["flushed"][0]["node"]),
        (&json!(true), &json!(saved)),
        "{fate}"
    );
    assert_eq!(
        red.get(&format!("/v1/files?path=out/{saved}/words"))
            .ok()
            .text(),
        "last\n"
    );

    let destination = server.folder("red").join("out").join(blocked);
    _ = std::fs::remove_dir_all(&destination);
    std::fs::write(destination, "a file in the way").unwrap();
    let fate = red
        .post(&format!("{C}/down"), json!({}))
        .ok()
        .list()
        .remove(0);
    assert!(
        fate["error"].as_str().unwrap().contains("its flush failed"),
        "{fate}"
    );
    assert!(
        !fate
            .to_string()
            .contains(server.sandbox.path("state").to_str().unwrap()),
        "{fate}"
    );
    assert_eq!(ids(&red, ""), [blocked.as_str()]);
    assert_eq!(
        red.post(&format!("{C}/down"), json!({"force": true}))
            .ok()
            .json()[0]["terminated"],
        true
    );
}

#[test]
fn provider_with_no_optional_interface_answers_an_autoscaler() {
    let (_server, red, _) = cluster(0);
    let provider = red.get(&format!("{C}/provider")).ok().json();
    assert_eq!(
        (&provider["name"], &provider["read_only"]),
        (&json!("local"), &json!(false))
    );
    let types = json!({"small": {"config": {"command": ["true"]}, "resources": {"CPU": 1.0}}});
    let completed = red
        .post(
            &format!("{C}/provider/bootstrap"),
            json!({"node_types": types}),
        )
        .ok()
        .json();
    assert_eq!(completed["node_types"], types);
    assert_eq!(
        red.post(&format!("{C}/provider/for-head"), json!({}))
            .ok()
            .json()["config"],
        completed["config"]
    );
    assert_eq!(
        red.get(&format!("{C}/provider/safe-to-scale")).ok().json(),
        json!({"safe": true})
    );
    red.post(&format!("{C}/provider/post-process"), json!({}))
        .is(204);
}

#[test]
fn copies_go_between_nodes_and_the_tenants_folder_alone() {
    let (server, red, nodes) = cluster(2);
    let copy = |order| red.post(&format!("{C}/copies"), order);
    red.send("PUT", "/v1/files?path=data/kept", b"bytes").ok();
    red.send("PUT", "/v1/files?path=data/left.tmp", b"out").ok();
    let report = copy(json!({"from": "data", "to": "*:data", "exclude": ["*.tmp"]}))
        .ok()
        .json();
    assert_eq!(
        (&report["files"], &report["bytes"]),
        (&json!(2), &json!(10)),
        "{report}"
    );

    let back =
        json!({"from": format!("{}:data", nodes[1]), "to": "data", "mode": "sync", "delete": true});
    let mut rehearsal = back.clone();
    rehearsal["dry_run"] = json!(true);
    assert_eq!(
        copy(rehearsal).ok().json()["transfers"][0]["changes"][0]["path"],
        "left.tmp"
    );
    assert_eq!(copy(back).ok().json()["deleted"], 1);
    assert_eq!(red.get("/v1/entries?path=data").ok().list().len(), 1);

    let failed = copy(json!({"from": "missing", "to": "*:data"})).ok().json();
    let error = failed["transfers"][0]["error"].as_str().unwrap();
    assert!(
        error.contains("missing") && !error.contains(server.folder("red").to_str().unwrap()),
        "{error}"
    );
    copy(json!({"from": "data", "to": "other", "delete": true}))
        .is(400)
        .says("`mode`");
    copy(json!({"from": "data", "to": "../blue/data"})).is(403);
    copy(json!({"from": server.sandbox.path("tenants.yaml"), "to": "*:"})).is(403);
}
