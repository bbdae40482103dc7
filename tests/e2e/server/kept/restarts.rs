//! A server that is killed, or asked to stop.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::*;

/// False if no reply comes, as from a server that is killed meanwhile.
fn is_acknowledged(client: &Client, path: &str, body: &str) -> bool {
    let mut reply = String::new();
    let exchange = TcpStream::connect(&client.url["http://".len()..]).and_then(|mut stream| {
        stream.write_all((client.head("PUT", path, body.len()) + body).as_bytes())?;
        stream.read_to_string(&mut reply)
    });
    assert!(
        reply.len() < 12 || reply.starts_with("HTTP/1.1 200"),
        "{reply}"
    );
    exchange.is_ok() && reply.len() >= 12
}

#[test]
fn kill_amid_writes_loses_none_that_was_acknowledged() {
    let mut server =
        Server::start("version: 1\ntenants: {red: {quotas: {jobs: 10000, request_rate: 10000}}}");
    let (mut red, body) = (server.writer("red"), job("periodic").to_string());
    let clusters = ["a", "b", "c"].map(|name| (format!("/v1/clusters/{name}"), AtomicU32::new(0)));
    clusters
        .iter()
        .for_each(|(cluster, _)| _ = red.put(cluster, local_cluster(0)).ok());
    for round in 1..=3 {
        std::thread::scope(|scope| {
            for (cluster, done) in &clusters {
                let (red, body) = (&red, &body);
                scope.spawn(move || {
                    while is_acknowledged(
                        red,
                        &format!("{cluster}/jobs/{}", done.load(SeqCst)),
                        body,
                    ) {
                        done.fetch_add(1, SeqCst);
                    }
                });
            }
            wait_until("all are writing", || {
                clusters
                    .iter()
                    .all(|(_, done)| done.load(SeqCst) >= round * 5)
            });
            server.process.signal(Signal::KILL);
        });
        server = server.restart(Signal::KILL);
        red.url.clone_from(&server.url);
        let audited = column(&server.operator().get("/v1/audit").ok().list(), "target");
        for (cluster, done) in &clusters {
            let mut jobs = red.get(&format!("{cluster}/jobs")).ok().list();
            jobs.retain(|job| job["watching"] == true);
            for name in 0..done.load(SeqCst) {
                assert!(
                    column(&jobs, "job").contains(&name.to_string().into()),
                    "{cluster} lacks {name}"
                );
                assert!(
                    audited.contains(&format!("{cluster}/jobs/{name}").into()),
                    "{cluster} {name}"
                );
            }
        }
    }
}

#[test]
fn after_a_kill_everything_is_there_and_jobs_resume_unasked() {
    let server = Server::start(LOCAL_TENANTS);
    let mut site = Site::new(&server, "red");
    let first = upload(&site.client, "mine", &component(PERIODIC));
    site.start_job("uploaded:mine");
    let second = upload(&site.client, "mine", &component(LIVE));
    site.client
        .post("/v1/plugins/mine/activate", json!({}))
        .ok();
    site.client
        .patch(
            &format!("{MAIN}/nodes/local-1/tags"),
            json!({"stage": "two"}),
        )
        .ok();
    site.client.put("/v1/clusters/gone", local_cluster(0)).ok();
    site.client.delete("/v1/clusters/gone").ok();
    let before = site.client.get(MAIN).ok().json();

    let (_, sandbox) = server.stop(Signal::KILL);
    site.write("meanwhile");
    let server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    wait_until("the job has caught up", || site.has("meanwhile"));
    site.sees_copied("later");

    site.client.url.clone_from(&server.url);
    assert_eq!(site.client.get(MAIN).ok().json(), before);
    site.client.get("/v1/clusters/gone").is(404);
    assert_eq!(
        site.client
            .get(&format!("{MAIN}/nodes?tag=stage=two"))
            .ok()
            .list()
            .len(),
        1
    );
    assert_eq!(site.status()["policy_digest"], second);
    assert_eq!(
        site.client
            .post("/v1/plugins/mine/rollback", json!({}))
            .ok()
            .json()["active"],
        first
    );
}

#[test]
fn sigterm_flushes_every_tenant_first() {
    let (server, red) = Site::with_job("periodic");
    let blue = Site::new(&server, "blue");
    blue.start_job("periodic");
    [&red, &blue].iter().for_each(|site| site.write("last"));
    server.process.signal(Signal::TERM);
    server.process.wait().ok();
    assert!(red.has("last") && blue.has("last"));
}

#[test]
fn flush_that_fails_at_sigterm_names_its_tenant_and_stops_no_other() {
    let (server, red) = Site::with_job("periodic");
    let blue = Site::new(&server, "blue");
    blue.start_job("periodic");
    fs::remove_dir_all(&red.results).unwrap();
    fs::write(&red.results, "not a folder").unwrap();
    blue.write("last");
    server.process.signal(Signal::TERM);
    let log = server.process.wait().exits(1).stderr;
    assert!(
        log.lines()
            .any(|line| line.contains("not flushed") && line.contains(r#""tenant":"red""#)),
        "{log}"
    );
    assert!(blue.has("last"));
}

#[test]
fn cluster_that_cannot_open_counts_as_a_failed_flush_at_sigterm() {
    let server = Server::start(LOCAL_TENANTS);
    let (site, mut config) = (Site::new(&server, "red"), local_cluster(1));
    config["limits"] = json!({"memory": "64MiB"});
    site.client.put(MAIN, config).ok();
    site.start_job("periodic");
    set_tenants(
        &server,
        &LOCAL_TENANTS.replace("red: {}", "red: {limits: {memory: 32MiB}}"),
    );
    server
        .stop(Signal::TERM)
        .0
        .exits(1)
        .says("not flushed: the job never started");
}

#[test]
fn tenant_whose_provider_hangs_holds_up_neither_the_start_nor_others_nor_its_own_removal() {
    let (server, mut red) = Site::with_job("live");
    let blue = server.writer("blue");
    upload(&blue, "rogue", &component(ROGUE_PROVIDER));
    let hanging = json!({
        "provider": {"plugin": "uploaded:rogue", "config": {"do": "sleep"}},
        "sync": {"out": job("periodic")},
    });
    // It is stored before its nodes are listed, and so no reply ever comes.
    let (mut stream, body) = (blue.connect(), hanging.to_string());
    stream
        .write_all((blue.head("PUT", MAIN, body.len()) + &body).as_bytes())
        .unwrap();
    wait_until("it is stored", || {
        !blue.get("/v1/clusters").ok().list().is_empty()
    });

    let server = red.restart(server, Signal::KILL);
    server.anonymous().get("/readyz").ok();
    red.sees_copied("later");
    set_tenants(&server, &LOCAL_TENANTS.replace("  blue: {}\n", ""));
    server.stop(Signal::TERM).0.ok();
}

#[test]
fn job_that_cannot_start_is_tried_again_unasked() {
    let (server, site) = Site::with_job("live");
    let (_, sandbox) = server.stop(Signal::TERM);
    let records = site.source.ancestors().nth(4).unwrap().join("jobs");
    let mut records = fs::read_dir(records)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let record = records
        .find(|path| path.extension() == Some("json".as_ref()))
        .unwrap();
    fs::write(&record, "damaged").unwrap();
    let mut server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    server.process.wait_for("is damaged");
    fs::remove_file(record).unwrap();
    site.sees_copied("later");
}
