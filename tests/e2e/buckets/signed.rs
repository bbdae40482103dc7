//! Bytes that go between a node and a bucket, or between buckets, and do not cross the driver.

use std::fs::{self, File};
use std::io::Write;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::wiretap::{Fate, Request, Wiretap};
use super::{MIB, assert_same_files, noise};
use crate::harness::{Run, Sandbox, assert_same_tree, wait_until};
use crate::minio::{Minio, SECRET, files};

/// One local node, with 20 MiB in `out/model`.
struct Scene {
    minio: Minio,
    tap: Wiretap,
    sandbox: Sandbox,
    node: String,
}

impl Scene {
    fn start() -> Self {
        let minio = Minio::start();
        let mut sandbox = Sandbox::with_local_nodes(1, "");
        let tap = Wiretap::before(&minio, &mut sandbox);
        let node = sandbox.node_ids().remove(0);
        let scene = Self {
            minio,
            tap,
            sandbox,
            node,
        };
        scene
            .sandbox
            .write(scene.home("out/model"), noise("model", 20 * MIB));
        scene
    }

    fn home(&self, path: &str) -> std::path::PathBuf {
        self.sandbox.node_home(&self.node).join(path)
    }

    fn on_node(&self, path: &str) -> String {
        format!("{}:{path}", self.node)
    }

    #[track_caller]
    fn sync(&self, source: &str, destination: &str) -> Value {
        self.sandbox
            .run(&["sync", source, destination, "--json"])
            .ok()
            .json()
    }

    #[track_caller]
    fn upload(&self) -> Value {
        let summary = self.sync(&self.on_node("out"), &self.minio.url("run"));
        assert_same_files(&files(&self.home("out")), &self.minio.tree("run"));
        summary
    }

    /// Makes a request as a node that kept it could. Returns the status.
    fn replay(&self, request: &Request, method: &str, target: &str, body: &[u8]) -> String {
        let mut curl = self.sandbox.program("curl");
        curl.args([
            "-s",
            "-o",
            "/dev/null",
            "-w",
            "%{http_code}",
            "-X",
            method,
            "--data-binary",
            "@-",
        ]);
        for name in ["content-md5", "if-match"] {
            curl.args(
                request
                    .header(name)
                    .map(|value| format!("-H{name}: {value}")),
            );
        }
        curl.arg(format!("{}{target}", self.tap.endpoint))
            .run_with(body)
            .ok()
            .text()
    }
}

fn took_signed(summary: &Value) -> bool {
    summary["routes"]
        .as_array()
        .unwrap()
        .contains(&json!("signed"))
}

fn bytes_put(requests: &[Request]) -> u64 {
    requests
        .iter()
        .filter(|it| it.method == "PUT")
        .map(Request::length)
        .sum()
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn node_sends_and_fetches_large_files_itself_and_gets_no_key() {
    let scene = Scene::start();
    scene
        .sandbox
        .write(scene.home("out/a b+%ü?/one part"), noise("one", MIB));
    scene.sandbox.write(scene.home("out/small"), "x");
    assert!(took_signed(&scene.upload()));
    assert!(took_signed(
        &scene.sync(&scene.minio.url("run"), &scene.on_node("back"))
    ));
    assert_same_tree(scene.home("out"), scene.home("back"));
    assert_eq!(scene.upload()["files"], 0);

    let (of_node, _): (Vec<_>, Vec<_>) =
        scene.tap.take().into_iter().partition(Request::is_of_node);
    assert_eq!(bytes_put(&of_node), 21 * MIB as u64);
    for request in of_node {
        assert!(
            request.header("authorization").is_none() && !format!("{request:?}").contains(SECRET),
            "{request:?}"
        );
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn single_file_goes_around_the_driver_too() {
    let scene = Scene::start();
    scene
        .sandbox
        .write(scene.home("out/one part"), noise("one", MIB));
    for name in ["model", "one part"] {
        let places = [
            scene.on_node(&format!("out/{name}")),
            scene.minio.url("run/renamed"),
            scene.minio.url("run/copied"),
            scene.on_node("back"),
        ];
        for ends in places.windows(2) {
            let summary = scene
                .sandbox
                .run(&["cp", &ends[0], &ends[1], "--json"])
                .ok()
                .json();
            assert_eq!(summary["files"], 1);
            assert!(summary["wire_bytes"].as_u64() < Some(100_000), "{summary}");
        }
        let read = |path: &str| fs::read(scene.home(path)).unwrap();
        assert!(read("back") == read(&format!("out/{name}")));
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn signed_request_is_good_for_nothing_else() {
    let scene = Scene::start();
    scene.minio.put("run/other", "private");
    scene.tap.set_rule(|it| {
        if it.method == "POST" && it.target.contains("uploadId") {
            Fate::Hold
        } else {
            Fate::Pass
        }
    });
    let upload = ["sync", &scene.on_node("out"), &scene.minio.url("run")];
    let running = scene.sandbox.command(&upload).start();
    let mut requests = Vec::new();
    wait_until("the host completes the upload", || {
        requests.extend(scene.tap.take());
        requests
            .iter()
            .any(|it| it.method == "POST" && it.target.contains("uploadId"))
    });
    scene.tap.set_rule(|_| Fate::Pass);
    let part = requests
        .iter()
        .find(|it| it.is_of_node() && it.target.contains("partNumber=1&"))
        .unwrap();
    let bytes = &noise("model", 20 * MIB)[..8 * MIB];
    assert_eq!(scene.replay(part, "PUT", &part.target, bytes), "200");
    for (method, target, body) in [
        ("PUT", part.target.clone(), &noise("other", 8 * MIB)[..]),
        (
            "PUT",
            part.target.replace("partNumber=1&", "partNumber=2&"),
            bytes,
        ),
        ("PUT", part.target.replace("partNumber=1&", ""), bytes),
        ("PUT", part.target.replace("/model", "/other"), bytes),
        ("POST", part.target.clone(), b""),
        ("GET", part.target.clone(), b""),
    ] {
        assert!(
            scene.replay(part, method, &target, body).starts_with('4'),
            "{method} {target}"
        );
    }
    drop(running);
    scene.sandbox.run(&upload).ok();
    assert_eq!(scene.replay(part, "PUT", &part.target, bytes), "404");

    scene.sync(&scene.minio.url("run"), &scene.on_node("back"));
    let get = scene
        .tap
        .take()
        .into_iter()
        .find(|it| it.is_of_node() && it.method == "GET")
        .unwrap();
    assert_eq!(scene.replay(&get, "GET", &get.target, b""), "200");
    assert_eq!(
        scene.replay(&get, "GET", &get.target.replace("/model", "/other"), b""),
        "403"
    );
    scene.minio.put("run/model", "a later version");
    assert_eq!(scene.replay(&get, "GET", &get.target, b""), "412");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn driver_carries_the_files_if_the_node_has_no_way_to_the_bucket() {
    for fate in [Fate::Drop, Fate::Hold] {
        let scene = Scene::start();
        scene
            .tap
            .set_rule(move |it| if it.is_of_node() { fate } else { Fate::Pass });
        let summary = scene.upload();
        assert!(
            !took_signed(&summary) && summary["transfers"][0]["warnings"] == json!([]),
            "{summary}"
        );
        assert!(!took_signed(
            &scene.sync(&scene.minio.url("run"), &scene.on_node("back"))
        ));
        assert_same_tree(scene.home("out"), scene.home("back"));
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn driver_takes_over_from_a_node_whose_parts_fail_or_are_damaged() {
    for fate in [Fate::Drop, Fate::Damage] {
        let scene = Scene::start();
        scene.tap.set_rule(move |it| {
            if it.is_of_node() && it.target.contains("partNumber=2&") {
                fate
            } else {
                Fate::Pass
            }
        });
        let summary = scene.upload();
        let warning = summary["transfers"][0]["warnings"][0].as_str().unwrap();
        assert!(warning.starts_with("a signed request failed"), "{summary}");
        let is_second_part = |it: &Request| it.is_of_node() && it.target.contains("partNumber=2&");
        assert!(scene.tap.take().iter().any(is_second_part));
        assert_eq!(scene.minio.unfinished_uploads("run/model"), 0);
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn store_refuses_what_was_damaged_on_its_way_from_the_driver() {
    let scene = Scene::start();
    scene.tap.set_rule(|it| {
        if it.method == "PUT" && it.length() > 0 {
            Fate::Damage
        } else {
            Fate::Pass
        }
    });
    for size in [10, 9 * MIB] {
        scene.sandbox.write("in/file", noise("", size));
        scene
            .sandbox
            .run(&["sync", "in", &scene.minio.url("run")])
            .exits(1);
        assert_eq!(scene.minio.names("run"), [""; 0]);
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn checksum_mends_a_download_that_was_damaged_on_its_way() {
    let scene = Scene::start();
    scene.minio.put("run/file", "right");
    scene.tap.set_rule(|it| {
        if it.method == "GET" && it.target.ends_with("run/file") {
            Fate::DamageAnswer
        } else {
            Fate::Pass
        }
    });
    scene.sync(&scene.minio.url("run"), "back");
    assert_eq!(scene.sandbox.read("back/file"), "righu");
    scene.tap.set_rule(|_| Fate::Pass);
    scene
        .sandbox
        .run(&["sync", "--checksum", &scene.minio.url("run"), "back"])
        .ok();
    assert_eq!(scene.sandbox.read("back/file"), "right");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn killed_upload_resumes_from_a_node_and_from_the_driver() {
    let scene = Scene::start();
    let folder = scene.home("out");
    for (source, prefix) in [
        (scene.on_node("out").as_str(), "node"),
        (folder.to_str().unwrap(), "driver"),
    ] {
        scene.tap.set_rule(|it| {
            if it.method == "POST" && it.target.contains("uploadId") {
                Fate::Hold
            } else {
                Fate::Pass
            }
        });
        let running = scene
            .sandbox
            .command(&["sync", source, &scene.minio.url(prefix)])
            .start();
        wait_until("every part has gone up", || {
            scene
                .tap
                .take()
                .iter()
                .any(|it| it.method == "POST" && it.target.contains("uploadId"))
        });
        running.signal(Signal::KILL);
        running.wait();
        scene.tap.set_rule(|_| Fate::Pass);

        // The last part changes, and neither size nor time shows it.
        let model = File::options()
            .write(true)
            .open(folder.join("model"))
            .unwrap();
        let modified = model.metadata().unwrap().modified().unwrap();
        std::os::unix::fs::FileExt::write_all_at(&model, prefix.as_bytes(), 19 * MIB as u64)
            .unwrap();
        model.set_modified(modified).unwrap();
        drop(model);

        let summary = scene.sync(source, &scene.minio.url(prefix));
        assert_eq!(took_signed(&summary), prefix == "node", "{summary}");
        assert_eq!(bytes_put(&scene.tap.take()), 4 * MIB as u64);
        assert_same_files(&files(&folder), &scene.minio.tree(prefix));
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn store_copies_between_its_buckets_by_itself() {
    let scene = Scene::start();
    scene.sandbox.write(scene.home("out/a b+%ü?/small"), "x");
    scene.upload();
    scene.tap.take();
    assert_eq!(
        scene.sync(&scene.minio.url("run"), &scene.minio.url("copy"))["files"],
        2
    );
    let requests = scene.tap.take();
    assert_eq!(bytes_put(&requests), 0);
    assert_eq!(
        scene.sync(&scene.minio.url("run"), &scene.minio.url("copy"))["files"],
        0
    );
    scene.sync(&scene.minio.url("copy"), "back");
    assert_same_tree(scene.home("out"), scene.sandbox.path("back"));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn growing_log_costs_a_bucket_only_its_new_bytes() {
    let scene = Scene::start();
    let log = scene
        .sandbox
        .write("logs/train.log", noise("log", 20 * MIB));
    let policy = json!({"plugin": "live", "config": {"upload_debounce": 0}});
    let job = json!({"from": "./logs", "to": scene.minio.url("run"), "policy": policy});
    let config = json!({"cluster": "test", "provider": {"plugin": "local"}, "sync": {"logs": job}});
    scene.sandbox.write("nodeferry.yaml", config.to_string());
    let _watch = scene.sandbox.command(&["watch"]).start();
    let is_up = || scene.minio.tree("run").get("train.log") == Some(&fs::read(&log).unwrap());
    wait_until("the log is up", is_up);
    scene.tap.take();
    for _ in 0..3 {
        File::options()
            .append(true)
            .open(&log)
            .unwrap()
            .write_all(b"a line\n")
            .unwrap();
        wait_until("the line is up", is_up);
    }
    scene.sandbox.run(&["flush"]).ok();
    assert_eq!(bytes_put(&scene.tap.take()), 21);
}
