//! The commands, with `--server`.

mod connecting;
mod file_jobs;
mod on_nodes;
mod plugins;
mod same;

use serde_json::{Value, json};

use super::{LOCAL_TENANTS, Server};
use crate::harness::Sandbox;

/// Another machine, which has nothing but the server's URL and a token of the tenant `red`.
fn user_of(server: &Server) -> Sandbox {
    let mut user = user_of_owner(server);
    user.set(
        "NODEFERRY_TOKEN",
        server.token(&["--tenant", "red", "--role", "write"]),
    );
    user
}

/// Local nodes, and a job that copies only when it is flushed.
fn config(count: u32) -> Value {
    let dormant = json!({"plugin": "periodic", "config": {"every": "1h"}});
    json!({
        "cluster": "test",
        "provider": {"plugin": "local"},
        "node_types": {"worker": {"count": count}},
        "sync": {"job": {"from": "*:out", "to": "results/{node}", "policy": dormant}},
    })
}

/// A server, and a user who has brought up one node on it.
fn one_node() -> (Server, Sandbox, String) {
    let server = Server::start(LOCAL_TENANTS);
    let user = user_of(&server);
    user.write("nodeferry.yaml", config(1).to_string());
    user.run(&["up"]).ok();
    let node = user.node_ids().remove(0);
    (server, user, node)
}

/// Another machine, with no token, config or kubeconfig.
fn user_of_owner(owner: &Server) -> Sandbox {
    let mut user = Sandbox::new();
    user.set("NODEFERRY_SERVER", &owner.url);
    user
}
