//! What a bucket keeps in `.nodeferry/`: links, folders, odd names, and the driver's kept versions.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use super::{MIB, noise, start, sync};
use crate::harness::{Run, Sandbox};
use crate::minio::files;

/// Everything under `root`, as lines. A folder's time is left out unless it is empty.
fn described(root: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    let mut paths: Vec<_> = inside(root);
    while let Some(path) = paths.pop() {
        let status = path.symlink_metadata().unwrap();
        let mut time = Some(status.modified().unwrap());
        let content = if status.is_symlink() {
            format!("-> {:?}", path.read_link().unwrap())
        } else if status.is_dir() {
            time = time.filter(|_| inside(&path).is_empty());
            paths.extend(inside(&path));
            "folder".to_owned()
        } else {
            blake3::hash(&fs::read(&path).unwrap()).to_string()
        };
        lines.push(format!(
            "{:?} {:o} {time:?} {content}",
            path.strip_prefix(root).unwrap(),
            status.mode()
        ));
    }
    lines.sort();
    lines
}

fn inside(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[track_caller]
fn assert_comes_back(sandbox: &Sandbox, url: &str, source: &str) {
    let copy = tempfile::tempdir().unwrap();
    sync(sandbox, &[url, copy.path().to_str().unwrap()]);
    assert_eq!(described(copy.path()), described(&sandbox.path(source)));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn links_empty_folders_odd_names_modes_and_times_come_back() {
    let (minio, sandbox) = start();
    let deep = format!("in/sub/{}", vec!["d".repeat(250); 6].join("/"));
    for name in [
        "in/plain",
        "in/sub/line\nbreak/inner",
        "in/closed/key",
        &deep,
    ] {
        sandbox.write(name, name);
    }
    sandbox.write(
        OsStr::from_bytes(b"in/sub/latin-\xe9"),
        noise("odd", 9 * MIB),
    );
    chmod(sandbox.write("in/sub/run.sh", ""), 0o755);
    chmod(sandbox.path("in/closed"), 0o700);
    File::open(sandbox.path("in/plain"))
        .unwrap()
        .set_modified(UNIX_EPOCH + Duration::new(86_400, 5))
        .unwrap();
    fs::create_dir_all(sandbox.path("in/sub/empty/too")).unwrap();
    symlink("run.sh", sandbox.path("in/sub/latest")).unwrap();
    symlink("plain", sandbox.path("in").join("é".repeat(120))).unwrap();
    symlink(
        sandbox.write("secret", "secret"),
        sandbox.path("in/absolute"),
    )
    .unwrap();

    let url = minio.url("run");
    assert_eq!(sync(&sandbox, &["in", &url]), 9);
    assert_eq!(sync(&sandbox, &["in", &url]), 0);
    let mut plain = minio.tree("run");
    assert_eq!(plain["sub/.nodeferry/v1/link/latest"], b"run.sh");
    assert!(plain.values().all(|content| content != b"secret"));
    plain.retain(|name, _| !name.contains(".nodeferry/"));
    assert_eq!(
        Vec::from_iter(plain.keys()),
        ["closed/key", "plain", "sub/run.sh"]
    );

    assert_comes_back(&sandbox, &url, "in");
    assert_comes_back(&sandbox, &minio.url("run/sub"), "in/sub");
    assert_eq!(sync(&sandbox, &[&url, "out"]), 9);
    assert_eq!(sync(&sandbox, &[&url, "out"]), 0);
    sandbox
        .run(&["cp", &minio.url("run/sub/run.sh"), "one"])
        .ok();
    assert_eq!(
        sandbox.path("one").metadata().unwrap().mode() & 0o777,
        0o755
    );

    chmod(sandbox.path("in/plain"), 0o600);
    for folder in ["in/sub", "in/closed"] {
        fs::remove_dir_all(sandbox.path(folder)).unwrap();
    }
    fs::remove_file(sandbox.path("in").join("é".repeat(120))).unwrap();
    sync(&sandbox, &["in", &url, "--delete"]);
    assert_eq!(minio.names("run"), [".nodeferry/v1/link/absolute", "plain"]);
    sync(&sandbox, &[&url, "out", "--delete"]);
    assert_eq!(
        described(&sandbox.path("out")),
        described(&sandbox.path("in"))
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn path_comes_back_as_what_it_last_was() {
    let (minio, sandbox) = start();
    let url = minio.url("run");
    let path = sandbox.path("in/x");
    sandbox.write("in/target", "t");
    let kinds = [
        "file", "link", "file", "empty", "link", "folder", "link", "empty", "folder", "file",
        "folder",
    ];
    for (step, kind) in kinds.into_iter().enumerate() {
        _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        match kind {
            "file" => _ = sandbox.write(&path, step.to_string()),
            "link" => symlink("target", &path).unwrap(),
            "empty" => fs::create_dir(&path).unwrap(),
            _ => _ = sandbox.write(path.join("inner"), step.to_string()),
        }
        sync(&sandbox, &["in", &url, "--delete"]);
        assert_comes_back(&sandbox, &url, "in");
        sync(&sandbox, &[&url, "out", "--delete"]);
        assert_eq!(
            described(&sandbox.path("out")),
            described(&sandbox.path("in")),
            "step {step}"
        );
    }
    assert_eq!(minio.names("run"), ["target", "x/inner"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn delete_spares_the_objects_of_what_has_become_a_link_or_a_fifo() {
    let (minio, sandbox) = start();
    let url = minio.url("run");
    for name in ["data/part", "gone", "model.bin", "pipe"] {
        sandbox.write(format!("in/{name}"), name);
    }
    sync(&sandbox, &["in", &url]);
    for name in ["data", "model.bin"] {
        fs::rename(sandbox.path("in").join(name), sandbox.path(name)).unwrap();
        symlink(sandbox.path(name), sandbox.path("in").join(name)).unwrap();
    }
    for name in ["in/gone", "in/pipe"] {
        fs::remove_file(sandbox.path(name)).unwrap();
    }
    Command::new("mkfifo")
        .arg(sandbox.path("in/pipe"))
        .run()
        .ok();

    sync(&sandbox, &["in", &url, "--delete"]);
    sync(&sandbox, &["in", &url, "--delete"]);
    let mut plain = minio.names("run");
    plain.retain(|name| !name.starts_with(".nodeferry/"));
    assert_eq!(plain, ["data/part", "model.bin", "pipe"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn two_writers_into_one_prefix_keep_each_others_links() {
    let (minio, sandbox) = start();
    for name in ["a", "b"] {
        sandbox.write(format!("{name}/file-{name}"), name);
        symlink(
            format!("file-{name}"),
            sandbox.path(format!("{name}/link-{name}")),
        )
        .unwrap();
        sync(&sandbox, &[name, &minio.url("run")]);
    }
    sync(&sandbox, &[&minio.url("run"), "out"]);
    assert_eq!(
        [sandbox.read("out/link-a"), sandbox.read("out/link-b")],
        ["a", "b"]
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn download_writes_through_no_link_that_the_bucket_holds_and_sets_no_setuid() {
    let (minio, sandbox) = start();
    let outside = sandbox.path("outside");
    fs::create_dir(&outside).unwrap();
    for name in ["a", "b"] {
        minio.put(
            &format!("run/.nodeferry/v1/link/{name}"),
            outside.to_str().unwrap(),
        );
    }
    for key in [
        "a/.nodeferry/conflicts/x",
        ".nodeferry/v1/file/b%2Fx",
        ".nodeferry/v1/file/..%2Foutside%2Fx",
        ".nodeferry/v1/file/.nodeferry%2Ftmp%2Fx",
        ".nodeferry/v1/file/%%0123",
    ] {
        minio.put(&format!("run/{key}"), "x");
    }
    let script = sandbox.write("script", "x");
    minio.aws(&[
        "s3",
        "cp",
        script.to_str().unwrap(),
        &minio.url("run/script"),
        "--metadata",
        "nodeferry-mode=6755",
    ]);

    for _ in 0..2 {
        sandbox
            .run(&["sync", &minio.url("run"), "out"])
            .exits(1)
            .says("is a file or a link")
            .says("skipped the object");
        assert_eq!(inside(&outside).len(), 0);
    }
    assert_eq!(
        Vec::from_iter(files(&sandbox.path("out")).into_keys()),
        ["b/x", "script"]
    );
    assert_eq!(
        sandbox.path("out/script").metadata().unwrap().mode() & 0o7777,
        0o755
    );

    minio.put("run/.nodeferry/v2/link/c", "x");
    sandbox
        .run(&["sync", &minio.url("run"), "out"])
        .exits(1)
        .says("newer nodeferry");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn name_that_the_server_refuses_fails_the_copy_and_nothing_is_deleted() {
    let (minio, sandbox) = start();
    minio.put("run/old", "x");
    sandbox.write("in/plain", "x");
    // MinIO ignores spaces when it looks for `..`.
    sandbox.write("in/ .. ", "x");
    sandbox
        .run(&["sync", "in", &minio.url("run"), "--delete"])
        .exits(1)
        .says("rename or exclude it");
    assert_eq!(minio.names("run"), ["old", "plain"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn kept_versions_go_up_and_come_back_wherever_they_are_and_are_never_deleted() {
    let (minio, sandbox) = start();
    let url = minio.url("run");
    let kept = [
        ".nodeferry/conflicts/n/.nodeferry/replaced/log",
        ".nodeferry/conflicts/n/log",
        ".nodeferry/incomplete/.nodeferry/conflicts/n/ckpt/w",
        ".nodeferry/replaced/log",
        "log",
        "n/out/.nodeferry/replaced/log",
    ];
    for name in kept
        .iter()
        .chain(&[".nodeferry/tmp/x", "n/out/.nodeferry/partial/x"])
    {
        sandbox.write(format!("in/{name}"), name);
    }
    assert_eq!(sync(&sandbox, &["in", &url]), 6);
    assert_eq!(sync(&sandbox, &["in", &url]), 0);
    assert_eq!(minio.names("run"), kept);
    sync(&sandbox, &[&url, "out", "--delete"]);
    assert_eq!(files(&sandbox.path("out")), minio.tree("run"));

    for folder in [
        "in/.nodeferry/conflicts/n",
        "in/.nodeferry/replaced",
        "in/n",
    ] {
        fs::remove_dir_all(sandbox.path(folder)).unwrap();
    }
    sync(&sandbox, &["in", &url, "--delete"]);
    assert_eq!(minio.names("run"), kept);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn link_that_would_dangle_fails_an_upload_unless_it_is_followed_or_kept() {
    let (minio, sandbox) = start();
    sandbox.write("blobs/1", "weights");
    sandbox.write("in/config", "x");
    symlink("../blobs/1", sandbox.path("in/model")).unwrap();
    sandbox
        .run(&["sync", "in", &minio.url("a")])
        .exits(1)
        .says("-L")
        .says("--links");
    assert!(minio.names("a").contains(&"config".to_owned()));
    sync(&sandbox, &["in", &minio.url("b"), "--links"]);
    assert_eq!(minio.tree("b")[".nodeferry/v1/link/model"], b"../blobs/1");
    sync(&sandbox, &["in", &minio.url("b"), "-L"]);
    assert_eq!(
        minio.tree("b"),
        [
            ("config".into(), "x".into()),
            ("model".into(), "weights".into())
        ]
        .into()
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn downloaded_file_that_a_power_cut_zeroed_is_fetched_again() {
    let (minio, sandbox) = start();
    minio.put("run/model", "weights");
    minio.put("run/intact", "x");
    sync(&sandbox, &[&minio.url("run"), "out"]);
    let path = sandbox.path("out/model");
    let modified = path.metadata().unwrap().modified().unwrap();
    File::open(sandbox.write(&path, [0; 7]))
        .unwrap()
        .set_modified(modified)
        .unwrap();

    // The next run of the machine has another id.
    sandbox.write("boot_id", "00000000-0000-0000-0000-000000000001\n");
    let script = r#"mount --bind boot_id /proc/sys/kernel/random/boot_id && exec "$@""#;
    let mut restarted = sandbox.program("unshare");
    restarted
        .args(["--mount", "sh", "-c", script, "sh"])
        .arg(sandbox.command(&[]).get_program());
    assert_eq!(
        restarted
            .args(["sync", &minio.url("run"), "out", "--json"])
            .run()
            .ok()
            .json()["files"],
        1
    );
    assert_eq!(sandbox.read("out/model"), "weights");
}
