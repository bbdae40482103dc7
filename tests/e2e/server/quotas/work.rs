//! The quotas on moving files. A request is refused at one, a job waits, and neither loses anything.

use super::*;
use crate::harness::{Registry, Run, Sandbox};

#[test]
fn upload_takes_the_last_transfer_and_a_flush_still_runs() {
    let both = Neighbours::start(json!({"transfers": 1}));
    let (red, node) = (&both.red, one_node(&both.red));
    red.post(
        &format!("{C}/nodes/{node}/exec"),
        json!({"argv": ["sh", "-c", "mkdir out; echo kept >out/log"]}),
    )
    .ok();
    let mut upload = red.connect();
    upload
        .write_all(red.head("PUT", "/v1/files?path=slow", 1).as_bytes())
        .unwrap();
    both.wait_until_red_uses("transfers", 1);

    over(red.send("PUT", "/v1/files?path=new", b"new"), "transfers");
    over(
        red.post(
            &format!("{C}/copies"),
            json!({"from": "*:out", "to": "./copy"}),
        ),
        "transfers",
    );
    both.blue.send("PUT", "/v1/files?path=new", b"new").ok();
    gather(red, json!({"plugin": "periodic"}));
    assert_eq!(flush(red), [""; 0]);

    drop(upload);
    wait_until("the transfer is free", || {
        red.get("/v1/files?path=out/log").text() == "kept\n"
    });
}

#[test]
fn upload_that_does_not_fit_leaves_the_old_file_and_deleting_makes_room() {
    let Neighbours {
        red,
        blue,
        server: _server,
        ..
    } = Neighbours::start(json!({"disk": "1MiB"}));
    let (first, second) = (vec![1; 600_000], vec![2; 1_100_000]);
    red.send("PUT", "/v1/files?path=a", &first).ok();
    over(red.send("PUT", "/v1/files?path=a", &second), "disk");
    over(red.send("PUT", "/v1/files?path=b", &first), "disk");
    assert_eq!(red.get("/v1/files?path=a").ok().body, first);
    blue.send("PUT", "/v1/files?path=a", &second).ok();

    red.delete("/v1/files?path=a").ok();
    red.send("PUT", "/v1/files?path=b", &first).ok();
}

#[test]
fn empty_folders_and_uploaded_plugins_take_disk_too() {
    let Neighbours {
        red,
        server: _server,
        ..
    } = Neighbours::start(json!({"disk": "200KiB"}));
    over(
        red.send(
            "PUT",
            &format!("/v1/folders?path={}deep", "d/".repeat(60)),
            b"",
        ),
        "disk",
    );
    upload(&red, "rogue-policy");
    over(red.send("PUT", "/v1/files?path=a", &[0; 120_000]), "disk");
    over(
        red.send("PUT", "/v1/plugins/other", &component("rogue-provider")),
        "disk",
    );
}

#[test]
fn job_on_a_full_disk_says_so_keeps_its_node_and_goes_on_when_there_is_room() {
    let both = Neighbours::start(json!({"disk": "16MiB"}));
    let (red, node) = (&both.red, one_node(&both.red));
    gather(red, json!({"plugin": "periodic"}));
    shell(red, &node, "mkdir out; truncate -s 20M out/big");
    over(
        red.post(
            &format!("{C}/copies"),
            json!({"from": "*:out", "to": "./copy"}),
        ),
        "disk",
    );
    assert!(flush(red)[0].contains("over the quota `disk`"));
    assert_eq!(
        both.metric("job_failing", "cluster=\"c\",sync_job=\"out\""),
        Some(1.0)
    );
    assert_eq!(
        red.post(&format!("{C}/down"), json!({})).ok().json()[0]["terminated"],
        false
    );
    red.get("/v1/files?path=out/big").is(404);

    both.set(json!({}));
    assert_eq!(flush(red), [""; 0]);
    assert_eq!(red.get("/v1/files?path=out/big").ok().body.len(), 20 << 20);
}

#[test]
fn job_outlasts_a_debt_of_processor_time_without_failing() {
    let both = Neighbours::start(json!({}));
    let (red, node) = (&both.red, one_node(&both.red));
    gather(red, json!({"plugin": "live"}));
    shell(red, &node, "mkdir out; echo first >out/log");
    wait_until("the job runs", || {
        red.get("/v1/files?path=out/log").text() == "first\n"
    });
    let script = "until [ -e \"$0\" ]; do sleep 0.05; done; echo second >>out/log";
    let go = both.server.sandbox.path("go");
    let order = json!({"argv": ["sh", "-c", script, go]}).to_string();
    let (_, mut command) = red.open("POST", &format!("{C}/nodes/{node}/exec"), order.as_bytes());

    both.set(json!({"plugin_cpu": 0.001}));
    red.send("PUT", "/v1/plugins/dear", &uncompiled());
    wait_until("red is in debt", || {
        red.get(&format!("{C}/nodes")).status == 429
    });
    std::fs::write(go, "").unwrap();
    std::io::copy(&mut command, &mut std::io::sink()).unwrap();
    wait_until("the change is seen", || {
        red.get(&format!("{C}/jobs")).ok().json()[0]["hops"][0]["outstanding"]["files"] == 1
    });

    both.set(json!({}));
    wait_until("the change arrives", || {
        red.get("/v1/files?path=out/log").text() == "first\nsecond\n"
    });
    assert!(!red.get("/v1/events").ok().text().contains("fail"));
}

#[test]
fn file_whose_whole_path_is_too_long_for_the_system_takes_disk_too() {
    let Neighbours {
        red,
        server: _server,
        ..
    } = Neighbours::start(json!({"disk": "1MiB"}));
    let folder = format!("/v1/files?path={}", format!("{:0254}/", 0).repeat(16));
    red.send("PUT", &format!("{folder}a"), &[1; 600_000]).ok();
    over(
        red.send("PUT", &format!("{folder}b"), &[1; 600_000]),
        "disk",
    );
}

#[test]
fn folder_that_a_node_sent_as_unreadable_takes_disk_too() {
    let both = Neighbours::start(json!({"disk": "1MiB"}));
    // Root reads it anyway.
    let unprivileged = rustix::process::geteuid()
        .is_root()
        .then_some(["--bounding-set=-all", "--inh-caps=-all"]);
    let (_, sandbox) = both.server.stop(rustix::process::Signal::TERM);
    let mut serve = sandbox.program("setpriv");
    serve.args(unprivileged.iter().flatten()).args([
        Sandbox::BINARY,
        "serve",
        "--listen=127.0.0.1:0",
    ]);
    let process = serve
        .args(["--tenants=tenants.yaml", "--state=state"])
        .start();
    let server = Server::once_listening(process, sandbox);
    let red = server.writer("red");
    red.send("PUT", "/v1/files?path=shut/a", &[1; 600_000]).ok();
    server
        .sandbox
        .program("chmod")
        .args(["0", "state/files/red/shut"])
        .run()
        .ok();
    over(red.send("PUT", "/v1/files?path=b", &[1; 600_000]), "disk");
    red.delete("/v1/files?path=shut&recursive=true").ok();
}

#[test]
fn folders_above_a_copy_take_disk_too() {
    let Neighbours {
        red,
        server: _server,
        ..
    } = Neighbours::start(json!({"disk": "200KiB"}));
    red.put(C, local_cluster(0)).ok();
    red.send("PUT", "/v1/folders?path=empty", b"").ok();
    over(
        red.post(
            &format!("{C}/copies"),
            json!({"from": "empty", "to": "d/".repeat(60)}),
        ),
        "disk",
    );
}

#[test]
#[ignore = "needs docker-registry"]
fn plugin_from_a_registry_is_cached_only_if_it_fits() {
    let (registry, sandbox) = (Registry::start(), Sandbox::new());
    let name = registry.name("team/mine:1");
    sandbox.run(&["plugin", "push", "local", &name]).ok();
    let defaults = json!({"registries": [registry.address.to_string()]});
    let tenants = json!({"red": {"quotas": {"disk": "64KiB"}}, "blue": {}});
    sandbox.write(
        "tenants.yaml",
        json!({"defaults": defaults, "tenants": tenants}).to_string(),
    );
    let server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    for (tenant, fits) in [("red", false), ("blue", true)] {
        server
            .writer(tenant)
            .put(C, json!({"provider": {"plugin": name}}))
            .ok();
        let mut find = server.sandbox.program("find");
        let large = find
            .args([&format!("state/tenants/{tenant}"), "-size", "+64k"])
            .run()
            .ok()
            .text();
        assert_eq!(!large.is_empty(), fits, "{large}");
    }
}

#[test]
fn job_follows_no_more_nodes_than_the_quota_whatever_the_provider_lists() {
    let both = Neighbours::start(json!({}));
    let red = &both.red;
    upload(red, "rogue-provider");
    let provider =
        json!({"plugin": "uploaded:rogue-provider", "config": {"do": {"throng": [101, []]}}});
    red.put(C, json!({"provider": provider})).ok();
    gather(red, json!({"plugin": "live"}));
    assert!(flush(red)[0].contains("over the quota `nodes`"));
    let all = || {
        red.get(&format!("{C}/jobs")).ok().json()[0]["hops"]
            .as_array()
            .unwrap()
            .clone()
    };
    let hops = || all().iter().filter(|hop| hop["node"].is_string()).count();
    assert_eq!(hops(), 0);
    both.set(json!({"nodes": 101}));
    wait_until("all are followed", || hops() == 101);
}

#[test]
fn globs_listings_and_dry_runs_take_memory_and_give_it_back() {
    let both = Neighbours::start(json!({"memory": "1MiB"}));
    let red = &both.red;
    let node = one_node(red);
    let globs = |count| Vec::from_iter((0..count).map(|n| format!("{}{n}", "?".repeat(250))));
    let job = |count| json!({"from": "*:none", "to": "./out", "exclude": globs(count)});
    let copy = |more: Value| {
        let mut order = json!({"from": "*:out", "to": "./copy", "mode": "sync", "dry_run": true});
        order
            .as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        red.post(&format!("{C}/copies"), order)
    };
    red.put(&format!("{C}/jobs/a"), job(10)).ok();
    over(red.put(&format!("{C}/jobs/b"), job(10)), "memory");
    over(copy(json!({"exclude": globs(10)})), "memory");
    red.delete(&format!("{C}/jobs/a?force=true")).ok();
    both.wait_until_red_uses("memory", 0);

    // The listing of these fits, and the reply that names them all does not.
    shell(
        red,
        &node,
        "mkdir out; cd out; for n in $(seq 1000); do : >$(printf %0200d $n); done",
    );
    over(copy(json!({})), "memory");
    shell(
        red,
        &node,
        "cd out; for n in $(seq 1001 3000); do : >$(printf %0200d $n); done",
    );
    over(copy(json!({"dry_run": false})), "memory");
    both.wait_until_red_uses("memory", 0);
    both.set(json!({}));
    copy(json!({})).ok();
}

#[test]
fn flush_waits_for_the_memory_of_plugins_where_another_request_is_refused() {
    let both = Neighbours::start(json!({}));
    let red = &both.red;
    let node = one_node(red);
    gather(red, json!({"plugin": "live"}));
    shell(red, &node, "mkdir out; echo kept >out/log");
    both.set(json!({"calls": 1, "plugin_memory": "3MiB"}));
    std::thread::scope(|scope| {
        let flushes = Vec::from_iter((0..8).map(|_| scope.spawn(|| flush(red))));
        flushes
            .into_iter()
            .for_each(|errors| assert_eq!(errors.join().unwrap(), [""; 0]));
    });
}
