//! What the server keeps: clusters, jobs, plugins, tokens, events and the audit log.

mod audit;
mod clusters;
mod database;
mod events;
mod owner_jobs;
mod plugins;
mod restarts;
mod tenants;
mod tokens;

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Client, LOCAL_TENANTS, Server, local_cluster};
use crate::harness::{repository, wait_until};

const MAIN: &str = "/v1/clusters/main";
const JOB: &str = "/v1/clusters/main/jobs/out";
const LIVE: &str = "providers/components/live.wasm";
const PERIODIC: &str = "providers/components/periodic.wasm";
const LOCAL: &str = "providers/components/local.wasm";
const ROGUE_PROVIDER: &str = "tests/plugins/components/rogue-provider.wasm";

fn component(path: &str) -> Vec<u8> {
    fs::read(repository(path)).unwrap()
}

/// Returns the digest.
#[track_caller]
fn upload(client: &Client, name: &str, component: &[u8]) -> Value {
    let plugin = client
        .send("PUT", &format!("/v1/plugins/{name}"), component)
        .ok()
        .json();
    plugin["versions"].as_array().unwrap().last().unwrap()["digest"].clone()
}

/// Pulls every node's `out` into `results`. Under `periodic`, only a node's first pass and a flush copy.
fn job(plugin: &str) -> Value {
    json!({"from": "*:out", "to": "results", "policy": {"plugin": plugin}})
}

/// A cluster whose provider, the upload `rogue`, counts its listings in its state.
fn counter() -> Value {
    json!({"provider": {"plugin": "uploaded:rogue", "config": {"do": {"throttle": 0}}}})
}

#[track_caller]
fn count(client: &Client, cluster: &str) -> u32 {
    let nodes = client
        .get(&format!("/v1/clusters/{cluster}/nodes"))
        .ok()
        .json();
    nodes[0]["tags"]["result"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

fn column(rows: &[Value], key: &str) -> Vec<Value> {
    rows.iter().map(|row| row[key].clone()).collect()
}

/// One tenant's cluster `main`, of one local node.
struct Site {
    client: Client,
    /// The node's folder `out`.
    source: PathBuf,
    results: PathBuf,
}

impl Site {
    fn new(server: &Server, tenant: &str) -> Self {
        let client = server.writer(tenant);
        client.put(MAIN, local_cluster(1)).ok();
        client.post(&format!("{MAIN}/up"), json!({})).ok();
        let clusters = fs::read_dir(
            server
                .sandbox
                .path(format!("state/tenants/{tenant}/clusters")),
        );
        let mut homes = clusters
            .unwrap()
            .map(|entry| entry.unwrap().path().join("local-nodes/local-1/home"));
        let source = homes.find(|home| home.exists()).unwrap().join("out");
        fs::create_dir(&source).unwrap();
        Self {
            client,
            source,
            results: server.folder(tenant).join("results"),
        }
    }

    /// A new server, with red's job `out` past its first pass.
    fn with_job(plugin: &str) -> (Server, Self) {
        let server = Server::start(LOCAL_TENANTS);
        let site = Self::new(&server, "red");
        site.start_job(plugin);
        (server, site)
    }

    /// Returns once the node's first pass has ended, and so what is written next is outstanding.
    fn start_job(&self, plugin: &str) {
        self.write("first");
        self.client.put(JOB, job(plugin)).ok();
        wait_until("the first pass has ended", || {
            !self.events("pass-finished").is_empty()
        });
    }

    fn restart(&mut self, server: Server, signal: Signal) -> Server {
        let server = server.restart(signal);
        self.client.url.clone_from(&server.url);
        server
    }

    fn write(&self, name: &str) {
        fs::write(self.source.join(name), name).unwrap();
    }

    fn has(&self, name: &str) -> bool {
        fs::read(self.results.join(name)).is_ok_and(|found| found == name.as_bytes())
    }

    /// Writes a file, and waits until the job has copied it unasked.
    #[track_caller]
    fn sees_copied(&self, name: &str) {
        self.write(name);
        wait_until(&format!("{name} is copied"), || self.has(name));
    }

    #[track_caller]
    fn status(&self) -> Value {
        self.client.get(&format!("{MAIN}/jobs")).ok().json()[0].clone()
    }

    fn events(&self, kind: &str) -> Vec<Value> {
        let mut events = self.client.get("/v1/events").ok().lines();
        events.retain(|event| event["event"] == kind);
        events
    }
}

/// Returns once the server has the new file in force.
fn set_tenants(server: &Server, tenants: &str) {
    fs::rename(
        server.sandbox.write("next.yaml", tenants),
        server.sandbox.path("tenants.yaml"),
    )
    .unwrap();
    server.operator().post("/v1/reload", json!({})).ok();
}
