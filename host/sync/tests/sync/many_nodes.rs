//! Several nodes feed one folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::thread;

use nodeferry_sync::Summary;

use crate::fixture::*;

struct Cluster(Scene);

impl Cluster {
    fn of(living: &[&str]) -> Self {
        let mut cluster = Self(Scene::new(Direction::Pull));
        cluster.keep(living);
        cluster
    }

    fn keep(&mut self, living: &[&str]) {
        self.0.options.peers = Some(living.iter().map(|name| identity(name)).collect());
    }

    fn on(&self, node: &str, path: &str) -> PathBuf {
        self.0.source.join(node).join(path)
    }

    fn pull(&self, node: &str) -> Summary {
        self.0
            .with(&Node::start(node), &self.0.source.join(node), |pass| {
                pass.run()
            })
            .unwrap()
    }

    fn has(&self, path: &str) -> String {
        self.0
            .copy_of(path)
            .unwrap_or_else(|| panic!("no {path} among {:?}", names(&self.0.destination)))
    }
}

#[test]
fn a_differing_version_goes_to_conflicts_and_follows_its_node() {
    let cluster = Cluster::of(&["a", "b"]);
    ["a", "b"]
        .iter()
        .for_each(|node| write(&cluster.on(node, "run/log"), node));
    cluster.pull("a");
    assert!(cluster.pull("b").warnings[0].contains("conflict: \"run/log\" belongs to a"));
    append(&cluster.on("b", "run/log"), "2");
    assert_eq!(cluster.pull("b").warnings, [""; 0]);
    assert_eq!(cluster.pull("a").files, 0);
    assert_eq!(
        [
            cluster.has("run/log"),
            cluster.has(".nodeferry/conflicts/b/run/log")
        ],
        ["a", "b2"]
    );
}

#[test]
fn equal_files_are_no_conflict_until_one_changes() {
    let cluster = Cluster::of(&["a", "b"]);
    ["a", "b"]
        .iter()
        .for_each(|node| write(&cluster.on(node, "params"), "same"));
    assert_eq!(cluster.pull("a").files, 1);
    assert_eq!(
        Summary {
            incarnation: None,
            ..cluster.pull("b")
        },
        Summary::default()
    );
    assert_eq!(names(&cluster.0.destination), ["params"]);
    write(&cluster.on("a", "params"), "changed");
    cluster.pull("a");
    cluster.pull("b");
    assert_eq!(
        [
            cluster.has("params"),
            cluster.has(".nodeferry/conflicts/b/params")
        ],
        ["changed", "same"]
    );
}

#[test]
fn the_next_writer_takes_a_dead_nodes_path_and_its_version_is_kept() {
    let mut cluster = Cluster::of(&["a"]);
    write(&cluster.on("a", "log"), "first");
    cluster.pull("a");
    cluster.keep(&["b"]);
    write(&cluster.on("b", "log"), "first, resumed");
    assert!(cluster.pull("b").warnings[0].contains("the version of a, which is gone"));
    assert_eq!(
        [
            cluster.has("log"),
            cluster.has(".nodeferry/conflicts/a/log")
        ],
        ["first, resumed", "first"]
    );
    append(&cluster.on("b", "log"), "!");
    assert_eq!(cluster.pull("b").warnings, [""; 0]);
    assert_eq!(cluster.has(".nodeferry/conflicts/a/log"), "first");
}

#[test]
fn one_nodes_link_or_file_never_displaces_anothers_folder() {
    for order in [["a", "b"], ["b", "a"]] {
        let cluster = Cluster::of(&["a", "b"]);
        write(&cluster.on("a", "x/deep/result"), "a");
        fs::create_dir(cluster.on("b", "")).unwrap();
        symlink(cluster.0.folder.path(), cluster.on("b", "x")).unwrap();
        order
            .iter()
            .chain(&order)
            .for_each(|node| drop(cluster.pull(node)));
        let (folder, link) = if order[0] == "a" {
            ("", ".nodeferry/conflicts/b/")
        } else {
            (".nodeferry/conflicts/a/", "")
        };
        assert_eq!(cluster.has(&format!("{folder}x/deep/result")), "a");
        assert!(cluster.0.destination.join(format!("{link}x")).is_symlink());
        assert!(!cluster.0.folder.path().join("deep").exists());
    }
}

#[test]
fn delete_removes_only_what_the_node_itself_brought() {
    let mut cluster = Cluster::of(&["a", "b", "gone"]);
    cluster.0.options.delete = true;
    for node in ["a", "b", "gone"] {
        write(&cluster.on(node, &format!("shared/{node}")), "x");
        cluster.pull(node);
    }
    write(&cluster.0.destination.join("users-own"), "x");
    cluster.keep(&["a", "b"]);
    fs::remove_dir_all(cluster.on("a", "shared")).unwrap();
    write(&cluster.on("a", "other"), "x");
    assert_eq!(
        (cluster.pull("a").deleted, cluster.pull("b").deleted),
        (1, 0)
    );
    let expected = ["other", "shared", "shared/b", "shared/gone", "users-own"];
    assert_eq!(names(&cluster.0.destination), expected);

    fs::remove_dir_all(cluster.0.folder.path().join("ledgers")).unwrap();
    fs::rename(cluster.on("b", "shared/b"), cluster.on("b", "other")).unwrap();
    assert_eq!(cluster.pull("b").deleted, 0);
}

#[test]
fn delete_from_one_named_node_spares_another_nodes_files() {
    let mut cluster = Cluster::of(&[]);
    (cluster.0.options.peers, cluster.0.options.delete) = (None, true);
    ["a", "b"]
        .iter()
        .for_each(|node| write(&cluster.on(node, node), "x"));
    cluster.pull("a");
    write(&cluster.0.destination.join("stray"), "x");
    assert!(cluster.pull("b").warnings[0].contains("came from another node"));
    assert_eq!(names(&cluster.0.destination), ["a", "b"]);
}

#[test]
fn nodes_that_arrive_together_lose_nothing() {
    let nodes = ["a", "b", "c", "d", "e", "f"];
    for group in [false, true] {
        let mut cluster = Cluster::of(&nodes);
        cluster.0.scope.groups = if group { paths(["run"]) } else { vec![] };
        for node in nodes {
            write(&cluster.on(node, &format!("run/shards/{node}")), node);
            write(&cluster.on(node, "run/params"), "same");
            write(&cluster.on(node, "run/host"), node);
        }
        thread::scope(|threads| {
            nodes
                .iter()
                .for_each(|node| drop(threads.spawn(|| cluster.pull(node))))
        });
        for node in nodes {
            assert_eq!(cluster.has(&format!("run/shards/{node}")), node);
            let conflicts = names(
                &cluster
                    .0
                    .destination
                    .join(".nodeferry/conflicts")
                    .join(node),
            );
            if cluster.has("run/host") == node {
                assert_eq!(conflicts, [""; 0]);
            } else {
                assert_eq!(conflicts, ["run", "run/host"]);
                assert_eq!(
                    cluster.has(&format!(".nodeferry/conflicts/{node}/run/host")),
                    node
                );
            }
        }
    }
}

#[test]
fn a_version_that_the_ledger_has_forgotten_is_kept() {
    let cluster = Cluster::of(&["b"]);
    ["same", "differs"]
        .iter()
        .for_each(|name| write(&cluster.0.destination.join(name), "old"));
    write(&cluster.on("b", "same"), "old");
    write(&cluster.on("b", "differs"), "new");
    cluster.pull("b");
    assert_eq!(
        [
            cluster.has("differs"),
            cluster.has(".nodeferry/replaced/differs")
        ],
        ["new", "old"]
    );
    assert_eq!(
        names(&cluster.0.destination.join(".nodeferry/replaced")),
        ["differs"]
    );
}

#[test]
fn delete_spares_a_file_that_a_dead_node_also_had() {
    let mut cluster = Cluster::of(&["a", "b"]);
    cluster.0.options.delete = true;
    for node in ["a", "b"] {
        write(&cluster.on(node, "params"), "same");
        cluster.pull(node);
    }
    cluster.keep(&["a"]);
    fs::rename(cluster.on("a", "params"), cluster.on("a", "other")).unwrap();
    assert_eq!(
        (cluster.pull("a").deleted, cluster.pull("a").deleted),
        (0, 0)
    );
    assert_eq!(cluster.has("params"), "same");
}

#[test]
fn a_link_in_the_conflicts_folder_is_not_written_through() {
    let mut cluster = Cluster::of(&["a", "b"]);
    let precious = cluster.0.folder.path().join("precious");
    write(&precious, "mine");
    cluster.0.destination.push("latest");
    let pull = |node: &str| {
        cluster
            .0
            .with(&Node::start(node), &cluster.on(node, "latest"), |pass| {
                let (source, destination) = (
                    &pass.source.clone().unfollowed(),
                    &pass.destination.clone().unfollowed(),
                );
                nodeferry_sync::Pass {
                    source,
                    destination,
                    ..pass
                }
                .run()
                .unwrap()
            })
    };
    write(&cluster.on("a", "latest"), "a");
    pull("a");
    fs::create_dir(cluster.on("b", "")).unwrap();
    symlink(&precious, cluster.on("b", "latest")).unwrap();
    pull("b");
    fs::remove_file(cluster.on("b", "latest")).unwrap();
    write(&cluster.on("b", "latest"), "evil");
    assert_eq!(pull("b").files, 1);
    assert_eq!(fs::read_to_string(precious).unwrap(), "mine");
}
