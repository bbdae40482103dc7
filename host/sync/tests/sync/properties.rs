//! Seeded properties over random trees, edits and cuts.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::fixture::*;

#[derive(Clone, Debug)]
enum Edit {
    Write(u8, usize),
    Append(u8, usize),
    Overwrite(u8, usize),
    Resize(usize),
    Chmod(u32),
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
    MoveTo(PathBuf),
    Remove,
}

/// Few names, so that edits collide.
fn any_path() -> impl Strategy<Value = PathBuf> {
    vec(prop::sample::select(vec!["a", "a.b", "c"]), 1..4).prop_map(PathBuf::from_iter)
}

fn any_size() -> impl Strategy<Value = usize> {
    prop_oneof![30 => 0..200_usize, 6 => (256 << 10) - 1..(256 << 10) + 2_usize, 3 => 0..MIB, 1 => Just(4 * MIB + 1)]
}

fn any_edits() -> impl Strategy<Value = Vec<(PathBuf, Edit)>> {
    let edit = prop_oneof![
        6 => (any::<u8>(), any_size()).prop_map(|(seed, size)| Edit::Write(seed, size)),
        3 => (any::<u8>(), any_size()).prop_map(|(seed, size)| Edit::Append(seed, size)),
        2 => (any::<u8>(), any_size()).prop_map(|(seed, offset)| Edit::Overwrite(seed, offset)),
        1 => any_size().prop_map(Edit::Resize),
        1 => prop::sample::select(vec![0o700, 0o755]).prop_map(Edit::Chmod),
        1 => Just(Edit::Folder),
        1 => any_path().prop_map(Edit::Symlink),
        2 => any_path().prop_map(Edit::HardLink),
        2 => any_path().prop_map(Edit::MoveTo),
        2 => Just(Edit::Remove),
    ];
    vec((any_path(), edit), 1..20)
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

/// Makes real folders down to the parent of `path`.
fn reach(root: &Path, path: &Path) -> PathBuf {
    let mut folder = root.to_owned();
    for name in path.parent().unwrap() {
        folder.push(name);
        if !fs::symlink_metadata(&folder).is_ok_and(|found| found.is_dir()) {
            remove(&folder);
            fs::create_dir(&folder).unwrap();
        }
    }
    root.join(path)
}

fn apply(root: &Path, edits: &[(PathBuf, Edit)]) {
    write(&root.join("never-empty"), "");
    for (path, edit) in edits {
        let path = reach(root, path);
        let file = || {
            if path.is_symlink() || path.is_dir() {
                remove(&path);
            }
            fs::File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)
                .unwrap()
        };
        // An edit that makes no sense for what is there changes nothing.
        let _ = match edit {
            Edit::Write(seed, size) => file()
                .set_len(0)
                .and_then(|()| file().write_all_at(&noise(*seed, *size), 0)),
            Edit::Append(seed, size) => {
                file().write_all_at(&noise(*seed, *size), file().metadata().unwrap().len())
            }
            Edit::Overwrite(seed, offset) => file().write_all_at(&noise(*seed, 3), *offset as u64),
            Edit::Resize(size) => file().set_len(*size as u64),
            Edit::Chmod(mode) => {
                fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(*mode))
            }
            Edit::Folder => fs::create_dir(&path),
            Edit::Symlink(target) => fs::remove_file(&path)
                .or(Ok(()))
                .and_then(|()| symlink(target, &path)),
            Edit::HardLink(other) => fs::hard_link(&path, reach(root, other)),
            Edit::MoveTo(other) => fs::rename(&path, reach(root, other)),
            Edit::Remove => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
        };
    }
}

fn files(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let is_file = |path: &PathBuf| {
        !path.starts_with(".nodeferry") && root.join(path).symlink_metadata().unwrap().is_file()
    };
    snapshot(root)
        .into_keys()
        .filter(is_file)
        .map(|path| (path.clone(), fs::read(root.join(path)).unwrap()))
        .collect()
}

fn scene(push: bool, group: bool) -> Scene {
    let mut scene = Scene::new(if push {
        Direction::Push
    } else {
        Direction::Pull
    });
    scene.options.delete = true;
    scene.scope.groups = if group { paths(["a"]) } else { vec![] };
    scene
}

/// Syncs `before`, edits it with `after`, and syncs again with the stream cut where `cut` says.
fn cut_and_finish(
    make: impl Fn() -> Scene,
    before: impl Fn(&Path),
    after: impl Fn(&Path),
    cuts: impl FnOnce(usize) -> Vec<usize>,
) {
    let prepare = || {
        let scene = make();
        before(&scene.source);
        scene.sync();
        after(&scene.source);
        scene
    };
    let length = Arc::new(AtomicUsize::new(0));
    let counter = length.clone();
    prepare()
        .sync_tapped(Some(Arc::new(move |passed| {
            counter.fetch_max(passed, Ordering::Relaxed) < usize::MAX
        })))
        .unwrap();

    for cut in cuts(length.load(Ordering::Relaxed)) {
        let scene = prepare();
        let (old, new) = (files(&scene.destination), files(&scene.source));
        match scene.sync_tapped(cut_after(cut)) {
            Ok(_) => scene.assert_equal(),
            Err(error) => assert!(error.is_connection_lost(), "cut at {cut}: {error}"),
        }
        let found = files(&scene.destination);
        for (path, content) in &found {
            assert!(
                old.get(path) == Some(content) || new.get(path) == Some(content),
                "cut at {cut}: {path:?} is torn"
            );
        }
        assert!(
            old.keys()
                .all(|path| found.contains_key(path) || !new.contains_key(path)),
            "cut at {cut}: a file is lost"
        );
        scene.sync();
        scene.assert_equal();
    }
}

#[test]
fn a_small_pass_survives_a_cut_in_each_of_its_packets() {
    let before = |root: &Path| {
        ["log", "model"]
            .iter()
            .for_each(|name| write(&root.join(name), "old"))
    };
    let after = |root: &Path| {
        append(&root.join("log"), "more");
        write(&root.join("model"), "new!");
        write(&root.join("d/f"), "x");
    };
    for push in [false, true] {
        cut_and_finish(
            || scene(push, false),
            before,
            after,
            |length| (0..length).step_by(9).collect(),
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_edits_then_a_pass_give_an_equal_tree(push: bool, group: bool, rounds in vec((any_edits(), any::<bool>()), 1..5)) {
        let scene = scene(push, group);
        for (edits, at_destination) in rounds {
            apply(&scene.source, &[]);
            apply(if at_destination { &scene.destination } else { &scene.source }, &edits);
            scene.sync();
            scene.assert_equal();
            prop_assert_eq!(scene.outstanding(), Vec::<String>::new());
            prop_assert_eq!(scene.sync().data_bytes, 0);
        }
    }

    #[test]
    fn a_cut_anywhere_tears_no_file_and_the_next_pass_finishes(
        push: bool, group: bool, before in any_edits(), after in any_edits(), cut: prop::sample::Index,
    ) {
        cut_and_finish(|| scene(push, group), |root| apply(root, &before), |root| apply(root, &after), |length| vec![cut.index(length)]);
    }
}
