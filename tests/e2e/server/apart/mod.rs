//! What one tenant, or one tenant's trouble, cannot do to the server and the others.

mod leaks;
mod misuse;
mod successors;
mod tracks;
mod troubles;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Client, LOCAL_TENANTS, Server, local_cluster};
use crate::harness::{Sandbox, repository, wait_until};

const C: &str = "/v1/clusters/c";

/// Tenants that may all have local nodes.
fn roll(tenants: Value) -> String {
    json!({"defaults": {"grants": {"connect": {"local": true}}}, "tenants": tenants}).to_string()
}

fn reload(server: &Server, tenants: Value) -> Value {
    std::fs::rename(
        server.sandbox.write("next.yaml", roll(tenants)),
        server.sandbox.path("tenants.yaml"),
    )
    .unwrap();
    server.operator().post("/v1/reload", json!({})).ok().json()
}

/// Returns the id of its first node.
fn bring_up(client: &Client, cluster: &str, config: Value) -> String {
    client.put(cluster, config).ok();
    let grown = client.post(&format!("{cluster}/up"), json!({})).ok().json();
    grown[0]["nodes"][0]["id"].as_str().unwrap().to_owned()
}

fn exec_path(node: &str) -> String {
    format!("{C}/nodes/{node}/exec")
}

fn megabytes(server: &Server, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    status
        .split(field)
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<u64>()
        .unwrap()
        >> 10
}
