//! What `cp` and `sync` put in a bucket, and take from one.

use std::fs;
use std::os::unix::fs::symlink;

use super::{MIB, assert_same_files, noise, start, sync};
use crate::harness::Sandbox;
use crate::minio::{BUCKET, files};

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn awkward_names_read_back_unchanged_with_another_client() {
    let (minio, sandbox) = start();
    let names = [
        "trial[0].json",
        "50%25 done",
        "a#b?c",
        "lr=1e+3",
        " edges ",
        "größe/模型 🚀",
        "<&>'\"",
        "~*{}",
    ];
    for name in names {
        sandbox.write(format!("in/{name}"), name);
    }
    sandbox.write("in/empty", "");
    sandbox.write("in/bytes", Vec::from_iter(0..=255));
    let url = minio.url("run [1]+%41");
    assert_eq!(sync(&sandbox, &["in", &url]), 10);
    assert_eq!(sync(&sandbox, &["in", &url]), 0);

    minio.aws(&["s3", "sync", &url, sandbox.path("theirs").to_str().unwrap()]);
    assert_eq!(sync(&sandbox, &[&url, "ours"]), 10);
    assert_eq!(sync(&sandbox, &[&url, "ours"]), 0);
    for copy in ["theirs", "ours"] {
        assert_same_files(&files(&sandbox.path("in")), &files(&sandbox.path(copy)));
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn only_what_changed_at_either_end_is_sent_again() {
    let (minio, sandbox) = start();
    let url = minio.url("run");
    for name in ["edited", "touched", "overwritten", "deleted", "same"] {
        sandbox.write(format!("in/{name}"), "0.91");
    }
    assert_eq!(sync(&sandbox, &["in", &url]), 5);

    let modified = fs::metadata(sandbox.path("in/edited"))
        .unwrap()
        .modified()
        .unwrap();
    fs::File::open(sandbox.write("in/edited", "0.92"))
        .unwrap()
        .set_modified(modified)
        .unwrap();
    sandbox.write("in/touched", "0.91");
    minio.put("run/overwritten", "0.93");
    minio.delete("run/deleted");
    assert_eq!(sync(&sandbox, &["in", &url]), 3);
    assert_same_files(&files(&sandbox.path("in")), &minio.tree("run"));
    assert_eq!(sync(&sandbox, &["in", &url, "--checksum"]), 0);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn another_clients_upload_is_not_sent_again_unless_it_differs() {
    let (minio, sandbox) = start();
    for (name, size) in [
        ("small", 10),
        ("stale", 10),
        ("large", 9 * MIB),
        ("large-stale", 9 * MIB),
    ] {
        sandbox.write(format!("in/{name}"), noise(name, size));
    }
    minio.aws(&[
        "s3",
        "sync",
        sandbox.path("in").to_str().unwrap(),
        &minio.url("run"),
    ]);
    sandbox.write("in/stale", noise("new", 10));
    sandbox.write("in/large-stale", noise("new", 9 * MIB));

    assert_eq!(sync(&sandbox, &["in", &minio.url("run")]), 2);
    assert_same_files(&files(&sandbox.path("in")), &minio.tree("run"));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn listing_of_several_pages_is_read_to_its_end() {
    let (minio, sandbox) = start();
    for number in 0..1005 {
        sandbox.write(format!("in/{number}"), "");
    }
    assert_eq!(sync(&sandbox, &["in", &minio.url("")]), 1005);
    assert_eq!(sync(&sandbox, &["in", &minio.url("")]), 0);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn delete_spares_excluded_objects_neighbours_and_all_when_the_source_is_missing_or_empty() {
    let (minio, sandbox) = start();
    for key in ["run/extra", "run/kept.tmp", "run-2/neighbour"] {
        minio.put(key, "x");
    }
    let (url, before) = (minio.url("run"), minio.names(""));
    sandbox.run(&["sync", "in", &url, "--delete"]).exits(1);
    fs::create_dir(sandbox.path("in")).unwrap();
    sandbox.run(&["sync", "in", &url, "--delete"]).ok();
    sandbox.write("in/new", "x");
    sandbox.write("in/unsent.tmp", "x");
    let planned = sandbox
        .run(&["sync", "in", &url, "--delete", "--dry-run"])
        .ok()
        .text();
    assert!(
        planned.contains("extra") && planned.contains("new"),
        "{planned}"
    );
    assert_eq!(minio.names(""), before);

    sync(&sandbox, &["in", &url, "--delete", "--exclude", "*.tmp"]);
    assert_eq!(
        minio.names(""),
        ["run-2/neighbour", "run/kept.tmp", "run/new"]
    );

    sandbox.write("out/old/extra", "x");
    sandbox
        .run(&["sync", &minio.url("nothing"), "out", "--delete"])
        .exits(1);
    assert!(sandbox.path("out/old/extra").exists());
    sync(&sandbox, &[&url, "out", "--delete", "--exclude", "*.tmp"]);
    let left: Vec<_> = fs::read_dir(sandbox.path("out"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert_eq!(left, ["new"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn file_that_becomes_a_folder_or_the_reverse_is_replaced() {
    let (minio, sandbox) = start();
    let url = minio.url("run");
    for (file, folder) in [("in/a", "in/b/inner"), ("in/b", "in/a/inner")] {
        let _ = fs::remove_dir_all(sandbox.path("in"));
        sandbox.write(file, "file");
        sandbox.write(folder, "inner");
        sync(&sandbox, &["in", &url]);
        sync(&sandbox, &[&url, "out"]);
        assert_same_files(&files(&sandbox.path("in")), &minio.tree("run"));
        assert_same_files(&files(&sandbox.path("in")), &files(&sandbox.path("out")));
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn odd_keys_do_not_sink_a_download_and_no_link_is_written_through() {
    let (minio, sandbox) = start();
    for key in ["run/folder/", "run/tab\there", "run/.nodeferry/tmp/x"] {
        minio.aws(&["s3api", "put-object", "--bucket", BUCKET, "--key", key]);
    }
    minio.put("run/link/file", "new");
    sandbox.write("outside/file", "old");
    fs::create_dir(sandbox.path("out")).unwrap();
    symlink("../outside", sandbox.path("out/link")).unwrap();

    sandbox
        .run(&["sync", &minio.url("run"), "out"])
        .ok()
        .says("tab\\there");
    assert_eq!(
        Vec::from_iter(files(&sandbox.path("out")).into_keys()),
        ["link/file"]
    );
    assert_eq!(sandbox.read("outside/file"), "old");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn cp_names_single_files_as_it_does_on_a_disk() {
    let (minio, sandbox) = start();
    sandbox.write("model.pt", "weights");
    sandbox.run(&["cp", "model.pt", &minio.url("models/")]).ok();
    sandbox
        .run(&["cp", "model.pt", &minio.url("models/best.pt")])
        .ok();
    assert_eq!(minio.names(""), ["models/best.pt", "models/model.pt"]);

    sandbox.run(&["cp", &minio.url("models/best.pt"), "."]).ok();
    sandbox
        .run(&["cp", &minio.url("models/best.pt"), "renamed.pt"])
        .ok();
    assert_eq!(
        [sandbox.read("best.pt"), sandbox.read("renamed.pt")],
        ["weights"; 2]
    );
    sandbox
        .run(&["cp", &minio.url("models/best"), "."])
        .exits(1)
        .says("models/best");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn node_and_bucket_exchange_files_through_the_driver() {
    let (minio, mut sandbox) = (
        crate::minio::Minio::start(),
        Sandbox::with_local_nodes(1, ""),
    );
    minio
        .env()
        .iter()
        .for_each(|(name, value)| sandbox.set(name, value));
    let node = sandbox.node_ids().remove(0);
    let home = sandbox.node_home(&node);
    sandbox.write(home.join("results/trial/log"), "line\n");

    sync(&sandbox, &[&format!("{node}:results"), &minio.url("run")]);
    assert_eq!(
        sync(&sandbox, &[&format!("{node}:results"), &minio.url("run")]),
        0
    );
    sync(&sandbox, &[&minio.url("run"), &format!("{node}:restored")]);
    assert_same_files(&files(&home.join("results")), &minio.tree("run"));
    assert_same_files(
        &files(&home.join("results")),
        &files(&home.join("restored")),
    );
}
