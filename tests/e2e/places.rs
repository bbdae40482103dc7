//! kubectl's ways to name a pod's path, local paths that look like them, and `-`.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Namespace, Pod, Run, Sandbox, noise};
use crate::server::{LOCAL_TENANTS, Server, local_cluster};

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn namespace_in_a_place_chooses_the_pod_and_must_agree_with_the_rest() {
    let current = Namespace::new();
    let other = Namespace::new();
    current.start([Pod::busybox("p")]);
    other.start([Pod::busybox("p")]);
    let sandbox = current.sandbox();
    let there = |path: &str| format!("{}/p:{path}", other.name);
    sandbox.write("f", "x");

    sandbox.run(&["cp", "f", &there("/tmp/out/f")]).ok();
    assert_eq!(other.shell("p", "cat /tmp/out/f").ok().text(), "x");
    sandbox
        .run(&["sync", &there("/tmp/out"), "back", "-n", &other.name])
        .ok();
    assert_eq!(sandbox.read("back/f"), "x");
    assert_eq!(
        sandbox.run(&["cp", &there("/tmp/out/f"), "-"]).ok().text(),
        "x"
    );
    for kind in ["pod", "pods", "po"] {
        sandbox
            .run(&["cp", "f", &format!("{kind}/p:/tmp/{kind}")])
            .ok();
        current.shell("p", &format!("test -f /tmp/{kind}")).ok();
        assert!(!sandbox.path(kind).exists());
    }

    let mut watch = sandbox
        .command(&["sync", &there("/tmp/out"), "watched", "--watch"])
        .start();
    watch.wait_for("Watching");
    other.shell("p", "echo late > /tmp/out/late").ok();
    watch.signal(Signal::INT);
    watch.wait().ok();
    assert_eq!(sandbox.read("watched/late"), "late\n");

    let here = format!("{}/p:/tmp/g", current.name);
    sandbox
        .run(&["cp", "f", &there("/tmp/g"), "-n", &current.name])
        .exits(2)
        .says("Make -n agree");
    sandbox
        .run(&["cp", &there("/tmp/out/f"), &here])
        .exits(2)
        .says("two namespaces");
    sandbox
        .run(&["cp", &there("/tmp/out/f"), "p:/tmp/g"])
        .exits(2)
        .says("-n");
    sandbox
        .run(&["cp", "f", &format!("{}/absent:g", other.name)])
        .exits(1)
        .says("./");

    let configure = |from: &str| {
        let provider =
            json!({"plugin": "kubernetes", "config": {"namespace": current.name, "selector": ""}});
        let sync = json!({"job": {"from": from, "to": "results"}});
        sandbox.write(
            "nodeferry.yaml",
            json!({"cluster": "c", "provider": provider, "sync": sync}).to_string(),
        );
    };
    configure(&here);
    sandbox
        .run(&["cp", "f", &there("/tmp/g")])
        .exits(2)
        .says("of cluster c are in namespace");
    sandbox.run(&["cp", "f", &format!("{here}/f")]).ok();
    sandbox.run(&["flush"]).ok();
    assert_eq!(sandbox.read("results/f"), "x");
    configure(&there("/tmp/out"));
    sandbox
        .run(&["flush"])
        .exits(2)
        .says("job job")
        .says("are in namespace");
    configure("deploy/web:/tmp/out");
    sandbox.run(&["flush"]).exits(2).says("`selector`");
    other.shell("p", "test ! -e /tmp/g").ok();
    assert!(!sandbox.path(&other.name).exists() && !sandbox.path(&current.name).exists());
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn workload_stands_for_one_of_its_pods_and_a_ready_one_first() {
    let namespace = Namespace::new();
    let never_ready = json!({"exec": {"command": ["false"]}});
    namespace.start([
        Pod::busybox("a-unready").container("readinessProbe", never_ready),
        Pod::busybox("b-ready"),
    ]);
    let template =
        json!({"metadata": {"labels": {"app": "web"}}, "spec": Pod::busybox("web").0["spec"]});
    let selector =
        json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]});
    namespace.create(
        &json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"},
        "spec": {"selector": selector, "template": template}}),
    );
    for (name, app) in [("test", "test"), ("empty", "none")] {
        namespace.create(
            &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
            "spec": {"clusterIP": "None", "selector": {"app": app}}}),
        );
    }
    let ready = [
        "wait",
        "--timeout=170s",
        "--for=condition=Ready",
        "pod/b-ready",
    ];
    namespace.kubectl(&ready).run().ok();
    namespace
        .kubectl(&["rollout", "status", "deploy/web"])
        .run()
        .ok();
    let sandbox = namespace.sandbox();
    sandbox.write("f", "x");

    sandbox.run(&["cp", "f", "deploy/web:/tmp/out/f"]).ok();
    assert_eq!(
        namespace.shell("deploy/web", "cat /tmp/out/f").ok().text(),
        "x"
    );
    let mut watch = sandbox
        .command(&["sync", "deployment.apps/web:/tmp/out", "back", "--watch"])
        .start();
    watch.wait_for("Watching");
    watch.signal(Signal::INT);
    watch.wait().ok();
    assert_eq!(sandbox.read("back/f"), "x");
    sandbox
        .run(&["cp", "f", &format!("{}/svc/test:/tmp/f", namespace.name)])
        .ok();
    namespace.shell("b-ready", "test -f /tmp/f").ok();

    sandbox
        .run(&["cp", "f", "svc/empty:/tmp/f"])
        .exits(1)
        .says("no running pod");
    sandbox
        .run(&["cp", "f", "sts/absent:/tmp/f"])
        .exits(1)
        .says("statefulsets.apps \"absent\" not found");
    sandbox
        .run(&["cp", "f", "job/absent:/tmp/f"])
        .exits(1)
        .says("jobs.batch \"absent\" not found");
}

#[test]
fn local_path_with_a_colon_is_local_only_where_there_is_no_doubt() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    sandbox.write("f", "x");
    sandbox.write("logs/old:a/f", "old");
    sandbox.write("deploy/old:a", "old");
    sandbox.write("logs/p:/f", "old");
    let local = [
        "new/12:00.log",
        "new2/run_1:a",
        "logs/run:a.log",
        "logs/old:a/g",
        "deploy/old:a",
        "./team2/p:/f",
    ];
    for path in local {
        sandbox.run(&["cp", "f", path]).ok();
        assert_eq!(sandbox.read(path), "x");
    }
    for path in ["deploy/web:f", "logs/web:out/f", "logs/p:/f"] {
        sandbox
            .run(&["cp", "f", path])
            .exits(2)
            .says(&format!("write ./{path}"));
    }
    for path in [
        "team/p:/f",
        "team/p:f",
        "team/p:",
        "pod/p:/f",
        "Team/p:/f",
        "logs/web:/f",
        "team/*:/f",
    ] {
        sandbox.run(&["cp", "f", path]).exits(2).says("./");
        sandbox
            .run(&["sync", "logs", path, "--watch"])
            .exits(2)
            .says("./");
    }
    assert!(
        ["team", "Team", "pod", "logs/web:"]
            .iter()
            .all(|path| !sandbox.path(path).exists())
    );
}

#[test]
fn server_refuses_a_pods_place_that_it_cannot_honour() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    red.put("/v1/clusters/c", local_cluster(0)).ok();
    red.send("PUT", "/v1/files?path=logs/f", b"x").ok();
    for (to, remedy) in [
        ("team/p:/f", "not pods"),
        ("pod/p:/f", "not pods"),
        ("-", "./-"),
    ] {
        let order = json!({"from": "logs", "to": to});
        red.post("/v1/clusters/c/copies", order.clone())
            .is(400)
            .says(remedy);
        red.put("/v1/clusters/c/jobs/job", order.clone())
            .is(400)
            .says(remedy);
        let mut config = local_cluster(0);
        config["sync"] = json!({"job": order});
        red.put("/v1/clusters/c", config.clone())
            .is(400)
            .says(remedy);
        red.put("/v1/clusters/new", config).is(400).says(remedy);
    }
    red.post(
        "/v1/clusters/c/copies",
        json!({"from": "logs/f", "to": "logs/run:a"}),
    )
    .ok();
    assert!(server.folder("red").join("logs/run:a").exists());
    red.post(
        "/v1/clusters/c/copies",
        json!({"from": "logs/f", "to": "logs/run:a/../../../f"}),
    )
    .is(403);

    let mut user = Sandbox::new();
    user.set("NODEFERRY_TOKEN", red.token.as_ref().unwrap());
    user.write("f", "x");
    user.run(&["cp", "f", "team/p:/f", "--server", &server.url])
        .exits(2)
        .says("not pods");
}

#[test]
fn dash_streams_one_file_and_never_names_one() {
    let mut sandbox = Sandbox::with_local_nodes(2, "");
    fs::create_dir(sandbox.path("tmp")).unwrap();
    sandbox.set("TMPDIR", sandbox.path("tmp"));
    let nodes = sandbox.node_ids();
    let on_node = |path: &str| format!("{}:{path}", nodes[0]);
    let bytes = noise("model", 3 << 20);

    sandbox
        .command(&["cp", "-", "*:out/model"])
        .run_with(&bytes)
        .ok();
    assert!(
        nodes
            .iter()
            .all(|node| fs::read(sandbox.node_home(node).join("out/model")).unwrap() == bytes)
    );
    std::os::unix::fs::symlink("model", sandbox.node_home(&nodes[0]).join("out/latest")).unwrap();
    assert!(
        sandbox
            .run(&["cp", &on_node("out/latest"), "-"])
            .ok()
            .stdout
            == bytes
    );
    for text in ["one", "two", ""] {
        sandbox
            .command(&["cp", "-", "f"])
            .run_with(text.as_bytes())
            .ok();
        assert_eq!(sandbox.run(&["cp", "f", "-"]).ok().text(), text);
    }

    for (arguments, code, remedy) in [
        (&["cp", &on_node("out"), "-"][..], 2, "is a folder"),
        (&["cp", &on_node("absent"), "-"], 1, "does not exist"),
        (&["cp", "*:out/model", "-"], 2, "Name a node"),
        (&["cp", "-", &on_node("out")], 2, "file's name"),
        (&["cp", "-", "new/"], 2, "file's name"),
        (&["cp", "f", "-", "--json"], 2, "--json"),
        (&["cp", "-", "-"], 2, "./-"),
        (&["sync", "f", "-"], 2, "./-"),
    ] {
        assert!(
            sandbox
                .run(arguments)
                .exits(code)
                .says(remedy)
                .stdout
                .is_empty()
        );
    }
    assert!(!sandbox.path("-").exists());
    let left = fs::read_dir(sandbox.path("tmp"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    assert!(
        left.into_iter()
            .all(|name| name.to_string_lossy().starts_with(".nodeferry-agent"))
    );
}
