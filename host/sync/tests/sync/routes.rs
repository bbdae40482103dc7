//! The choice of route. The end-to-end tests break the direct one on a real network.

use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use nodeferry_sync::{ErrorKind, Location, Route, Routes};

use crate::fixture::*;

fn reachable() -> Node {
    Node::with("node", vec![Ipv4Addr::LOCALHOST.into()], None, None)
}

#[test]
fn a_required_route_carries_all_the_data() {
    for (route, direct) in [(Route::Direct, true), (Route::Exec, false)] {
        both_ways(|mut scene| {
            scene.options.route = route;
            (0..3).for_each(|shard| scene.write(&format!("ckpt/{shard}"), noise(shard, 4 * MIB)));
            scene.write("small", "x");
            let summary = scene
                .with(&reachable(), &scene.source, |pass| pass.run())
                .unwrap();
            assert_eq!(
                summary.routes,
                Routes {
                    direct,
                    exec: !direct,
                    ..Routes::default()
                }
            );
            scene.assert_equal();
        });
    }
}

#[test]
fn auto_moves_a_large_file_to_direct_in_the_middle() {
    both_ways(|mut scene| {
        scene.write("weights", noise(1, 24 * MIB));
        // Exec is cut long before the file could have crossed it.
        let node = Node::with(
            "node",
            vec![Ipv4Addr::LOCALHOST.into()],
            cut_after(20 * MIB),
            cut_after(20 * MIB),
        );
        scene.options.throttle = Some(nodeferry_sync::Throttle::new(
            (16 * MIB as u64).try_into().unwrap(),
        ));
        assert!(
            scene
                .with(&node, &scene.source, |pass| pass.run())
                .unwrap()
                .routes
                .direct
        );
        scene.assert_equal();
        assert_eq!(
            scene.progress.done_bytes.get(),
            scene.progress.total_bytes.get()
        );
    });
}

#[test]
fn without_an_address_auto_uses_exec_and_direct_says_what_to_do() {
    both_ways(|mut scene| {
        scene.write("weights", noise(1, 2 * MIB));
        scene.options.route = Route::Direct;
        let error = scene.try_sync().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(
            error.to_string().contains("use the route auto or exec"),
            "{error}"
        );
        assert!(!scene.destination.exists());
        scene.options.route = Route::Auto;
        assert_eq!(
            scene.sync().routes,
            Routes {
                exec: true,
                direct: false,
                ..Routes::default()
            }
        );
    });
}

#[test]
fn any_two_machines_can_be_the_ends() {
    let mut scene = Scene::new(Direction::Pull);
    scene.write("a/weights", noise(1, 5 * MIB));
    scene.options.route = Route::Direct;
    let (from, to) = (reachable(), reachable());
    for on_nodes in [true, false] {
        let end = |node: &Node, path| {
            if on_nodes {
                node.at(path)
            } else {
                Location::driver(path)
            }
        };
        let (source, destination) = (&end(&from, &scene.source), &end(&to, &scene.destination));
        let summary = scene
            .pass(|pass| {
                nodeferry_sync::Pass {
                    source,
                    destination,
                    ..pass
                }
                .run()
            })
            .unwrap();
        assert_eq!(
            summary.routes,
            Routes {
                exec: false,
                direct: on_nodes,
                ..Routes::default()
            }
        );
        scene.assert_equal();
        std::fs::remove_dir_all(&scene.destination).unwrap();
    }
}

#[test]
fn the_direct_route_ends_with_the_exec_connection() {
    let mut scene = Scene::new(Direction::Pull);
    scene.write("weights", noise(1, 8 * MIB));
    scene.options.route = Route::Direct;
    scene.options.throttle = Some(nodeferry_sync::Throttle::new(
        (MIB as u64).try_into().unwrap(),
    ));
    let node = reachable();
    thread::scope(|threads| {
        let pass = threads.spawn(|| scene.with(&node, &scene.source, |pass| pass.run()));
        wait_until(|| scene.progress.done_bytes.get() > 0);
        node.go_deaf();
        assert!(pass.join().unwrap().unwrap_err().is_connection_lost());
    });
    assert!(!scene.destination.join("weights").exists());
}

#[test]
fn far_node_is_served_over_several_connections() {
    both_ways(|scene| {
        scene.write("weights", noise(1, 48 * MIB));
        // The first connection is slow enough to count as far, and to leave the others time to start.
        let delay: Tap = Arc::new(|_| {
            thread::sleep(Duration::from_millis(16));
            true
        });
        let mut node = Node::with("far", Vec::new(), Some(delay.clone()), Some(delay));
        let started = Arc::new(AtomicUsize::new(0));
        let count = started.clone();
        node.agent = node.agent.clone().with_stripes(move || {
            count.fetch_add(1, Ordering::Relaxed);
            let (host, agent) = UnixStream::pair().unwrap();
            thread::spawn(move || nodeferry_sync::serve(agent.try_clone().unwrap(), agent, drop));
            Some((Box::new(host.try_clone().unwrap()), Box::new(host)))
        });
        scene.with(&node, &scene.source, |pass| pass.run()).unwrap();
        assert_eq!(started.load(Ordering::Relaxed), 3);
        scene.assert_equal();
    });
}
