//! What a tenant may do, and that it can do no more.

mod account;
mod buckets;
mod file;
mod folders;
mod narrowing;
mod plugins;
mod pods;

use std::fs;

use serde_json::{Value, json};

use super::{Client, LOCAL_TENANTS, Response, Server, local_cluster};
use crate::harness::{Run, Sandbox, WebServer, repository, wait_until, web_response};

/// Every tenant's cluster has this one name, which must join nothing.
const C: &str = "/v1/clusters/same";

fn component(path: &str) -> Vec<u8> {
    fs::read(repository(path)).unwrap()
}

fn greeter() -> WebServer {
    WebServer::start("127.0.0.1:0", |_| web_response(200, "", "hello"))
}

fn serve(sandbox: Sandbox, tenants: &Value) -> Server {
    sandbox.write("tenants.yaml", tenants.to_string());
    Server::start_in(sandbox, &["--listen", "127.0.0.1:0"])
}

#[track_caller]
fn upload_rogue(client: &Client) {
    client
        .send(
            "PUT",
            "/v1/plugins/rogue",
            &component("tests/plugins/components/rogue-provider.wasm"),
        )
        .ok();
}

fn rogue(deed: Value) -> Value {
    json!({"provider": {"plugin": "uploaded:rogue", "config": {"do": deed}}})
}

/// Makes the cluster afresh, and lists its nodes: that is when the rogue provider does its deed.
#[track_caller]
fn nodes_of(client: &Client, config: Value) -> Response {
    client.delete(&format!("{C}?force=true"));
    client.put(C, config).ok();
    client.get(&format!("{C}/nodes"))
}

/// What came of a deed that succeeded.
#[track_caller]
fn result(nodes: Response) -> Value {
    serde_json::from_str(nodes.ok().json()[0]["tags"]["result"].as_str().unwrap()).unwrap()
}

/// Brings up a cluster of one node, and returns its id.
#[track_caller]
fn one_node(client: &Client, config: Value) -> String {
    client.put(C, config).ok();
    client.post(&format!("{C}/up"), json!({})).ok();
    client.get(&format!("{C}/nodes")).ok().json()[0]["id"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn exec(client: &Client, node: &str, script: &str) -> Response {
    client.post(
        &format!("{C}/nodes/{node}/exec"),
        json!({"argv": ["sh", "-c", script]}),
    )
}

#[track_caller]
fn shell(client: &Client, node: &str, script: &str) {
    let lines = exec(client, node, script).ok().lines();
    assert_eq!(lines.last(), Some(&json!({"exit": 0})), "{lines:?}");
}

fn sync(client: &Client, from: &str, to: &str) -> Response {
    client.post(
        &format!("{C}/copies"),
        json!({"from": from, "to": to, "mode": "sync"}),
    )
}

/// Why a copy that was accepted failed, if it did.
#[track_caller]
fn failure(copy: Response) -> Option<String> {
    copy.ok().json()["transfers"][0]["error"]
        .as_str()
        .map(str::to_owned)
}
