//! A watcher misses no change.

use std::fs;
use std::thread;

use nodeferry_sync::{Excludes, Location, RelativePath, Touched, Watcher};

use crate::fixture::*;

fn watching(test: impl Fn(&Scene, &mut Watcher)) {
    for on_node in [true, false] {
        let (scene, node) = (Scene::new(Direction::Pull), Node::start("node"));
        let location = if on_node {
            node.at(&scene.source)
        } else {
            Location::driver(&scene.source)
        };
        let mut watcher = location.watch(&Excludes::new(["*.tmp"]).unwrap()).unwrap();
        assert_eq!(watcher.next().unwrap(), Touched::Everything);
        test(&scene, &mut watcher);
    }
}

/// Returns all that was reported until `path` was.
fn until(watcher: &mut Watcher, path: &str) -> Vec<RelativePath> {
    let (path, mut seen) = (RelativePath::new(path).unwrap(), Vec::<RelativePath>::new());
    while !seen.iter().any(|touched| touched.contains(&path)) {
        let Touched::Paths { paths, .. } = watcher.next().unwrap() else {
            panic!("events were lost")
        };
        seen.extend(paths);
    }
    seen
}

#[test]
fn new_and_moved_folders_are_followed() {
    watching(|scene, watcher| {
        scene.write("a/b/c/log", "x");
        until(watcher, "a/b/c/log");
        fs::rename(scene.source.join("a"), scene.source.join("z")).unwrap();
        until(watcher, "z");
        scene.write("z/b/c/ignored.tmp", "x");
        append(&scene.source.join("z/b/c/log"), "y");
        assert_eq!(until(watcher, "z/b/c/log"), paths(["z/b/c/log"]));
    });
}

#[test]
fn the_folder_may_be_removed_and_made_again() {
    watching(|scene, watcher| {
        fs::remove_dir(&scene.source).unwrap();
        assert_eq!(watcher.next().unwrap(), Touched::Everything);
        scene.write("first", "x");
        assert_eq!(watcher.next().unwrap(), Touched::Everything);
        scene.write("second", "x");
        until(watcher, "second");
    });
}

#[test]
fn a_folder_that_is_missing_from_the_start_is_reported_and_then_found() {
    let scene = Scene::new(Direction::Pull);
    let mut watcher = Location::driver(scene.source.join("later"))
        .watch(&Excludes::default())
        .unwrap();
    assert_eq!(watcher.next().unwrap(), Touched::Everything);
    scene.write("later/first", "x");
    assert_eq!(watcher.next().unwrap(), Touched::Everything);
    scene.write("later/second", "x");
    until(&mut watcher, "second");
}

#[test]
fn the_folder_may_be_replaced_in_one_step() {
    watching(|scene, watcher| {
        let other = scene.source.with_extension("other");
        fs::create_dir(&other).unwrap();
        fs::rename(&other, &scene.source).unwrap();
        assert_eq!(watcher.next().unwrap(), Touched::Everything);
        scene.write("second", "x");
        until(watcher, "second");
    });
}

#[test]
fn an_overflowed_queue_means_everything() {
    let scene = Scene::new(Direction::Pull);
    let mut watcher = Location::driver(&scene.source)
        .watch(&Excludes::default())
        .unwrap();
    watcher.next().unwrap();
    let limit: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    ["a", "b"].iter().for_each(|name| scene.write(name, ""));
    (0..limit).for_each(|event| chmod(&scene.source.join(["a", "b"][event % 2]), 0o644));
    scene.write("lost/log", "x");
    while watcher.next().unwrap() != Touched::Everything {}
    append(&scene.source.join("lost/log"), "y");
    until(&mut watcher, "lost/log");
}

#[test]
fn what_inotify_cannot_watch_is_polled() {
    let scene = Scene::new(Direction::Pull);
    scene.write("log", "x");
    let mut watcher = Location::driver(scene.source.join("log"))
        .watch(&Excludes::default())
        .unwrap();
    watcher.next().unwrap();
    append(&scene.source.join("log"), "y");
    assert_eq!(watcher.next().unwrap(), Touched::Everything);
}

#[test]
fn stopping_ends_a_wait() {
    watching(|_, watcher| {
        let stopper = watcher.stopper();
        thread::spawn(move || stopper.cancel());
        assert!(watcher.next().unwrap_err().is_cancelled());
    });
}
