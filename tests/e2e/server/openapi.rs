//! The OpenAPI document: it keeps what was released, and no input that it suggests makes a 5xx.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{LOCAL_TENANTS, Server, local_cluster};
use crate::harness::{Namespace, Pod, Run};

/// As release 0.1 served it. Never regenerate it.
const RELEASED: &str = include_str!("../../fixtures/0.1/openapi.json");

/// Each with its method and path.
pub(super) fn operations(document: &Value) -> Vec<(String, &str, &Value)> {
    let mut all = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let methods = methods.as_object().unwrap();
        all.extend(
            methods
                .iter()
                .map(|(method, operation)| (method.to_uppercase(), path.as_str(), operation)),
        );
    }
    all
}

/// All that a client may rely on, a line each, whatever the schemas are called.
struct Promises<'a> {
    document: &'a Value,
    made: BTreeSet<String>,
    /// What a client must send: the request or object, and its parameter or field.
    demands: BTreeSet<(String, String)>,
}

impl<'a> Promises<'a> {
    fn of(document: &'a Value) -> Self {
        let mut promises = Self {
            document,
            made: BTreeSet::new(),
            demands: BTreeSet::new(),
        };
        for (method, path, operation) in operations(document) {
            let at = format!("{method} {path}");
            promises.made.insert(format!(
                "{at} is {} for {}",
                operation["operationId"], operation["x-role"]
            ));
            for parameter in operation["parameters"].as_array().unwrap() {
                let name = format!("{} {}", parameter["in"], parameter["name"]);
                promises.schema(format!("{at} {name}"), &parameter["schema"], true);
                promises
                    .demands
                    .extend((parameter["required"] == true).then(|| (at.clone(), name)));
            }
            promises.content(&format!("{at} takes"), &operation["requestBody"], true);
            for (status, reply) in operation["responses"].as_object().unwrap() {
                promises.content(&format!("{at} gives {status}"), reply, false);
            }
            promises.made.insert(at);
        }
        promises
    }

    fn resolve(&self, item: &'a Value) -> &'a Value {
        item["$ref"].as_str().map_or(item, |to| {
            self.document
                .pointer(&to[1..])
                .expect("a $ref leads nowhere")
        })
    }

    fn content(&mut self, at: &str, body: &'a Value, is_input: bool) {
        self.made.extend((!body.is_null()).then(|| at.to_owned()));
        for (media_type, content) in self.resolve(body)["content"]
            .as_object()
            .into_iter()
            .flatten()
        {
            self.schema(format!("{at} {media_type}"), &content["schema"], is_input);
        }
    }

    fn schema(&mut self, at: String, schema: &'a Value, is_input: bool) {
        let schema = self.resolve(schema);
        let each = |key| match &schema[key] {
            Value::Array(items) => items.iter().collect(),
            item => Vec::from_iter((!item.is_null()).then_some(item)),
        };
        self.made.extend(
            each("type")
                .iter()
                .map(|name| format!("{at} has type {name}")),
        );
        self.made.extend(
            [each("enum"), each("const")]
                .concat()
                .iter()
                .map(|value| format!("{at} may be {value}")),
        );
        for name in each("required") {
            if is_input {
                self.demands.insert((at.clone(), name.to_string()));
            } else {
                self.made.insert(format!("{at} always has {name}"));
            }
        }
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            self.schema(format!("{at}.{name}"), field, is_input);
        }
        for item in [each("items"), each("additionalProperties")]
            .concat()
            .into_iter()
            .filter(|it| it.is_object())
        {
            self.schema(format!("{at}[]"), item, is_input);
        }
        for case in [each("oneOf"), each("anyOf"), each("allOf")].concat() {
            self.schema(at.clone(), case, is_input);
        }
        self.made.insert(at);
    }
}

fn broken_promises(old: &Value, new: &Value) -> Vec<String> {
    let (old, new) = (Promises::of(old), Promises::of(new));
    let demands = new
        .demands
        .difference(&old.demands)
        .filter(|(at, _)| old.made.contains(at));
    let demands = demands.map(|(at, name)| format!("{at} now needs {name}"));
    old.made
        .difference(&new.made)
        .cloned()
        .chain(demands)
        .collect()
}

#[test]
fn document_keeps_every_released_route_parameter_and_field() {
    let today = Server::start(LOCAL_TENANTS)
        .anonymous()
        .get("/v1/openapi.json")
        .ok()
        .json();
    let released: Value = serde_json::from_str(RELEASED).unwrap();
    assert_eq!(broken_promises(&released, &today), [] as [&str; 0]);

    let ids: BTreeSet<_> = operations(&today)
        .iter()
        .map(|(.., it)| it["operationId"].as_str().unwrap())
        .collect();
    assert!(
        ids.len() == operations(&today).len() && !ids.contains(""),
        "{ids:?}"
    );

    // The comparison notices what it is meant to.
    for (pointer, change) in [
        ("/components/schemas/Node/properties", json!({})),
        (
            "/components/schemas/Copy/required",
            json!(["from", "to", "mode"]),
        ),
        ("/paths/~1v1~1files/get/parameters", json!([])),
        ("/paths/~1healthz", json!({})),
    ] {
        let mut changed = released.clone();
        *changed.pointer_mut(pointer).unwrap() = change;
        assert!(
            !broken_promises(&released, &changed).is_empty(),
            "{pointer}"
        );
    }
}

/// Left to chance, no request would name a cluster or a node that exists. Those that would destroy
/// these get others. The node is a pod, so that what is run at random runs in there.
const FUZZ_SETTINGS: &str = r#"
[parameters]
"path.cluster" = "kept"
"path.node" = "target"
"query.follow" = "false"

[[operations]]
include-operation-id = ["createNodes", "up", "down"]
parameters = { "path.cluster" = "scaled" }

[[operations]]
include-operation-id = ["putCluster", "deleteCluster"]
parameters = { "path.cluster" = "replaced" }
"#;

#[test]
#[ignore = "needs Kubernetes and schemathesis"]
fn schemathesis_finds_no_server_error_and_no_reply_unlike_the_document() {
    let default = || {
        PathBuf::from(env::var_os("HOME").unwrap()).join(".cache/nodeferry-dev/schemathesis/bin")
    };
    let program = env::var_os("NODEFERRY_SCHEMATHESIS")
        .map_or_else(default, PathBuf::from)
        .join("schemathesis");
    assert!(
        program.exists(),
        "schemathesis is not installed: use tests/run"
    );

    let namespace = Namespace::new();
    namespace.start([Pod::busybox("target")]);
    let (sandbox, own) = (namespace.sandbox(), [&namespace.name]);
    let verbs = ["get", "list", "create", "patch", "delete"];
    let rule = json!({"resources": ["pods"], "verbs": verbs, "namespaces": own, "selector": ""});
    let terms = json!({
        "kubernetes": {"kubeconfig": "../kubeconfig", "namespace": namespace.name},
        "grants": {"kubernetes": [rule], "connect": {"pods": own}},
        "quotas": {"nodes": 3, "plugin_cpu": 2},
    });
    sandbox.write(
        "tenants.yaml",
        json!({"version": 1, "tenants": {"red": terms}}).to_string(),
    );
    sandbox.write("schemathesis.toml", FUZZ_SETTINGS);
    let server = Server::start_in(sandbox, &["--listen", "127.0.0.1:0"]);
    let operator = server.operator().with_header("Nodeferry-Tenant", "red");
    let adopted =
        json!({"plugin": "kubernetes", "config": {"selector": "app=test", "manage": true}});
    operator
        .put("/v1/clusters/kept", json!({"provider": adopted}))
        .ok();
    operator
        .put(
            "/v1/clusters/scaled",
            json!({"provider": {"plugin": "kubernetes"}}),
        )
        .ok();

    let mut fuzz = server.sandbox.program(program.to_str().unwrap());
    fuzz.args([
        "run",
        &format!("{}/v1/openapi.json", server.url),
        "-H",
        "Nodeferry-Tenant: red",
        "-H",
    ]);
    fuzz.arg(format!(
        "Authorization: Bearer {}",
        operator.token.as_ref().unwrap()
    ));
    fuzz.args([
        "--seed=1",
        "--max-examples=20",
        "--phases=coverage,fuzzing",
        "--generation-database=none",
    ]);
    fuzz.arg("--checks=not_a_server_error,content_type_conformance,response_schema_conformance");
    let output = fuzz
        .args([
            "--suppress-health-check=all",
            "--warnings=off",
            "--no-color",
        ])
        .run();
    assert_eq!(output.code, Some(0), "{}{}", output.text(), output.stderr);

    let audit = operator.get("/v1/audit").ok().list();
    for action in ["exec", "tagNode", "copy", "down", "putFile"] {
        let succeeded = |entry: &Value| {
            entry["action"] == action && matches!(entry["status"].as_u64(), Some(..300))
        };
        assert!(
            audit.iter().any(succeeded),
            "no {action} got past the checks of its input"
        );
    }
    operator.get("/v1/clusters/kept/nodes/target").ok();
    let log = server.stop(Signal::TERM).0.stderr;
    assert!(!log.contains("panicked"), "{log}");
}

/// `value` with each of its parts in turn replaced by each of `odd`.
fn spoilt(value: &Value, odd: &[Value]) -> Vec<Value> {
    let mut all = odd.to_vec();
    for (key, part) in value.as_object().into_iter().flatten() {
        for part in spoilt(part, odd) {
            let mut whole = value.clone();
            whole[key] = part;
            all.push(whole);
        }
    }
    all
}

/// The document does not describe the inside of these, so schemathesis does not get there.
#[test]
fn no_odd_value_in_a_config_or_job_makes_a_server_error() {
    let server = Server::start(LOCAL_TENANTS);
    let operator = server.operator().with_header("Nodeferry-Tenant", "red");
    let odd = json!([null, 0, -1, 1e308, u64::MAX, "", "\0", "0s", "99999999999999y", "*:", ["["], {"$env": "HOME"}]);
    let mut config = local_cluster(0);
    config["limits"] = json!({"max_nodes": 1, "wall_time": "9s"});
    let policy = json!({"plugin": "periodic", "config": {"every": "5m"}});
    let job =
        json!({"from": "*:out", "to": "out", "policy": policy, "exclude": [], "bandwidth": "1M"});
    for (path, sound) in [
        ("/v1/clusters/test", config),
        ("/v1/clusters/test/jobs/out", job),
    ] {
        for body in spoilt(&sound, odd.as_array().unwrap()) {
            let reply = operator.put(path, body.clone());
            assert!(reply.status < 500, "{body}: {reply}");
        }
        operator.put(path, sound).ok();
    }
    assert!(!server.stop(Signal::TERM).0.ok().stderr.contains("panicked"));
}
