//! The quotas on moving files. A request is refused at one, a job waits, and neither loses anything.

use super::*;

#[test]
fn command_takes_the_last_transfer_and_a_flush_still_runs() {
    let both = Neighbours::start(json!({"transfers": 1}));
    let (red, node) = (&both.red, one_node(&both.red));
    let argv = ["sh", "-c", "mkdir out; echo kept >out/log; echo written; exec sleep 600"];
    let (_, mut command) =
        red.open("POST", &format!("{C}/nodes/{node}/exec"), json!({"argv": argv}).to_string().as_bytes());
    std::io::BufRead::read_line(&mut command, &mut String::new()).unwrap();

    over(red.send("PUT", "/v1/files?path=new", b"new"), "transfers");
    over(red.post(&format!("{C}/copies"), json!({"from": "*:out", "to": "./copy"})), "transfers");
    both.blue.send("PUT", "/v1/files?path=new", b"new").ok();
    gather(red, json!({"plugin": "periodic"}));
    assert_eq!(flush(red), [""; 0]);

    drop(command);
    wait_until("the transfer is free", || red.get("/v1/files?path=out/log").text() == "kept\n");
}

#[test]
fn upload_that_does_not_fit_leaves_the_old_file_and_deleting_makes_room() {
    let Neighbours { red, blue, server: _server, .. } = Neighbours::start(json!({"disk": "1MiB"}));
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
    let Neighbours { red, server: _server, .. } = Neighbours::start(json!({"disk": "200KiB"}));
    over(red.send("PUT", &format!("/v1/folders?path={}deep", "d/".repeat(60)), b""), "disk");
    upload(&red, "rogue-policy");
    over(red.send("PUT", "/v1/files?path=a", &[0; 120_000]), "disk");
    over(red.send("PUT", "/v1/plugins/other", &component("rogue-provider")), "disk");
}

#[test]
fn job_on_a_full_disk_says_so_keeps_its_node_and_goes_on_when_there_is_room() {
    let both = Neighbours::start(json!({"disk": "16MiB"}));
    let (red, node) = (&both.red, one_node(&both.red));
    gather(red, json!({"plugin": "periodic"}));
    shell(red, &node, "mkdir out; truncate -s 20M out/big");
    over(red.post(&format!("{C}/copies"), json!({"from": "*:out", "to": "./copy"})), "disk");
    assert!(flush(red)[0].contains("over the quota `disk`"));
    assert_eq!(both.metric("job_failing", "cluster=\"c\",sync_job=\"out\""), Some(1.0));
    assert_eq!(red.post(&format!("{C}/down"), json!({})).ok().json()[0]["terminated"], false);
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
    wait_until("the job runs", || red.get("/v1/files?path=out/log").text() == "first\n");
    let script = "until [ -e \"$0\" ]; do sleep 0.05; done; echo second >>out/log";
    let go = both.server.sandbox.path("go");
    let order = json!({"argv": ["sh", "-c", script, go]}).to_string();
    let (_, mut command) = red.open("POST", &format!("{C}/nodes/{node}/exec"), order.as_bytes());

    both.set(json!({"plugin_cpu": 0.001}));
    red.send("PUT", "/v1/plugins/dear", &uncompiled());
    wait_until("red is in debt", || red.get(&format!("{C}/nodes")).status == 429);
    std::fs::write(go, "").unwrap();
    std::io::copy(&mut command, &mut std::io::sink()).unwrap();
    wait_until("the change is seen", || {
        red.get(&format!("{C}/jobs")).ok().json()[0]["hops"][0]["outstanding"]["files"] == 1
    });

    both.set(json!({}));
    wait_until("the change arrives", || red.get("/v1/files?path=out/log").text() == "first\nsecond\n");
    assert!(!red.get("/v1/events").ok().text().contains("fail"));
}
