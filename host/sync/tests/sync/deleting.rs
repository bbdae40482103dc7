//! `delete` and pruning remove only what they should.

use std::fs;

use nodeferry_sync::{ErrorKind, Side};

use crate::fixture::*;

fn synced(mut scene: Scene) -> Scene {
    ["keep", "ckpt_1/weights", "ckpt_1/deep/state"]
        .iter()
        .for_each(|path| scene.write(path, path));
    scene.sync();
    scene.options.delete = true;
    scene
}

#[test]
fn nothing_is_deleted_unasked() {
    both_ways(|scene| {
        let mut scene = synced(scene);
        scene.options.delete = false;
        fs::remove_dir_all(scene.source.join("ckpt_1")).unwrap();
        assert_eq!(scene.sync().deleted, 0);
        assert_eq!(names(&scene.destination).len(), 5);
        scene.options.delete = true;
        assert_eq!(scene.sync().deleted, 4);
        scene.assert_equal();
    });
}

#[test]
fn a_missing_or_empty_source_deletes_nothing() {
    both_ways(|scene| {
        let scene = synced(scene);
        let before = snapshot(&scene.destination);
        fs::remove_dir_all(&scene.source).unwrap();
        assert_eq!(
            scene.try_sync().unwrap_err().kind(),
            ErrorKind::SourceMissing
        );
        fs::create_dir(&scene.source).unwrap();
        assert!(scene.sync().warnings[0].contains("is empty"));
        assert_eq!(snapshot(&scene.destination), before);
    });
}

#[test]
fn an_unreadable_folder_or_file_deletes_nothing_and_stops_nothing_else() {
    unprivileged(|| {
        for unreadable in ["ckpt_1", "ckpt_1/weights"] {
            both_ways(|scene| {
                let scene = synced(scene);
                fs::rename(scene.source.join("keep"), scene.source.join("renamed")).unwrap();
                chmod(&scene.source.join(unreadable), 0);
                let error = scene.try_sync().unwrap_err();
                assert!(
                    error
                        .to_string()
                        .contains(&format!("{unreadable}: Permission denied")),
                    "{error}"
                );
                assert_eq!(
                    (
                        error.partial().unwrap().files,
                        error.partial().unwrap().deleted
                    ),
                    (1, 0)
                );
                [&scene.source, &scene.destination]
                    .iter()
                    .for_each(|root| chmod(&root.join(unreadable), 0o755));
                assert_eq!(names(&scene.destination).len(), 6);
            });
        }
    });
}

#[test]
fn a_pruned_copy_is_fetched_again_only_when_it_changes() {
    both_ways(|scene| {
        let scene = synced(scene);
        assert_eq!(
            scene
                .pass(|pass| pass.prune(Side::Destination, &paths(["ckpt_1"])))
                .unwrap()
                .deleted,
            4
        );
        assert_eq!((scene.outstanding(), scene.sync().files), (vec![], 0));
        assert_eq!(names(&scene.destination), ["keep"]);
        scene.write("ckpt_1/weights", "retrained");
        scene.sync();
        assert_eq!(
            names(&scene.destination),
            ["ckpt_1", "ckpt_1/weights", "keep"]
        );
    });
}

#[test]
fn pruning_spares_what_the_user_put_there() {
    both_ways(|scene| {
        let scene = synced(scene);
        write(&scene.destination.join("ckpt_1/notes"), "mine");
        let summary = scene
            .pass(|pass| pass.prune(Side::Destination, &paths(["ckpt_1"])))
            .unwrap();
        assert!(summary.warnings[0].contains("kept part of \"ckpt_1\""));
        assert_eq!(
            names(&scene.destination),
            ["ckpt_1", "ckpt_1/notes", "keep"]
        );
    });
}

#[test]
fn the_source_is_pruned_only_of_what_is_verified_and_delete_keeps_the_copy() {
    both_ways(|scene| {
        let scene = synced(scene);
        let prune = || {
            scene
                .pass(|pass| pass.prune(Side::Source, &paths(["ckpt_1"])))
                .unwrap()
        };
        rewrite_unnoticed(&scene.destination.join("ckpt_1/weights"), "ckpt_1/WEIGHTS");
        assert!(prune().warnings[0].contains("did not prune"));
        assert_eq!(names(&scene.source).len(), 5);

        rewrite_unnoticed(&scene.destination.join("ckpt_1/weights"), "ckpt_1/weights");
        assert_eq!(prune().deleted, 4);
        assert_eq!(
            (names(&scene.source), scene.sync().deleted),
            (vec!["keep".into()], 0)
        );
        assert_eq!(names(&scene.destination).len(), 5);
    });
}

#[test]
fn on_shared_storage_the_only_copy_is_never_pruned() {
    both_ways(|mut scene| {
        scene.write("ckpt_1/weights", "x");
        scene.destination = scene.source.clone();
        scene.sync();
        for side in [Side::Source, Side::Destination] {
            assert_eq!(
                scene
                    .pass(|pass| pass.prune(side, &paths(["ckpt_1"])))
                    .unwrap()
                    .deleted,
                0
            );
        }
        assert_eq!(names(&scene.source), ["ckpt_1", "ckpt_1/weights"]);
    });
}

#[test]
fn the_old_checkpoint_stays_until_one_that_was_renamed_in_mid_pass_has_arrived() {
    both_ways(|scene| {
        let scene = synced(scene);
        fs::remove_dir_all(scene.source.join("ckpt_1")).unwrap();
        (0..5).for_each(|shard| scene.write(&format!("ckpt_2.tmp/{shard}"), noise(shard, 8 * MIB)));
        let (from, to) = (scene.source.join("ckpt_2.tmp"), scene.source.join("ckpt_2"));
        scene
            .sync_tapped(once_after(MIB, move || fs::rename(&from, &to).unwrap()))
            .unwrap();
        scene.assert_equal();
    });
}

#[test]
fn a_folder_of_the_users_that_is_in_a_links_way_is_kept() {
    both_ways(|scene| {
        std::os::unix::fs::symlink("/mnt/data", scene.source.join("data")).unwrap();
        for kept_as in ["data", "data.~1~"] {
            write(&scene.destination.join("data/precious"), kept_as);
            assert!(scene.sync().warnings[0].contains("what was there is in .nodeferry/replaced/"));
            assert_eq!(
                scene
                    .copy_of(&format!(".nodeferry/replaced/{kept_as}/precious"))
                    .as_deref(),
                Some(kept_as)
            );
            assert!(scene.destination.join("data").is_symlink());
            fs::remove_file(scene.destination.join("data")).unwrap();
        }
    });
}

#[test]
fn a_dry_run_fails_on_an_unreadable_folder_as_the_run_would() {
    unprivileged(|| {
        let scene = synced(Scene::new(Direction::Pull));
        chmod(&scene.source.join("ckpt_1"), 0);
        assert_eq!(
            scene.pass(|pass| pass.dry_run()).unwrap_err().kind(),
            ErrorKind::Incomplete
        );
        chmod(&scene.source.join("ckpt_1"), 0o755);
    });
}

#[test]
fn pass_beside_a_prune_does_not_undo_it() {
    both_ways(|scene| {
        let scene = synced(scene);
        let prune = || {
            scene
                .pass(|pass| pass.prune(Side::Destination, &paths(["ckpt_1"])))
                .unwrap()
        };
        // Second names bring the copies back as they were, as a scan would find them in mid-prune.
        let link = |from: &std::path::Path, to: &std::path::Path| {
            assert!(
                std::process::Command::new("cp")
                    .arg("-al")
                    .args([from, to])
                    .status()
                    .unwrap()
                    .success()
            );
        };
        let spare = scene.destination.with_file_name("spare");
        link(&scene.destination.join("ckpt_1"), &spare);
        prune();
        link(&spare, &scene.destination.join("ckpt_1"));
        assert_eq!(scene.sync().files, 0);
        fs::remove_dir_all(scene.destination.join("ckpt_1")).unwrap();
        assert_eq!((scene.outstanding(), scene.sync().files), (vec![], 0));

        // A prune that was killed there is finished by the next.
        link(&spare, &scene.destination.join("ckpt_1"));
        assert_eq!(prune().deleted, 4);
        assert_eq!(names(&scene.destination), ["keep"]);
    });
}
