//! Things change or break in the middle of a pass.

use std::fs;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::thread;

use nodeferry_sync::{ErrorKind, Excludes, Throttle};

use crate::fixture::*;

/// Larger than all the buffers between the ends, so that a tap acts while the file is being read.
const LARGE: usize = 16 * MIB;

#[test]
fn a_large_file_resumes_after_a_lost_connection() {
    both_ways(|scene| {
        scene.write("new/weights", noise(1, LARGE));
        assert!(
            scene
                .sync_tapped(cut_after(12 * MIB))
                .unwrap_err()
                .is_connection_lost()
        );
        assert!(!scene.destination.join("new/weights").exists());
        let resumed = scene.sync();
        assert!(
            (4 * MIB..5 * MIB).contains(&(resumed.data_bytes as usize)),
            "{resumed:?}"
        );
        scene.assert_equal();
    });
}

#[test]
fn a_file_rewritten_between_two_attempts_is_no_mixture() {
    both_ways(|scene| {
        scene.write("weights", noise(1, LARGE));
        scene.sync_tapped(cut_after(8 * MIB)).unwrap_err();
        // Shorter, with a hole where the first attempt left data.
        let file = fs::File::create(scene.source.join("weights")).unwrap();
        file.write_all_at(&noise(2, MIB), 5 * MIB as u64).unwrap();
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn a_partial_file_that_nothing_will_resume_is_removed() {
    both_ways(|scene| {
        scene.write("weights", noise(1, LARGE));
        scene.sync_tapped(cut_after(8 * MIB)).unwrap_err();
        assert!(scene.destination.join(".nodeferry/partial").exists());
        fs::remove_file(scene.source.join("weights")).unwrap();
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn a_file_rewritten_while_it_is_read_is_read_again() {
    both_ways(|scene| {
        scene.write("weights", noise(1, LARGE));
        let file = fs::File::options()
            .write(true)
            .open(scene.source.join("weights"))
            .unwrap();
        scene
            .sync_tapped(once_after(MIB, move || {
                file.write_all_at(&noise(2, LARGE), 0).unwrap()
            }))
            .unwrap();
        scene.assert_equal();
    });
}

#[test]
fn a_log_that_grows_while_it_is_read_arrives_as_a_prefix() {
    both_ways(|scene| {
        scene.write("log", noise(1, LARGE));
        let log = scene.source.join("log");
        scene
            .sync_tapped(once_after(MIB, move || append(&log, "later")))
            .unwrap();
        assert!(fs::read(scene.destination.join("log")).unwrap() == noise(1, LARGE));
        assert_eq!(scene.sync().data_bytes, 5);
        scene.assert_equal();
    });
}

#[test]
fn a_file_that_vanishes_after_the_scan_is_noted() {
    both_ways(|scene| {
        // More large files than relays, so that the last is opened only after the tap has acted.
        (0..4).for_each(|index| scene.write(&format!("{index}"), noise(index, 8 * MIB)));
        scene.write("last", noise(9, 4 * MIB));
        let last = scene.source.join("last");
        let summary = scene
            .sync_tapped(once_after(MIB, move || fs::remove_file(&last).unwrap()))
            .unwrap();
        assert!(
            summary.warnings[0].contains("\"last\" vanished"),
            "{summary:?}"
        );
        scene.assert_equal();
    });
}

#[test]
fn a_missing_source_is_an_error_that_creates_nothing() {
    both_ways(|scene| {
        fs::remove_dir(&scene.source).unwrap();
        let error = scene.try_sync().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::SourceMissing);
        assert!(
            error.to_string().contains("source does not exist"),
            "{error}"
        );
        assert!(!scene.destination.exists());
    });
}

#[test]
fn a_folder_and_a_file_do_not_replace_each_other_at_the_top() {
    both_ways(|mut scene| {
        scene.write("file", "new");
        write(&scene.destination, "precious");
        assert!(
            scene
                .try_sync()
                .unwrap_err()
                .to_string()
                .contains("is a folder, but")
        );
        assert_eq!(fs::read_to_string(&scene.destination).unwrap(), "precious");
        (scene.source, scene.destination) = (scene.destination, scene.source);
        assert!(
            scene
                .try_sync()
                .unwrap_err()
                .to_string()
                .contains("is a file, but")
        );
        assert_eq!(scene.copy_of("file").as_deref(), Some("new"));
    });
}

#[test]
fn one_folder_on_shared_storage_is_detected() {
    both_ways(|mut scene| {
        scene.write("log", "x");
        (scene.destination, scene.options.delete) = (scene.source.clone(), true);
        let before = snapshot(&scene.source);
        assert!(scene.sync().warnings[0].contains("are the same"));
        assert_eq!(snapshot(&scene.source), before);
    });
}

#[test]
fn a_source_inside_its_destination_is_not_deleted() {
    both_ways(|mut scene| {
        scene.write("log", "x");
        (scene.destination, scene.options.delete) = (scene.folder.path().into(), true);
        assert!(
            scene
                .try_sync()
                .unwrap_err()
                .to_string()
                .contains("lies inside")
        );
        assert_eq!(names(&scene.source), ["log"]);
    });
}

#[test]
fn a_destination_inside_its_source_must_be_excluded() {
    both_ways(|mut scene| {
        scene.write("backup/old", "x");
        scene.destination = scene.source.join("backup");
        assert!(
            scene
                .try_sync()
                .unwrap_err()
                .to_string()
                .contains("exclude it")
        );
        scene.options.excludes = Excludes::new(["/backup"]).unwrap();
        scene.write("log", "x");
        assert_eq!(scene.sync().files, 1);
    });
}

#[test]
fn cancelling_a_throttled_pass_keeps_the_old_file() {
    both_ways(|mut scene| {
        scene.write("file", "old");
        scene.sync();
        scene.write("file", noise(1, 2 * MIB));
        (scene.options.throttle, scene.progress) =
            (Some(Throttle::new(NonZeroU64::MIN)), Default::default());
        thread::scope(|threads| {
            let pass = threads.spawn(|| scene.try_sync());
            wait_until(|| scene.progress.done_bytes.get() > 0);
            scene.cancel.cancel();
            assert!(pass.join().unwrap().unwrap_err().is_cancelled());
        });
        assert_eq!(
            (names(&scene.destination), scene.copy_of("file")),
            (vec!["file".into()], Some("old".into()))
        );
    });
}

#[test]
fn passes_that_overlap_on_a_growing_log_leave_true_prefixes() {
    both_ways(|scene| {
        let (whole, log) = (noise(1, 40_000), scene.source.join("folder/log"));
        write(&log, "");
        let node = Node::start("node");
        thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| {
                    while fs::metadata(&log).unwrap().len() < whole.len() as u64 {
                        scene.with(&node, &scene.source, |pass| pass.run()).unwrap();
                        assert!(
                            whole.starts_with(
                                &fs::read(scene.destination.join("folder/log")).unwrap()
                            )
                        );
                    }
                });
            }
            for line in whole.chunks(1000) {
                let passes = scene.progress.done_files.get();
                append(&log, line);
                wait_until(|| {
                    scene.progress.done_files.get() > passes
                        || line.as_ptr_range().end == whole.as_ptr_range().end
                });
            }
        });
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn a_source_that_is_moved_away_in_mid_pass_is_an_error() {
    both_ways(|scene| {
        (0..5).for_each(|index| scene.write(&format!("{index}"), noise(index, 8 * MIB)));
        let (source, elsewhere) = (scene.source.clone(), scene.folder.path().join("elsewhere"));
        let error = scene
            .sync_tapped(once_after(MIB, move || {
                fs::rename(&source, &elsewhere).unwrap()
            }))
            .unwrap_err();
        assert!(
            error.to_string().contains("source: No such file"),
            "{error}"
        );
    });
}

#[test]
fn a_private_folder_is_private_from_its_first_byte() {
    both_ways(|scene| {
        scene.write("secret", noise(1, MIB));
        chmod(&scene.source, 0o700);
        scene.sync_tapped(cut_after(MIB / 2)).unwrap_err();
        assert_eq!(
            fs::metadata(&scene.destination).unwrap().permissions(),
            fs::metadata(&scene.source).unwrap().permissions()
        );
    });
}
