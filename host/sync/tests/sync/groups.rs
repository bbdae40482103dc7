//! A held folder stays away, and a finished one appears all at once.

use std::fs;

use nodeferry_sync::{Holds, Side, Throttle};

use crate::fixture::*;

fn holding(mut scene: Scene) -> Scene {
    scene.scope.holds = Holds::new([("ckpt_*".to_owned(), vec!["DONE".to_owned()])]).unwrap();
    scene.write("trial/log", "x");
    scene.write("trial/ckpt_1/a", "a");
    scene
}

#[test]
fn a_held_folder_moves_once_it_has_its_marker_or_is_named() {
    both_ways(|scene| {
        let mut scene = holding(scene);
        scene.write("trial/ckpt_2/a", "a");
        assert_eq!(scene.sync().held, paths(["trial/ckpt_1", "trial/ckpt_2"]));
        assert_eq!(names(&scene.destination), ["trial", "trial/log"]);

        scene.write("trial/ckpt_1/DONE", "");
        scene.scope.paths = Some(paths(["trial/ckpt_1/DONE", "trial/ckpt_2/a"]));
        assert_eq!(scene.sync().groups, paths(["trial/ckpt_1"]));
        assert_eq!(
            (
                scene.copy_of("trial/ckpt_1/a").is_some(),
                scene.copy_of("trial/ckpt_2/a")
            ),
            (true, None)
        );

        scene.scope.groups = paths(["trial/ckpt_2"]);
        scene.sync();
        scene.assert_equal();
        (scene.scope.groups, scene.scope.paths) = (vec![], None);
        assert_eq!(scene.sync().held, []);
    });
}

#[test]
fn a_flush_salvages_a_held_folder_until_it_is_finished() {
    both_ways(|scene| {
        let mut scene = holding(scene);
        scene.scope.copies_incomplete = true;
        scene.sync();
        assert_eq!(
            scene
                .copy_of(".nodeferry/incomplete/trial/ckpt_1/a")
                .as_deref(),
            Some("a")
        );
        assert!(!scene.destination.join("trial/ckpt_1").exists());
        scene.write("trial/ckpt_1/DONE", "");
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn a_group_that_is_cut_off_stays_as_it_was_and_resumes() {
    both_ways(|scene| {
        let scene = holding(scene);
        scene.write("trial/ckpt_1/DONE", "");
        scene.sync();
        let before = snapshot(&scene.destination.join("trial"));
        scene.write("trial/ckpt_1/a", "a, appended");
        (0..2).for_each(|shard| {
            scene.write(
                &format!("trial/ckpt_1/shard-{shard}"),
                noise(shard, (4 + 12 * shard as usize) * MIB),
            )
        });
        scene.sync_tapped(cut_after(16 * MIB)).unwrap_err();
        assert_eq!(snapshot(&scene.destination.join("trial")), before);
        assert!(scene.sync().data_bytes < 5 * MIB as u64);
        scene.assert_equal();
    });
}

#[test]
fn a_relay_that_finds_the_connection_cut_does_not_discard_what_another_has_received() {
    let mut scene = Scene::new(Direction::Pull);
    scene.write("a", noise(1, 4 * MIB));
    scene.write("b", noise(2, 16 * MIB));
    // The writing is slower than the link, so each relay has a backlog at the cut, and `a` runs out first.
    scene.options.throttle = std::num::NonZeroU64::new(8 * MIB as u64).map(Throttle::new);
    scene.write("c", noise(3, 16 * MIB));
    scene.sync_tapped(cut_after(13 * MIB)).unwrap_err();
    scene.options.throttle = None;
    let again = scene.sync().data_bytes;
    assert!(again < (36 - 13 + 1) * MIB as u64, "{again}");
}

#[test]
fn a_group_that_changes_while_it_is_copied_arrives_as_its_last_version() {
    both_ways(|mut scene| {
        scene.scope.groups = paths(["ckpt"]);
        scene.write("ckpt/weights", noise(1, 16 * MIB));
        let late = scene.source.join("ckpt/late");
        scene
            .sync_tapped(once_after(MIB, move || write(&late, "x")))
            .unwrap();
        scene.assert_equal();
    });
}

#[test]
fn a_changed_group_keeps_its_other_files_and_drops_the_deleted() {
    both_ways(|mut scene| {
        (scene.scope.groups, scene.options.delete) = (paths(["ckpt"]), true);
        ["ckpt/same/deep", "ckpt/changes", "ckpt/goes/deep"]
            .iter()
            .for_each(|path| scene.write(path, "x"));
        scene.sync();
        let folder = inode(&scene.destination.join("ckpt"));
        scene.sync();
        assert_eq!(inode(&scene.destination.join("ckpt")), folder);

        scene.write("ckpt/changes", "y");
        fs::remove_dir_all(scene.source.join("ckpt/goes")).unwrap();
        assert_eq!(scene.sync().data_bytes, 1);
        scene.assert_equal();
    });
}

#[test]
fn a_pruned_group_comes_back_whole_or_not_at_all() {
    both_ways(|scene| {
        let scene = holding(scene);
        scene.write("trial/ckpt_1/DONE", "");
        scene.sync();
        scene
            .pass(|pass| pass.prune(Side::Destination, &paths(["trial/ckpt_1"])))
            .unwrap();
        assert_eq!(scene.sync().groups, []);
        assert_eq!(names(&scene.destination), ["trial", "trial/log"]);
        scene.write("trial/ckpt_1/b", "b");
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn a_group_with_an_unreadable_part_does_not_appear() {
    unprivileged(|| {
        for unreadable in ["trial/ckpt_1/a", "trial/ckpt_1/inner"] {
            both_ways(|scene| {
                let scene = holding(scene);
                [
                    "trial/ckpt_1/DONE",
                    "trial/ckpt_1/inner/b",
                    "trial/ckpt_2/DONE",
                ]
                .iter()
                .for_each(|path| scene.write(path, ""));
                chmod(&scene.source.join(unreadable), 0);
                assert_eq!(
                    scene.try_sync().unwrap_err().partial().unwrap().groups,
                    paths(["trial/ckpt_2"])
                );
                assert!(!scene.destination.join("trial/ckpt_1").exists());
                chmod(&scene.source.join(unreadable), 0o755);
            });
        }
    });
}
