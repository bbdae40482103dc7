//! Data that goes from node to node. A summary's `wire_bytes` are those of the host's own link.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::thread;

use nodeferry_sync::{Fanout, Ledger, Location, Options, Pass, Result, Route, Summary};

use crate::fixture::*;

fn node(name: &str, from_node: Option<Tap>, to_node: Option<Tap>) -> Node {
    Node::with(name, vec![Ipv4Addr::LOCALHOST.into()], from_node, to_node)
}

fn scene_with_weights() -> Scene {
    let scene = Scene::new(Direction::Push);
    (0..3).for_each(|shard| scene.write(&format!("model/{shard}"), noise(shard, 5 * MIB)));
    scene.write("config.json", "{}");
    settle(&scene.source);
    scene
}

fn folder_of(scene: &Scene, node: &Node) -> PathBuf {
    scene.folder.path().join(&node.identity.name)
}

/// Sends `source` to all the nodes at once.
fn fan_out(scene: &Scene, source: &Location, nodes: &[Node]) -> Vec<Result<Summary>> {
    let fanout = Fanout::of_one_copy();
    let seats: Vec<_> = nodes.iter().map(|_| fanout.seat()).collect();
    let send = |node: &Node, seat| {
        Pass {
            source,
            destination: &node.at(&folder_of(scene, node)),
            ledger: &Ledger::default(),
            options: &Options {
                fanout: Some(seat),
                ..scene.options.clone()
            },
            scope: &scene.scope,
            progress: &scene.progress,
            cancel: &scene.cancel,
        }
        .run()
    };
    thread::scope(|threads| {
        let passes = nodes
            .iter()
            .zip(seats)
            .map(|(node, seat)| threads.spawn(move || send(node, seat)));
        Vec::from_iter(passes)
            .into_iter()
            .map(|pass| pass.join().unwrap())
            .collect()
    })
}

#[track_caller]
fn assert_has_all(scene: &Scene, node: &Node) {
    assert_eq!(
        snapshot(&folder_of(scene, node)),
        snapshot(&scene.source),
        "{}",
        node.identity.name
    );
}

#[test]
fn data_between_two_nodes_does_not_cross_the_host() {
    let scene = scene_with_weights();
    let source = node("source", None, None);
    let nodes = [node("a", None, None)];
    let summary = fan_out(&scene, &source.at(&scene.source), &nodes)
        .remove(0)
        .unwrap();
    assert!(
        summary.routes.peer && summary.wire_bytes < summary.bytes / 100,
        "{summary:?}"
    );
    assert_has_all(&scene, &nodes[0]);
}

#[test]
fn route_exec_and_a_node_with_no_address_use_no_peer() {
    for (route, source) in [
        (Route::Exec, node("source", None, None)),
        (Route::Auto, Node::start("source")),
    ] {
        let mut scene = scene_with_weights();
        scene.options.route = route;
        let nodes = [node("a", None, None)];
        let summary = fan_out(&scene, &source.at(&scene.source), &nodes)
            .remove(0)
            .unwrap();
        assert!(
            !summary.routes.peer && summary.warnings.is_empty(),
            "{summary:?}"
        );
        assert_has_all(&scene, &nodes[0]);
    }
}

#[test]
fn one_folder_crosses_the_hosts_link_once_for_many_nodes() {
    let scene = scene_with_weights();
    let nodes = ["a", "b", "c", "d", "e"].map(|name| node(name, None, None));
    let summaries = fan_out(&scene, &Location::driver(&scene.source), &nodes);
    let sent: u64 = summaries.into_iter().map(|it| it.unwrap().wire_bytes).sum();
    assert!(sent < 16 * MIB as u64, "{sent}");
    nodes.iter().for_each(|node| assert_has_all(&scene, node));
}

#[test]
fn nodes_that_hold_different_things_each_get_what_they_lack() {
    let scene = scene_with_weights();
    let nodes = ["a", "b", "c", "d"].map(|name| node(name, None, None));
    let mut older = noise(0, 5 * MIB);
    older[..MIB].fill(1);
    write(&folder_of(&scene, &nodes[0]).join("model/0"), older);
    write(&folder_of(&scene, &nodes[1]).join("model/1"), "short");
    for summary in fan_out(&scene, &Location::driver(&scene.source), &nodes) {
        summary.unwrap();
    }
    nodes.iter().for_each(|node| assert_has_all(&scene, node));
}

#[test]
fn node_that_dies_anywhere_in_the_chain_fails_alone() {
    for cut in (100..2500).step_by(300) {
        let scene = scene_with_weights();
        let nodes = [
            node("a", None, None),
            node("dying", None, cut_after(cut)),
            node("c", None, None),
            node("d", None, None),
        ];
        let summaries = fan_out(&scene, &Location::driver(&scene.source), &nodes);
        for (node, summary) in nodes.iter().zip(summaries) {
            match summary {
                Ok(_) => {
                    // The attempt that was given up may have left empty partial files, for the next pass.
                    let _ = std::fs::remove_dir_all(folder_of(&scene, node).join(".nodeferry"));
                    assert_has_all(&scene, node);
                }
                Err(error) => assert!(
                    node.identity.name == "dying" && error.is_connection_lost(),
                    "{cut}: {error}"
                ),
            }
        }
    }
}
