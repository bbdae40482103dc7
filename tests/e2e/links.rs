//! Links that a copy would break: the refusal, `-L` and `--links`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;

use crate::harness::{Namespace, Pod, Sandbox};
use crate::minio::Minio;

/// A model as Hugging Face's cache holds it, in `hub/snapshot`.
fn snapshot(sandbox: &Sandbox, home: &Path) {
    sandbox.write(home.join("hub/blobs/1f"), "weights");
    sandbox.write(home.join("hub/blobs/tokens/vocabulary"), "words");
    sandbox.write(home.join("hub/snapshot/README"), "plain");
    symlink("../blobs/1f", home.join("hub/snapshot/model")).unwrap();
    symlink("../blobs/tokens", home.join("hub/snapshot/tokenizer")).unwrap();
}

#[track_caller]
fn assert_followed(sandbox: &Sandbox, copy: &str) {
    assert!(
        !sandbox.path(copy).join("model").is_symlink()
            && !sandbox.path(copy).join("tokenizer").is_symlink()
    );
    assert_eq!(sandbox.read(format!("{copy}/model")), "weights");
    assert_eq!(
        sandbox.read(format!("{copy}/tokenizer/vocabulary")),
        "words"
    );
}

#[test]
fn link_that_would_dangle_fails_the_copy_unless_it_is_followed_or_kept() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    snapshot(&sandbox, &sandbox.path(""));
    snapshot(&sandbox, &sandbox.node_home("local-1"));
    for (command, source) in [
        ("cp", "local-1:hub/snapshot"),
        ("sync", "local-1:hub/snapshot"),
        ("cp", "hub/snapshot"),
    ] {
        sandbox
            .run(&[command, source, "plain"])
            .exits(1)
            .says("\"model\" leads to ../blobs/1f")
            .says("-L")
            .says("--links");
        assert_eq!(sandbox.read("plain/README"), "plain");

        sandbox.run(&[command, "--links", source, "kept"]).ok();
        assert_eq!(
            fs::read_link(sandbox.path("kept/model")).unwrap(),
            Path::new("../blobs/1f")
        );
        sandbox.run(&[command, "-L", source, "followed"]).ok();
        assert_followed(&sandbox, "followed");
        ["plain", "kept", "followed"]
            .iter()
            .for_each(|copy| fs::remove_dir_all(sandbox.path(copy)).unwrap());
    }
}

#[test]
fn links_that_work_in_the_copy_or_never_worked_are_no_failure() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    let home = sandbox.node_home("local-1");
    snapshot(&sandbox, &home);
    for (target, name) in [
        ("/etc", "absolute"),
        ("absolute/passwd", "through"),
        ("../nothing", "broken"),
        ("loop", "loop"),
    ] {
        symlink(target, home.join("hub").join(name)).unwrap();
    }
    sandbox.run(&["cp", "local-1:hub", "hub"]).ok();
    assert_eq!(sandbox.read("hub/snapshot/model"), "weights");
    // Beside the original, the user's own links still find their targets.
    sandbox.run(&["cp", "hub/snapshot", "hub/another"]).ok();
    sandbox
        .run(&["cp", "local-1:hub", "without", "--exclude", "blobs"])
        .exits(1)
        .says("snapshot/model");
}

#[test]
fn following_names_a_link_that_leads_nowhere_or_in_a_circle_and_copies_the_rest() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/inner/file", "x");
    symlink("..", sandbox.path("tree/inner/up")).unwrap();
    symlink("nothing", sandbox.path("tree/broken")).unwrap();
    sandbox
        .run(&["cp", "-L", "tree", "copy"])
        .exits(1)
        .says("back to a folder above it")
        .says("leads nowhere");
    assert_eq!(sandbox.read("copy/inner/file"), "x");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn config_map_key_and_snapshot_are_followed_on_the_pod_with_the_agent_or_with_tar() {
    let namespace = Namespace::new();
    namespace.create(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"key": "value"}}));
    let pod =
        |name| Pod::busybox(name).volume(json!({"configMap": {"name": "settings"}}), "/settings");
    let locked = json!({"runAsUser": 1234, "readOnlyRootFilesystem": true});
    namespace.start([
        pod("agent"),
        pod("tar").container("securityContext", locked),
    ]);
    let sandbox = namespace.sandbox();
    sandbox
        .run(&["cp", "agent:/settings/key", "link"])
        .exits(1)
        .says("-L");
    for pod in ["agent", "tar"] {
        sandbox
            .run(&["cp", "-L", &format!("{pod}:/settings/key"), "key"])
            .ok();
        assert_eq!(sandbox.read("key"), "value");

        let script = "cd /dev/shm; mkdir -p blobs/tokens snapshot; printf weights >blobs/1f; \
                      printf words >blobs/tokens/vocabulary; ln -s ../blobs/1f snapshot/model; \
                      ln -s ../blobs/tokens snapshot/tokenizer";
        namespace.shell(pod, script).ok();
        let source = format!("{pod}:/dev/shm/snapshot");
        sandbox
            .run(&["cp", &source, &format!("plain-{pod}")])
            .exits(1)
            .says("--links");
        sandbox.run(&["cp", "-L", &source, pod]).ok();
        assert_followed(&sandbox, pod);
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn copy_to_a_bucket_follows_links_only_where_they_are() {
    let minio = Minio::start();
    let mut sandbox = Sandbox::with_local_nodes(1, "");
    minio
        .env()
        .iter()
        .for_each(|(name, value)| sandbox.set(name, value));
    snapshot(&sandbox, &sandbox.path(""));
    snapshot(&sandbox, &sandbox.node_home("local-1"));
    for (source, prefix) in [("hub/snapshot", "driver"), ("local-1:hub/snapshot", "node")] {
        sandbox
            .run(&["sync", source, &minio.url(&format!("plain-{prefix}"))])
            .exits(1)
            .says("--links");
        sandbox
            .run(&["sync", "-L", source, &minio.url(prefix)])
            .ok();
        assert_eq!(
            minio.names(prefix),
            ["README", "model", "tokenizer/vocabulary"]
        );
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn download_fails_for_a_link_to_an_object_outside_it() {
    let minio = Minio::start();
    let mut sandbox = Sandbox::new();
    minio
        .env()
        .iter()
        .for_each(|(name, value)| sandbox.set(name, value));
    sandbox.write("hub/blobs/1f", "weights");
    sandbox.write("hub/snapshot/notes", "");
    symlink("../blobs/1f", sandbox.path("hub/snapshot/model")).unwrap();
    symlink("../never", sandbox.path("hub/snapshot/broken")).unwrap();
    sandbox.run(&["sync", "hub", &minio.url("hub")]).ok();
    let snapshot = minio.url("hub/snapshot");
    for flags in [&[][..], &["-L"]] {
        sandbox
            .run(&[&["sync", &snapshot, "copy"], flags].concat())
            .exits(1)
            .says("\"model\" leads to ../blobs/1f");
    }
    sandbox.run(&["sync", "--links", &snapshot, "copy"]).ok();
    sandbox.run(&["sync", &snapshot, "hub/beside"]).ok();
}
