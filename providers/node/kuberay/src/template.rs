//! Reads the template: one RayCluster, and any objects that it needs beside it.

use nodeferry_sdk::provider::kubernetes::CLUSTER_LABEL;
use nodeferry_sdk::{Result, Value, json};
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use crate::config::refuse;
use crate::tree::{self, Object};

const BUILT_IN: &str = include_str!("template.yaml");
/// Far more than any manifest has, and well within the stack.
const MOST_DEPTH: usize = 48;
/// What a server adds, and so what `kubectl get -o yaml` leaves in a template.
const SERVERS_OWN: [&str; 6] = [
    "creationTimestamp",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "uid",
];

pub(crate) struct Template {
    /// It has at least one worker group.
    pub(crate) ray_cluster: Object,
    /// Such as the ConfigMap that a pod mounts.
    pub(crate) companions: Vec<Object>,
}

impl Template {
    pub(crate) fn read(template: Option<Value>) -> Result<Self> {
        let documents = match template {
            Some(Value::String(text)) => parse(&text)?,
            Some(object) => vec![object],
            None => parse(BUILT_IN)?,
        };
        let objects = documents
            .into_iter()
            .filter(|document| !document.is_null())
            .map(object);
        let objects = objects.collect::<Result<Vec<_>>>()?;
        let (found, companions): (Vec<_>, _) = objects
            .into_iter()
            .partition(|object| object["kind"] == "RayCluster");
        let mut ray_cluster = match <[Object; 1]>::try_from(found) {
            Ok([one]) => one,
            Err(found) => {
                return refuse(format!(
                    "template: it has {} RayClusters, and needs one",
                    found.len()
                ));
            }
        };
        let spec = tree::mapping(&mut ray_cluster, "spec")?;
        let head = tree::first(
            tree::mapping(spec, "headGroupSpec.template.spec")?,
            "containers",
        )?;
        let worker = json!({"name": "ray-worker", "image": head.get("image")});
        let groups = tree::list(spec, "workerGroupSpecs")?;
        if groups.is_empty() {
            groups.push(json!({"template": {"spec": {"containers": [worker]}}}));
        }
        Ok(Self {
            ray_cluster,
            companions,
        })
    }
}

/// As kubectl does: `0755` is octal, and a bare `yes` is true.
fn parse(text: &str) -> Result<Vec<Value>> {
    let budget = serde_saphyr::budget! { max_depth: MOST_DEPTH };
    let options =
        serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false, budget: budget };
    serde_saphyr::from_str_multiple_with_options(text, options).or_else(|error| {
        let line = error
            .location()
            .map(|at| format!(", line {}", at.line()))
            .unwrap_or_default();
        refuse(format!(
            "template{line}: {}",
            UserMessageFormatter.format_message(&error)
        ))
    })
}

fn object(document: Value) -> Result<Object> {
    let is_named = document["metadata"]["name"].is_string() || document["kind"] == "RayCluster";
    let is_whole = is_named && document["apiVersion"].is_string() && document["kind"].is_string();
    let mut object = match document {
        Value::Object(object) if is_whole => object,
        Value::String(_) => {
            return refuse("template: this is no manifest. For a file, write {$file: PATH}");
        }
        _ => {
            return refuse(
                "template: a document needs `apiVersion`, and `kind: RayCluster` or another kind and a name",
            );
        }
    };
    object.remove("status");
    let metadata = tree::mapping(&mut object, "metadata")?;
    metadata.retain(|key, _| !SERVERS_OWN.contains(&key.as_str()));
    if let Some(Value::Object(labels)) = metadata.get_mut("labels") {
        labels.remove(CLUSTER_LABEL);
    }
    Ok(object)
}
