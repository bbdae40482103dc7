//! `cp` and `sync` between nodes and buckets, and `sync --upload`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::{Pod, Proxy, Run, Sandbox, SharedPod, noise, wait_until};
use crate::minio::{Minio, files};

fn bucket_for(sandbox: &mut Sandbox) -> Minio {
    let minio = Minio::start();
    minio
        .env()
        .iter()
        .for_each(|(name, value)| sandbox.set(name, value));
    minio
}

/// Two local nodes, each with its id in `r/result`.
fn two_nodes() -> (Sandbox, Minio, [String; 2]) {
    let mut sandbox = Sandbox::with_local_nodes(2, "");
    let minio = bucket_for(&mut sandbox);
    let mut nodes: [String; 2] = sandbox.node_ids().try_into().unwrap();
    nodes.sort();
    for node in &nodes {
        sandbox.write(sandbox.node_home(node).join("r/result"), node);
    }
    (sandbox, minio, nodes)
}

fn inside(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect()
}

fn staging_folders(sandbox: &Sandbox) -> Vec<PathBuf> {
    inside(&sandbox.path("../home/.local/state/nodeferry/staging"))
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn folder_goes_from_each_node_to_a_bucket_and_from_there_to_each_node() {
    let (sandbox, minio, nodes) = two_nodes();
    let stale = format!("{}/stale", nodes[0]);
    minio.put(&format!("run/{stale}"), "old");
    let sync = [
        "sync",
        "*:r",
        &minio.url("run/{node}"),
        "--delete",
        "--json",
    ];
    let planned = sandbox.command(&sync).arg("--dry-run").run().ok().json();
    assert_eq!([&planned["files"], &planned["deleted"]], [2, 1]);
    assert_eq!(minio.names("run"), [stale]);

    sandbox.run(&sync).ok();
    let expected = nodes
        .clone()
        .map(|node| (format!("{node}/result"), node.into_bytes()))
        .into();
    assert_eq!(minio.tree("run"), expected);
    assert_eq!(sandbox.run(&sync).ok().json()["files"], 0);

    sandbox.run(&["sync", &minio.url("run"), "*:all"]).ok();
    for node in &nodes {
        assert_eq!(files(&sandbox.node_home(node).join("all")), expected);
    }
    assert_eq!(staging_folders(&sandbox).len(), 0);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn upload_sends_the_nodes_folders_and_nothing_beside_them() {
    let (sandbox, minio, nodes) = two_nodes();
    sandbox.write(".env", "private");
    sandbox.write("run-notes/draft", "private");
    sandbox.write("out/draft", "private");
    for (prefix, destination, object) in [
        ("a", "./run-{node}", "run-{node}/result"),
        ("b", "./{node}/", "{node}/result"),
        ("c", "out/{node}/latest", "{node}/latest/result"),
    ] {
        sandbox
            .run(&["sync", "*:r", destination, "--upload", &minio.url(prefix)])
            .ok();
        assert_eq!(
            minio.names(prefix),
            nodes.each_ref().map(|node| object.replace("{node}", node))
        );
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn upload_deletes_only_what_it_sent_of_the_nodes_that_it_is_about() {
    let (sandbox, minio, [first, second]) = two_nodes();
    let sync = |source: &str| {
        sandbox.command(&[
            "sync",
            source,
            "out/{node}",
            "--delete",
            "--upload",
            &minio.url("run"),
        ])
    };
    sync("*:r").arg("--dry-run").run().ok();
    assert!(!sandbox.path("out").exists());
    sync("*:r").run().ok();

    minio.put(&format!("run/{first}/foreign"), "kept");
    let folder = sandbox.node_home(&first).join("r");
    fs::rename(folder.join("result"), folder.join("renamed")).unwrap();
    fs::remove_dir_all(sandbox.path(format!("out/{second}"))).unwrap();
    sync(&format!("{first}:r")).run().ok();
    assert_eq!(
        minio.names("run"),
        [
            format!("{first}/foreign"),
            format!("{first}/renamed"),
            format!("{second}/result")
        ]
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn upload_of_a_shared_folder_sends_all_that_it_holds() {
    let (sandbox, minio, [node, _]) = two_nodes();
    sandbox.write("out/earlier", "x");
    let summary = sandbox
        .run(&[
            "sync",
            &format!("{node}:r"),
            "out",
            "--upload",
            &minio.url("run"),
            "--json",
        ])
        .ok()
        .json();
    assert_eq!([&summary["files"], &summary["upload"]["files"]], [1, 2]);
    assert_eq!(minio.tree("run"), files(&sandbox.path("out")));
}

#[test]
fn upload_that_cannot_work_is_refused_before_anything_is_copied() {
    let sandbox = Sandbox::new();
    for (destination, uri, refusal) in [
        ("w:out", "s3://results", "needs a DST on this machine"),
        ("out", "s3://results/{node}", "put {node} there"),
        (
            "{node}/../all",
            "s3://results",
            "cannot name objects after this DST",
        ),
    ] {
        sandbox
            .run(&["sync", "*:r", destination, "--upload", uri])
            .exits(2)
            .says(refusal);
    }
}

#[test]
#[ignore = "needs the test cluster and MinIO: run tests/run"]
fn unreadable_file_keeps_no_other_from_the_bucket_and_nothing_is_deleted() {
    let mut pod = SharedPod::start_as(
        Pod::busybox("w").container("securityContext", json!({"runAsUser": 1234})),
    );
    let minio = bucket_for(&mut pod.sandbox);
    let sandbox = &pod.sandbox;
    sandbox.write("pod/r/result", "new");
    fs::set_permissions(
        sandbox.write("pod/r/secret", "new"),
        Permissions::from_mode(0o600),
    )
    .unwrap();
    minio.put("run/secret", "old");

    let synced = sandbox.run(&["sync", "w:/data/r", &minio.url("run"), "--delete", "--json"]);
    assert_eq!(
        synced.exits(1).says("cannot read /data/r/secret").json()["files"],
        1
    );
    assert_eq!(
        minio.tree("run"),
        [
            ("result".into(), "new".into()),
            ("secret".into(), "old".into())
        ]
        .into()
    );
    sandbox
        .run(&["cp", "w:/data/r/secret", &minio.url("one")])
        .exits(1)
        .says("cannot read /data/r/secret");
}

#[test]
#[ignore = "needs the test cluster and MinIO: run tests/run"]
fn copy_to_a_bucket_resumes_after_a_lost_connection() {
    let mut pod = SharedPod::start();
    let minio = bucket_for(&mut pod.sandbox);
    let sandbox = &pod.sandbox;
    let proxy = Proxy::before(sandbox, None);
    let content = noise("new", 64 << 20);
    sandbox.write("pod/model/weights", &content);
    let sync = [
        "sync",
        "w:/data/model",
        &minio.url("run"),
        "--route",
        "exec",
        "--bandwidth",
        "8M",
    ];
    let running = sandbox.command(&sync).start();
    wait_until("a part is in the bucket", || minio.has_parts());
    proxy.cut();
    running.wait().ok().says("connecting again");
    assert!(minio.tree("run") == [("weights".into(), content)].into());
    assert_eq!(minio.unfinished_uploads("run/weights"), 0);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn prefix_inside_the_other_is_refused() {
    let mut sandbox = Sandbox::new();
    let minio = bucket_for(&mut sandbox);
    minio.put("run/inner/a", "a");
    let [outer, inner, beside] = ["run", "run/inner", "run-2"].map(|prefix| minio.url(prefix));
    for arguments in [
        &["sync", &inner, &outer, "--delete"][..],
        &["sync", &outer, &inner],
    ] {
        sandbox.run(arguments).exits(1).says("lies inside");
    }
    assert_eq!(minio.names("run"), ["inner/a"]);
    sandbox.run(&["sync", &outer, &beside]).ok();
    sandbox
        .run(&["sync", &outer, &inner, "--exclude", "/inner"])
        .ok();
}
