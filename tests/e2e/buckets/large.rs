//! Uploads in parts, and what interrupts them. A bandwidth limit keeps each under way long enough.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use super::{MIB, assert_same_files, noise, start, sync};
use crate::harness::{Run, Running, Sandbox, wait_until};
use crate::minio::{Minio, files};

/// Returns with the upload of `in/model` begun, and the process stopped.
fn freeze_mid_upload(minio: &Minio, sandbox: &Sandbox, bandwidth: &str) -> Running {
    let upload = sandbox
        .command(&["sync", "in", &minio.url("run"), "--bandwidth", bandwidth])
        .start();
    wait_until("a part is in the bucket", || minio.has_parts());
    upload.signal(Signal::STOP);
    assert_eq!(minio.unfinished_uploads("run/model"), 1);
    upload
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn files_around_the_size_of_a_part_go_up_and_down_whole() {
    let (minio, sandbox) = start();
    for size in [8 * MIB, 8 * MIB + 1, 16 * MIB, 75 * MIB + 3] {
        sandbox.write(format!("in/{size}"), noise("", size));
    }
    assert_eq!(sync(&sandbox, &["in", &minio.url("run")]), 4);
    assert_eq!(sync(&sandbox, &[&minio.url("run"), "out"]), 4);
    assert_same_files(&files(&sandbox.path("in")), &minio.tree("run"));
    assert_same_files(&files(&sandbox.path("in")), &files(&sandbox.path("out")));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn cancelled_upload_leaves_the_old_object_and_parts_that_the_next_one_uses_up() {
    let (minio, sandbox) = start();
    minio.put("run/model", "old");
    sandbox.write("in/model", noise("", 64 * MIB));
    let upload = freeze_mid_upload(&minio, &sandbox, "8M");
    upload.signal(Signal::INT);
    upload.signal(Signal::CONT);

    assert_ne!(upload.wait().code, Some(0));
    assert_eq!(minio.tree("run")["model"], b"old");
    sync(&sandbox, &["in", &minio.url("run")]);
    assert_eq!(minio.unfinished_uploads("run/model"), 0);
    assert_same_files(&files(&sandbox.path("in")), &minio.tree("run"));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn parts_that_nobody_will_resume_go_with_the_next_pass_but_a_living_uploads_stay() {
    let (minio, sandbox) = start();
    sandbox.write("in/model", noise("", 64 * MIB));
    sandbox.write("other/file", "x");
    let upload = freeze_mid_upload(&minio, &sandbox, "8M");
    sync(&sandbox, &["other", &minio.url("run")]);
    assert_eq!(minio.unfinished_uploads("run/model"), 1);

    upload.signal(Signal::KILL);
    upload.wait();
    sync(&sandbox, &["other", &minio.url("run")]);
    assert_eq!(minio.unfinished_uploads("run/model"), 0);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn upload_rides_out_a_restart_of_the_server() {
    let (mut minio, sandbox) = start();
    sandbox.write("in/model", noise("", 48 * MIB));
    let upload = freeze_mid_upload(&minio, &sandbox, "16M");
    minio.restart();
    upload.signal(Signal::CONT);

    upload.wait().ok();
    assert_same_files(&files(&sandbox.path("in")), &minio.tree("run"));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn file_rewritten_during_its_upload_is_never_a_mixture() {
    let (minio, sandbox) = start();
    let model = sandbox.write("in/model", noise("old", 48 * MIB));
    let upload = freeze_mid_upload(&minio, &sandbox, "16M");
    File::options()
        .write(true)
        .open(model)
        .unwrap()
        .write_all_at(&noise("new", 48 * MIB), 0)
        .unwrap();
    upload.signal(Signal::CONT);

    upload.wait().ok();
    assert!(minio.tree("run")["model"] == noise("new", 48 * MIB));
    assert_eq!(minio.unfinished_uploads("run/model"), 0);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn log_that_grows_during_its_upload_arrives_as_a_prefix_and_then_whole() {
    let (minio, sandbox) = start();
    let log = sandbox.write("in/model", noise("", 48 * MIB));
    let upload = freeze_mid_upload(&minio, &sandbox, "16M");
    File::options()
        .append(true)
        .open(&log)
        .unwrap()
        .write_all(b"more")
        .unwrap();
    upload.signal(Signal::CONT);

    upload.wait().ok();
    assert!(minio.tree("run")["model"] == noise("", 48 * MIB));
    assert_eq!(sync(&sandbox, &["in", &minio.url("run")]), 1);
    assert!(minio.tree("run")["model"] == fs::read(log).unwrap());
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn object_replaced_during_its_download_is_never_a_mixture() {
    let (minio, sandbox) = start();
    sandbox.write("in/model", noise("old", 48 * MIB));
    sync(&sandbox, &["in", &minio.url("run")]);
    let download = sandbox
        .command(&["sync", &minio.url("run"), "out", "--bandwidth", "16M"])
        .start();
    let out = sandbox.path("out");
    wait_until("a part is on the disk", || {
        out.exists() && files(&out).values().any(|bytes| !bytes.is_empty())
    });
    download.signal(Signal::STOP);
    sandbox.write("in/model", noise("new", 48 * MIB));
    sync(&sandbox, &["in", &minio.url("run")]);
    download.signal(Signal::CONT);

    download.wait().ok();
    assert_same_files(&files(&sandbox.path("in")), &files(&out));
}
