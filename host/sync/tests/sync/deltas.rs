//! A pass finds every change, and sends no more than it must.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use crate::fixture::*;

#[test]
fn a_second_pass_sends_nothing_even_without_its_ledger() {
    both_ways(|scene| {
        scene.write("a/small", "x");
        scene.write("large", noise(1, 5 * MIB));
        scene.sync();
        for _ in 0..2 {
            let summary = scene.sync();
            assert_eq!((summary.files, summary.data_bytes), (0, 0));
            fs::remove_dir_all(scene.folder.path().join("ledgers")).unwrap();
        }
        scene.assert_equal();
    });
}

#[test]
fn settled_files_are_skipped_unread_until_their_stamps_change() {
    both_ways(|scene| {
        scene.write("loss", "0.91");
        set_modified(
            &scene.source.join("loss"),
            UNIX_EPOCH + Duration::from_secs(106 * 365 * 86_400),
        );
        settle(&scene.source);
        assert_eq!(scene.sync().files, 1);
        assert_eq!(scene.sync().wire_bytes, 0);
        rewrite_unnoticed(&scene.source.join("loss"), "0.92");
        assert_eq!(scene.sync().files, 1);
        scene.assert_equal();
    });
}

/// A write through a mapping that is already dirty moves no time at all, as within one clock tick.
#[test]
#[allow(unsafe_code)]
fn a_change_that_leaves_the_stamp_alone_is_found_in_a_fresh_file() {
    unsafe extern "C" {
        fn mmap(
            address: *mut u8,
            length: usize,
            protection: i32,
            flags: i32,
            file: i32,
            offset: i64,
        ) -> *mut u8;
    }
    both_ways(|scene| {
        scene.write("loss", "0.90");
        let file = fs::File::options()
            .read(true)
            .write(true)
            .open(scene.source.join("loss"))
            .unwrap();
        let status = || nodeferry_sync::Status::of(&file).unwrap();
        // SAFETY: a shared, writable mapping of an open file, of which only the first bytes are used.
        let last_digit = unsafe {
            mmap(
                std::ptr::null_mut(),
                4,
                3,
                1,
                std::os::fd::AsRawFd::as_raw_fd(&file),
                0,
            )
            .add(3)
        };
        // On a stalled machine the file may settle, or be written back, first. Then try again.
        let forced = (0..20).any(|_| {
            fs::write(scene.source.join("loss"), "0.90").unwrap();
            // SAFETY: as above.
            unsafe { last_digit.write_volatile(b'1') };
            let before = status();
            scene.sync();
            // SAFETY: as above.
            unsafe { last_digit.write_volatile(b'2') };
            status() == before && !before.is_settled(nodeferry_sync::Timestamp::now())
        });
        assert!(forced);
        assert_eq!(scene.outstanding(), ["File loss"]);
        assert_eq!((scene.sync().files, scene.sync().files), (1, 0));
        assert_eq!(scene.copy_of("loss").as_deref(), Some("0.92"));
    });
}

#[test]
fn checksum_finds_a_copy_that_rotted() {
    both_ways(|mut scene| {
        scene.write("file", "good");
        settle(&scene.source);
        scene.sync();
        rewrite_unnoticed(&scene.destination.join("file"), "evil");
        scene.options.checksum = true;
        assert_eq!(scene.outstanding(), ["File file"]);
        assert_eq!(scene.sync().files, 1);
        scene.assert_equal();
    });
}

#[test]
fn only_the_tail_of_a_log_is_sent_and_it_is_written_in_place() {
    for (start, tail) in [
        (0, 10),
        (100, 10),
        (MIB, 1),
        (MIB + 5, 2 * MIB),
        (5 * MIB + 1, 10),
    ] {
        both_ways(|scene| {
            scene.write("log", noise(1, start));
            scene.sync();
            let followed = inode(&scene.destination.join("log"));
            append(&scene.source.join("log"), noise(2, tail));
            assert_eq!(scene.sync().data_bytes, tail as u64);
            assert_eq!(inode(&scene.destination.join("log")), followed);
            scene.assert_equal();
        });
    }
}

#[test]
fn an_append_leaves_a_backup_by_hard_link_alone() {
    both_ways(|scene| {
        scene.write("log", "one\n");
        scene.sync();
        let backup = scene.folder.path().join("backup");
        fs::hard_link(scene.destination.join("log"), &backup).unwrap();
        append(&scene.source.join("log"), "two\n");
        scene.sync();
        scene.assert_equal();
        assert_eq!(fs::read_to_string(backup).unwrap(), "one\n");
    });
}

#[test]
fn a_truncated_or_rotated_log_is_replaced_whole() {
    for new in ["one\n", "", "ONE\ntwo\nthree\n"] {
        both_ways(|scene| {
            scene.write("log", "one\ntwo\n");
            scene.sync();
            let old = fs::File::open(scene.destination.join("log")).unwrap();
            scene.write("log", new);
            scene.sync();
            scene.assert_equal();
            assert_eq!(std::io::read_to_string(old).unwrap(), "one\ntwo\n");
        });
    }
}

#[test]
fn only_the_changed_blocks_of_a_large_file_are_sent() {
    both_ways(|scene| {
        scene.write("weights", noise(1, 33 * MIB));
        scene.sync();
        let file = fs::File::options()
            .write(true)
            .open(scene.source.join("weights"))
            .unwrap();
        [0, 20 * MIB]
            .iter()
            .for_each(|&offset| file.write_all_at(&noise(2, MIB), offset as u64).unwrap());
        assert_eq!(scene.sync().data_bytes, 2 * MIB as u64);
        scene.assert_equal();
    });
}

#[test]
fn text_is_compressed_and_noise_is_not_inflated() {
    both_ways(|scene| {
        scene.write("text", "{\"step\": 1, \"loss\": 0.5}\n".repeat(40_000));
        let text = scene.sync();
        assert!(text.wire_bytes < text.data_bytes / 10, "{text:?}");
        scene.write("noise", noise(1, MIB));
        let noise = scene.sync();
        assert!(
            (MIB..MIB + 1000).contains(&(noise.wire_bytes as usize)),
            "{noise:?}"
        );
    });
}

#[test]
fn outstanding_lists_the_changes_and_makes_none() {
    both_ways(|mut scene| {
        scene.options.delete = true;
        ["same", "changes", "goes"]
            .iter()
            .for_each(|path| scene.write(path, "x"));
        assert_eq!(scene.outstanding().len(), 3);
        assert!(!scene.destination.exists());
        scene.sync();
        scene.write("changes", "y");
        scene.write("new/file", "x");
        fs::remove_file(scene.source.join("goes")).unwrap();
        let before = snapshot(&scene.destination);
        assert_eq!(
            scene.outstanding(),
            [
                "File changes",
                "Removed goes",
                "Folder new",
                "File new/file"
            ]
        );
        assert_eq!(snapshot(&scene.destination), before);
    });
}

#[test]
fn renamed_file_is_not_sent_again() {
    both_ways(|scene| {
        scene.write("tmp/weights", noise(1, 6 * MIB));
        scene.sync();
        fs::rename(scene.source.join("tmp"), scene.source.join("best")).unwrap();
        assert_eq!(scene.sync().data_bytes, 0);
        assert!(fs::read(scene.destination.join("best/weights")).unwrap() == noise(1, 6 * MIB));
    });
}

#[test]
fn frozen_layers_come_from_the_checkpoint_before() {
    both_ways(|scene| {
        scene.write(
            "step-9/shard-0",
            [noise(1, 5 * MIB), noise(2, MIB)].concat(),
        );
        scene.write(
            "step-9/shard-1",
            [noise(3, 5 * MIB), noise(4, MIB)].concat(),
        );
        scene.sync();
        scene.write(
            "step-10/shard-0",
            [noise(1, 5 * MIB), noise(5, MIB)].concat(),
        );
        scene.write(
            "step-10/shard-1",
            [noise(3, 5 * MIB), noise(6, MIB)].concat(),
        );
        assert_eq!(scene.sync().data_bytes, 2 * MIB as u64);
        scene.assert_equal();
    });
}

#[test]
fn flush_finds_a_change_in_the_part_of_a_log_that_a_job_took_on_trust() {
    both_ways(|mut scene| {
        scene.options.purpose = nodeferry_sync::Purpose::Job;
        scene.write("train.log", noise(1, 6 * MIB));
        scene.sync();
        let log = scene.source.join("train.log");
        fs::File::options()
            .write(true)
            .open(&log)
            .unwrap()
            .write_all_at(b"edited", 0)
            .unwrap();
        append(&log, "a line");
        settle(&scene.source);
        assert_eq!(scene.sync().data_bytes, 6);
        scene.options.fsync = true;
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn log_that_was_begun_anew_and_is_longer_already_is_not_taken_on_trust() {
    both_ways(|mut scene| {
        scene.options.purpose = nodeferry_sync::Purpose::Job;
        scene.write("train.log", noise(1, 6 * MIB));
        scene.sync();
        scene.write("train.log", noise(2, 7 * MIB));
        scene.sync();
        scene.assert_equal();
    });
}
