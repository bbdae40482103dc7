//! `cp` and `sync` with real pods, and no config file.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use crate::harness::{
    Namespace, Pod, Run, Sandbox, SharedPod, assert_same_tree, noise, wait_until,
};

fn write_awkward_tree(sandbox: &Sandbox) {
    let long = [b'n'; 255];
    let names: [&[u8]; 9] = [
        b"12:00.log",
        b"trial[0].json",
        b"-rf",
        b"a b",
        b"$(x)",
        b"new\nline",
        "résumé-模型".as_bytes(),
        b"\xff\xfe",
        &long,
    ];
    let tree = sandbox.path("tree");
    for name in names {
        sandbox.write(tree.join(OsStr::from_bytes(name)), name);
    }
    let future = File::open(sandbox.write("tree/bytes", Vec::from_iter(0..=255))).unwrap();
    future
        .set_modified(UNIX_EPOCH + Duration::from_secs(106 * 366 * 86_400))
        .unwrap();
    fs::set_permissions(
        sandbox.write("tree/ckpt_3/run.sh", "exit"),
        Permissions::from_mode(0o755),
    )
    .unwrap();
    fs::set_permissions(tree.join("ckpt_3"), Permissions::from_mode(0o555)).unwrap();
    fs::create_dir(tree.join("empty")).unwrap();
    fs::hard_link(tree.join("bytes"), tree.join("twin")).unwrap();
    symlink("ckpt_3", tree.join("latest")).unwrap();
    symlink("/nowhere", tree.join("dangling")).unwrap();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn awkward_tree_survives_both_directions_on_both_routes() {
    let pod = SharedPod::start();
    let sandbox = &pod.sandbox;
    write_awkward_tree(sandbox);
    for route in ["exec", "direct"] {
        let there = format!("w:/data/$(it's) {route}");
        sandbox.run(&["cp", "tree", &there, "--route", route]).ok();
        assert_same_tree(
            sandbox.path("tree"),
            sandbox.path(format!("pod/$(it's) {route}")),
        );

        pod.shell(&format!("cd /data/*{route} && mkfifo fifo"));
        sandbox
            .run(&["cp", &there, route, "--route", route])
            .ok()
            .says("fifo");
        assert_same_tree(sandbox.path("tree"), sandbox.path(route));
        let inode = |name| fs::metadata(sandbox.path(route).join(name)).unwrap().ino();
        assert_eq!(inode("bytes"), inode("twin"));
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn twenty_thousand_files_are_copied_exactly_and_a_second_sync_sends_no_data() {
    let pod = SharedPod::start();
    let sandbox = &pod.sandbox;
    for index in 0..20_000 {
        let path = format!(
            "pod/trials/trial_{:05}/artifacts/eval_{:02}.json",
            index / 40,
            index % 40
        );
        sandbox.write(
            path,
            format!("{{\"step\": {index}}}\n").repeat(5 + index % 76),
        );
    }
    for (source, destination, copy) in [
        ("w:/data/trials", "out", "out"),
        ("out", "w:/data/back", "pod/back"),
    ] {
        assert_eq!(
            sandbox
                .run(&["cp", source, destination, "--json"])
                .ok()
                .json()["files"],
            20_000
        );
        assert_same_tree(sandbox.path("pod/trials"), sandbox.path(copy));
        let again = sandbox
            .run(&["sync", source, destination, "--json"])
            .ok()
            .json();
        assert_eq!([&again["files"], &again["data_bytes"]], [0, 0]);
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn sparse_file_of_nine_gibibytes_stays_whole_and_sparse() {
    const SIZE: u64 = 9 << 30;
    let marks = [0, (4 << 30) + 1, (8 << 30) + 1, SIZE - 4];
    let pod = SharedPod::start();
    let file = File::create(pod.sandbox.path("pod/sparse")).unwrap();
    for offset in marks {
        file.write_all_at(b"mark", offset).unwrap();
    }
    for (source, destination, copy) in [
        ("w:/data/sparse", "out", "out"),
        ("out", "w:/data/back", "pod/back"),
    ] {
        pod.sandbox.run(&["cp", source, destination]).ok();
        let copy = File::open(pod.sandbox.path(copy)).unwrap();
        let metadata = copy.metadata().unwrap();
        assert_eq!(metadata.len(), SIZE);
        assert!(
            metadata.blocks() * 512 < 16 << 20,
            "it takes {} blocks",
            metadata.blocks()
        );
        for offset in marks {
            let mut found = [0; 4];
            copy.read_exact_at(&mut found, offset).unwrap();
            assert_eq!(&found, b"mark");
        }
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn full_disk_is_a_clear_error_that_leaves_the_old_file_and_nothing_else() {
    let small = json!({"emptyDir": {"medium": "Memory", "sizeLimit": "2Mi"}});
    let pod = SharedPod::start_as(Pod::busybox("w").volume(small, "/small"));
    pod.shell("echo old > /small/weights");
    pod.sandbox.write("new/weights", noise("weights", 6 << 20));
    for route in ["exec", "direct"] {
        pod.sandbox
            .run(&["sync", "new", "w:/small", "--route", route])
            .exits(1)
            .says("No space left")
            .says("free some space");
        assert_eq!(
            pod.shell("ls -A /small; cat /small/weights"),
            "weights\nold\n"
        );
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn same_folder_on_shared_storage_is_detected_and_unharmed() {
    let pod = SharedPod::start();
    pod.sandbox.write("pod/file", "content");
    let inode = || fs::metadata(pod.sandbox.path("pod/file")).unwrap().ino();
    let before = inode();
    pod.sandbox
        .run(&["sync", "w:/data", "pod", "--delete"])
        .ok()
        .says("are the same");
    assert_eq!(
        (pod.sandbox.read("pod/file").as_str(), inode()),
        ("content", before)
    );
    assert_eq!(fs::read_dir(pod.sandbox.path("pod")).unwrap().count(), 1);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_copies_to_a_pod_that_is_named_by_its_address() {
    let namespace = Namespace::new();
    namespace.start([Pod::busybox("a"), Pod::busybox("b")]);
    namespace
        .shell(
            "a",
            "mkdir -p ~/model/inner; head -c 3000000 /dev/urandom > ~/model/inner/weights",
        )
        .ok();
    let address = namespace.get("b")["status"]["podIP"].take();
    namespace
        .sandbox()
        .run(&[
            "cp",
            "a:model",
            &format!("{}:/tmp", address.as_str().unwrap()),
        ])
        .ok();
    namespace
        .tree("a", "/root/model")
        .assert_same(&namespace.tree("b", "/tmp/model"));
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn frozen_pod_holds_up_no_other() {
    let namespace = Namespace::new();
    namespace.start(["a", "b", "c"].map(Pod::busybox));
    for pod in ["a", "b", "c"] {
        namespace
            .shell(pod, "mkdir /results; hostname > /results/$(hostname)")
            .ok();
    }
    let frozen = r#"#!/bin/ash\nuntil [ -e /thawed ]; do sleep 0.1; done; exec ash "$@"\n"#;
    namespace
        .shell(
            "a",
            &format!("rm /bin/sh; printf '{frozen}' > /bin/sh; chmod 755 /bin/sh"),
        )
        .ok();

    let sandbox = namespace.sandbox();
    sandbox
        .run(&["sync", "*:/results", "out"])
        .exits(2)
        .says("-l");
    let sync = sandbox
        .command(&["sync", "-l", "app=test", "*:/results", "out"])
        .start();
    wait_until("the others have finished", || {
        sandbox.path("out/b").exists() && sandbox.path("out/c").exists()
    });
    namespace
        .kubectl(&["exec", "a", "--", "touch", "/thawed"])
        .run()
        .ok();
    sync.wait().ok();
    assert_eq!(sandbox.read("out/a"), "a\n");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn missing_pod_container_path_or_permission_is_explained_and_nothing_is_lost() {
    let pod = SharedPod::start_as(
        Pod::busybox("w").container("securityContext", json!({"runAsUser": 1234})),
    );
    let sandbox = &pod.sandbox;
    sandbox.write("pod/results/file", "content");
    sandbox.run(&["sync", "w:/data/results", "out"]).ok();
    let refused = |arguments: &[&str]| {
        sandbox
            .run(&[&["sync", "--delete"], arguments].concat())
            .exits(1)
    };

    refused(&["nobody:/data/results", "out"])
        .says("no node nobody")
        .says("nodeferry nodes");
    refused(&["w:/data/results", "out", "-c", "nope"])
        .says("no container nope")
        .says("main");
    refused(&["w:/data/nope", "out"]).says("w:/data/nope does not exist");
    refused(&["out", "w:/etc/out"])
        .says("Permission denied")
        .says("permissions");
    fs::set_permissions(sandbox.path("pod/results"), Permissions::from_mode(0o700)).unwrap();
    refused(&["w:/data/results", "out"]).says("Permission denied");

    let token = pod.namespace.account("half", &[("pods", &["get", "list"])]);
    let half = pod.namespace.sandbox_as(json!({"token": token}));
    half.run(&["cp", "w:/data", "out"])
        .exits(1)
        .says("the verbs get and create on pods/exec");
    assert_eq!(sandbox.read("out/file"), "content");
}
