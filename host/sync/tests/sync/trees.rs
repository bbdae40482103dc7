//! Awkward names, kinds and metadata arrive as they are.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::time::{Duration, UNIX_EPOCH};

use nodeferry_sync::{ErrorKind, Excludes};

use crate::fixture::*;

#[test]
fn awkward_names_and_all_byte_values_arrive_unchanged() {
    both_ways(|scene| {
        let long = "x".repeat(255);
        for name in [
            "12:00.log",
            "trial[0].json",
            "-rf",
            "a b",
            "$(x)",
            "new\nline",
            "größe-名前",
            &long,
        ] {
            scene.write(&format!("{name}/{name}"), Vec::from_iter(0..=255));
        }
        write(
            &scene.source.join(OsStr::from_bytes(b"not-utf8-\xff\xfe")),
            "",
        );
        assert_eq!(scene.sync().files, 9);
        scene.assert_equal();
    });
}

#[test]
fn modes_times_links_and_empty_folders_are_kept() {
    both_ways(|scene| {
        scene.write("run.sh", "#!/bin/sh");
        chmod(&scene.source.join("run.sh"), 0o751);
        scene.write("ckpt_3/old", "1970");
        set_modified(
            &scene.source.join("ckpt_3/old"),
            UNIX_EPOCH + Duration::new(5, 123_456_789),
        );
        fs::create_dir(scene.source.join("empty")).unwrap();
        symlink("ckpt_3", scene.source.join("latest")).unwrap();
        symlink("/no/such/thing", scene.source.join("dangling")).unwrap();
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn hard_links_stay_one_file_when_it_changes() {
    both_ways(|scene| {
        scene.write("a/weights", "one");
        fs::hard_link(scene.source.join("a/weights"), scene.source.join("best")).unwrap();
        for _ in 0..2 {
            assert_eq!(scene.sync().files, 2);
            scene.assert_equal();
            assert_eq!(
                inode(&scene.destination.join("best")),
                inode(&scene.destination.join("a/weights"))
            );
            assert_eq!((scene.outstanding(), scene.sync().files), (vec![], 0));
            append(&scene.source.join("best"), "more");
        }
    });
}

#[test]
fn a_read_only_folder_is_copied_updated_and_deleted() {
    unprivileged(|| {
        both_ways(|mut scene| {
            scene.options.delete = true;
            scene.write("other", "");
            let locked = scene.source.join("locked");
            for content in ["one", "one and more"] {
                let _ = fs::remove_dir_all(&locked);
                scene.write("locked/inner/file", content);
                chmod(&locked.join("inner/file"), 0o444);
                [locked.join("inner"), locked.clone()]
                    .iter()
                    .for_each(|folder| chmod(folder, 0o555));
                scene.sync();
                scene.assert_equal();
                [locked.clone(), locked.join("inner")]
                    .iter()
                    .for_each(|folder| chmod(folder, 0o755));
            }
            fs::remove_dir_all(&locked).unwrap();
            scene.sync();
            scene.assert_equal();
        });
    });
}

#[test]
fn setuid_and_setgid_are_dropped() {
    both_ways(|scene| {
        scene.write("tool", "x");
        chmod(&scene.source.join("tool"), 0o6755);
        scene.sync();
        assert_eq!(
            fs::metadata(scene.destination.join("tool")).unwrap().mode() & 0o7777,
            0o755
        );
    });
}

#[test]
fn a_socket_and_a_fifo_are_skipped_with_a_warning() {
    both_ways(|scene| {
        let _socket = UnixListener::bind(scene.source.join("socket")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, scene.source.join("fifo"), 0o600.into()).unwrap();
        scene.write("file", "x");
        let warnings = scene.sync().warnings.join("\n");
        assert!(
            warnings.contains("skipped \"socket\"") && warnings.contains("skipped \"fifo\""),
            "{warnings}"
        );
        assert_eq!(names(&scene.destination), ["file"]);
    });
}

#[test]
fn a_file_and_a_folder_replace_each_other() {
    both_ways(|scene| {
        scene.write("becomes-folder", "file");
        scene.write("becomes-file/deep/inner", "x");
        scene.sync();
        fs::remove_file(scene.source.join("becomes-folder")).unwrap();
        fs::remove_dir_all(scene.source.join("becomes-file")).unwrap();
        scene.write("becomes-folder/inner", "y");
        scene.write("becomes-file", "file");
        scene.sync();
        scene.assert_equal();
    });
}

#[test]
fn a_link_at_the_destination_is_replaced_and_never_followed() {
    for size in [1, 5 * MIB] {
        both_ways(|scene| {
            let outside = scene.folder.path().join("outside");
            write(&outside.join("file"), "precious");
            symlink(&outside, scene.source.join("folder")).unwrap();
            symlink(outside.join("file"), scene.source.join("file")).unwrap();
            scene.sync();
            let before = snapshot(&outside);
            ["folder", "file"]
                .iter()
                .for_each(|name| fs::remove_file(scene.source.join(name)).unwrap());
            scene.write("folder/file", noise(0, size));
            scene.write("file", "precious, and more");
            scene.sync();
            scene.assert_equal();
            assert_eq!(snapshot(&outside), before);
        });
    }
}

#[test]
fn a_9_gib_sparse_file_is_whole_and_still_sparse() {
    both_ways(|scene| {
        let file = fs::File::create(scene.source.join("sparse")).unwrap();
        file.set_len(9 << 30).unwrap();
        for (round, offset) in [5 << 30, (8 << 30) + 7].into_iter().enumerate() {
            file.write_all_at(b"island", offset).unwrap();
            assert!(scene.sync().data_bytes < MIB as u64, "{round}");
            let copy = fs::File::open(scene.destination.join("sparse")).unwrap();
            let mut found = [1; 8];
            copy.read_exact_at(&mut found, offset - 1).unwrap();
            assert_eq!(&found, b"\0island\0");
            assert_eq!(copy.metadata().unwrap().len(), 9 << 30);
            assert!(copy.metadata().unwrap().blocks() < 4096);
        }
    });
}

#[test]
fn excluded_paths_are_neither_copied_nor_deleted() {
    both_ways(|mut scene| {
        (scene.options.excludes, scene.options.delete) =
            (Excludes::new(["*.tmp", "cache/"]).unwrap(), true);
        ["keep", "a/x.tmp", "a/cache/big", ".nodeferry/private"]
            .iter()
            .for_each(|path| scene.write(path, "x"));
        write(&scene.destination.join("gone/mine.tmp"), "x");
        scene.sync();
        assert_eq!(
            names(&scene.destination),
            ["a", "gone", "gone/mine.tmp", "keep"]
        );
    });
}

#[test]
fn a_single_file_may_change_its_name() {
    both_ways(|mut scene| {
        scene.write("log", "one\n");
        scene.source.push("log");
        scene.destination.push("renamed");
        scene.sync();
        append(&scene.source, "two\n");
        assert_eq!(scene.sync().data_bytes, 4);
        assert_eq!(
            fs::read_to_string(&scene.destination).unwrap(),
            "one\ntwo\n"
        );
        assert_eq!(names(scene.destination.parent().unwrap()), ["renamed"]);
    });
}

#[test]
fn a_scope_copies_only_its_paths() {
    both_ways(|mut scene| {
        ["a/b/wanted/1", "a/b/other", "c", "d"]
            .iter()
            .for_each(|path| scene.write(path, "x"));
        scene.scope.paths = Some(paths(["a/b/wanted", "c", "d/not-a-folder", "no/such/path"]));
        scene.sync();
        assert_eq!(
            names(&scene.destination),
            ["a", "a/b", "a/b/wanted", "a/b/wanted/1", "c", "d"]
        );
    });
}

#[test]
fn a_path_that_is_too_deep_is_reported_and_the_rest_is_copied() {
    both_ways(|scene| {
        scene.write(&vec!["d"; 129].join("/"), "x");
        scene.write("fine", "x");
        let error = scene.try_sync().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Incomplete);
        assert!(
            error.to_string().contains("more than 128 names deep"),
            "{error}"
        );
        assert_eq!(scene.copy_of("fine").as_deref(), Some("x"));
    });
}
