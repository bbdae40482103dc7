//! Red has a tight quota, meets it and is told its name. Blue, with the defaults, notices nothing.

mod metrics;
mod plugins;
mod requests;
mod work;

use std::io::Write;

use serde_json::{Value, json};

use super::rig::Stream;
use super::{Client, Response, Server, local_cluster};
use crate::harness::{repository, wait_until};

const C: &str = "/v1/clusters/c";
/// Makes the rogue provider commit its deed.
const MISBEHAVE: &str = "/v1/clusters/c/nodes?tag=misbehave=now";

struct Neighbours {
    server: Server,
    red: Client,
    blue: Client,
    /// Subject to no quota of requests.
    operator: Client,
}

fn tenants(quotas: &Value) -> String {
    let tenants = json!({"red": {"quotas": quotas}, "blue": {}});
    json!({"version": 1, "defaults": {"grants": {"connect": {"local": true}}}, "tenants": tenants})
        .to_string()
}

impl Neighbours {
    fn start(quotas_of_red: Value) -> Self {
        let server = Server::start(&tenants(&quotas_of_red));
        Self {
            red: server.writer("red"),
            blue: server.writer("blue"),
            operator: server.operator(),
            server,
        }
    }

    fn set(&self, quotas_of_red: Value) {
        let next = self
            .server
            .sandbox
            .write("next.yaml", tenants(&quotas_of_red));
        std::fs::rename(next, self.server.sandbox.path("tenants.yaml")).unwrap();
        self.operator.post("/v1/reload", json!({})).ok();
    }

    /// One of red's metrics. `labels` are those after `tenant`.
    fn metric(&self, name: &str, labels: &str) -> Option<f64> {
        let comma = if labels.is_empty() { "" } else { "," };
        sample(
            &self.operator.get("/metrics").ok().text(),
            &format!("{name}{{tenant=\"red\"{comma}{labels}}}"),
        )
    }

    fn wait_until_red_uses(&self, quota: &str, amount: u32) {
        let labels = format!("quota=\"{quota}\"");
        wait_until(&format!("{amount} {quota} are in use"), || {
            self.metric("quota_used", &labels) == Some(amount.into())
        });
    }
}

fn sample(metrics: &str, series: &str) -> Option<f64> {
    let lead = format!("nodeferry_{series} ");
    metrics
        .lines()
        .find_map(|line| line.strip_prefix(&lead))
        .map(|value| value.parse().unwrap())
}

/// Asserts a refusal that names `quota`, in its field and in its message.
#[track_caller]
fn over(response: Response, quota: &str) -> Response {
    let response = response.is(if quota.ends_with("_size") { 413 } else { 429 });
    assert_eq!(response.json()["error"]["quota"], quota, "{response}");
    response.says(&format!("over the quota `{quota}`"))
}

fn component(name: &str) -> Vec<u8> {
    let components = repository("tests/plugins/components");
    std::fs::read(components.join(format!("{name}.wasm"))).unwrap()
}

/// The rogue policy with a section of its own, so that no cache has it.
fn uncompiled() -> Vec<u8> {
    let mark = format!(
        "{:>64}",
        format!("{:?}", std::time::UNIX_EPOCH.elapsed().unwrap())
    );
    [
        &component("rogue-policy")[..],
        &[0, 65, 64],
        mark.as_bytes(),
    ]
    .concat()
}

fn upload(client: &Client, name: &str) {
    client
        .send("PUT", &format!("/v1/plugins/{name}"), &component(name))
        .ok();
}

/// Makes `c` a cluster that lists nothing, and commits `deed` at [`MISBEHAVE`].
fn employ_rogue(client: &Client, deed: Value) {
    upload(client, "rogue-provider");
    let provider =
        json!({"plugin": "uploaded:rogue-provider", "config": {"do": deed, "when": "misbehave"}});
    client.put(C, json!({"provider": provider})).ok();
}

/// Makes `c` a cluster of one local node, and returns its id.
fn one_node(client: &Client) -> String {
    client.put(C, local_cluster(1)).ok();
    client.post(&format!("{C}/up"), json!({})).ok().json()[0]["nodes"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn shell(client: &Client, node: &str, script: &str) {
    let lines = client
        .post(
            &format!("{C}/nodes/{node}/exec"),
            json!({"argv": ["sh", "-c", script]}),
        )
        .ok()
        .lines();
    assert_eq!(lines.last(), Some(&json!({"exit": 0})));
}

/// Starts the job `out`, which gathers the nodes' folders of that name.
fn gather(client: &Client, policy: Value) {
    client
        .put(
            &format!("{C}/jobs/out"),
            json!({"from": "*:out", "to": "./out", "policy": policy}),
        )
        .ok();
}

/// The errors of the hops.
fn flush(client: &Client) -> Vec<String> {
    let hops = client.post(&format!("{C}/flush"), json!({})).ok().list();
    assert!(!hops.is_empty());
    hops.iter()
        .filter_map(|hop| hop["error"].as_str().map(str::to_owned))
        .collect()
}

/// Sends a GET, which lasts until it is answered or the result is dropped.
fn begin(client: &Client, path: &str) -> Box<dyn Stream> {
    let mut stream = client.connect();
    stream
        .write_all(client.head("GET", path, 0).as_bytes())
        .unwrap();
    stream
}
