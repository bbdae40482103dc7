//! From kubectl's name for a pod to a node of this cluster.

use std::collections::BTreeMap;

use nodeferry_base::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::form_urlencoded::byte_serialize;

use super::{Cluster, Filter, Node, NodeState};
use crate::Config;
use crate::config::JobConfig;
use crate::place::{Kind, Nodes, Place, PodName};

impl Cluster {
    /// The same config, with a plain id for each pod that a job names in kubectl's way.
    pub fn with_plain_ids(&self, mut config: Config) -> Result<Config> {
        for (name, job) in &mut config.sync {
            let plain = self.job_with_plain_ids(job.clone());
            *job = plain.map_err(|error| error.context(format_args!("job {name}")))?;
        }
        Ok(config)
    }

    /// The same for one job. Fails if the job names a pod that cannot be one of this cluster's.
    pub fn job_with_plain_ids(&self, mut job: JobConfig) -> Result<JobConfig> {
        for place in [&mut job.from, &mut job.to] {
            let written = place.clone();
            if let Place::Node {
                nodes: Nodes::One(word),
                ..
            } = place
            {
                *word = self
                    .plain_id(word)
                    .map_err(|error| written.explain(error))?;
            }
        }
        Ok(job)
    }

    fn plain_id(&self, word: &str) -> Result<String> {
        let Some(pod) = PodName::parse(word) else {
            return Ok(word.to_owned());
        };
        self.check_namespace(&pod)?;
        match pod.workload {
            None => Ok(pod.name.to_owned()),
            Some(kind) => Err(Error::usage(format!(
                "a job cannot follow a {}, whose pods change. Put their labels in the provider's `selector`, \
                 and write \"*:PATH\"",
                kind.singular
            ))),
        }
    }

    /// The id of the pod. A workload's is picked as kubectl does: a ready one first, and then the oldest.
    pub(super) async fn id_of_pod(&self, pod: &PodName<'_>) -> Result<String> {
        self.check_namespace(pod)?;
        let Some(kind) = pod.workload else {
            return Ok(pod.name.to_owned());
        };
        let shown = format!("{} {}", kind.singular, pod.name);
        if self.host.environment().tenant().is_some() {
            return Err(Error::usage(format!(
                "a server does not look up {shown} for a tenant. Name one of its pods: `nodeferry nodes` lists them"
            )));
        }
        let namespace = self.namespace()?;
        let readiness = self
            .pods_of(&namespace, kind, pod.name)
            .await
            .map_err(|error| error.context(&shown))?;
        // The provider still decides which pods are nodes.
        let mut nodes = self.nodes(Filter::default()).await?;
        nodes.retain(|node| {
            node.state == NodeState::Running && readiness.contains_key(node.id.as_str())
        });
        let is_ready = |node: &&Node| readiness.get(node.id.as_str()) == Some(&true);
        match nodes.iter().find(is_ready).or(nodes.first()) {
            Some(node) => Ok(node.id.to_string()),
            None => Err(Error::new(
                ErrorKind::NotFound,
                format!(
                    "{shown} has no running pod in {}. `nodeferry nodes` lists them",
                    self.describe().await
                ),
            )),
        }
    }

    fn check_namespace(&self, pod: &PodName<'_>) -> Result<()> {
        if self.provider().grants().connect.pods.is_empty() {
            return Err(Error::usage(format!(
                "the nodes of cluster {} are not pods. Name one by its id alone, as `nodeferry nodes` lists it",
                self.name
            )));
        }
        let Some(named) = pod.namespace else {
            return Ok(());
        };
        let own = self.namespace()?;
        if named == own {
            return Ok(());
        }
        let config = self.config();
        let remedy = if self.host.environment().tenant().is_some() {
            "Use a cluster whose config has that namespace".to_owned()
        } else if config.selection.namespace.is_some() {
            "Make -n agree with it".to_owned()
        } else {
            format!("Choose that namespace with -n {named}, or in the provider's config")
        };
        let whose = if config.is_stand_in() {
            String::new()
        } else {
            format!(" of cluster {}", self.name)
        };
        Err(Error::usage(format!(
            "the nodes{whose} are in namespace {own}, and not in {named}. {remedy}"
        )))
    }

    /// Where the pods are: the namespace that the config names, or else the only one that is granted.
    fn namespace(&self) -> Result<String> {
        let config = self.config();
        let provider = self.provider();
        match (
            config.provider.config["namespace"].as_str(),
            &provider.grants().connect.pods[..],
        ) {
            (Some(configured), _) => Ok(configured.to_owned()),
            (None, [only]) if only != "*" => Ok(only.clone()),
            (None, _) => Err(Error::usage(format!(
                "cluster {} may have pods in several namespaces. Set `namespace` in the provider's config, or \
                 name the pod by its id alone",
                self.name
            ))),
        }
    }

    /// The name of each pod that an object selects, and whether it is ready.
    async fn pods_of(
        &self,
        namespace: &str,
        kind: &Kind,
        name: &str,
    ) -> Result<BTreeMap<String, bool>> {
        let api = if kind.group.is_empty() {
            "api".to_owned()
        } else {
            format!("apis/{}", kind.group)
        };
        let namespace: String = byte_serialize(namespace.as_bytes()).collect();
        let path = format!("/{api}/v1/namespaces/{namespace}/{}/{name}", kind.plural());
        let object: Value = self.read_object(&path).await?;
        let selector = selector_text(&object["spec"]["selector"])
            .ok_or_else(|| Error::usage("it has no selector, and so no pods. Name a pod"))?;
        let selector: String = byte_serialize(selector.as_bytes()).collect();
        let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector={selector}");
        let list: PodList = self.read_object(&path).await?;
        let readiness = |pod: &Value| {
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            let is_ready =
                conditions.any(|each| each["type"] == "Ready" && each["status"] == "True");
            Some((pod["metadata"]["name"].as_str()?.to_owned(), is_ready))
        };
        Ok(list.items.iter().filter_map(readiness).collect())
    }

    async fn read_object<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let request = http::Request::get(path).body(Vec::new());
        let request = request.map_err(|error| Error::usage(format!("{error}. Check the name")))?;
        let response = self.host.kubernetes().send(request).await?;
        if response.status().is_success() {
            return serde_json::from_slice(response.body()).map_err(|error| {
                Error::failure(format!(
                    "cannot read Kubernetes' answer: {error}. Name a pod"
                ))
            });
        }
        let status: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let said = status["message"]
            .as_str()
            .unwrap_or("Kubernetes refused the request");
        Err(match response.status().as_u16() {
            404 => Error::new(
                ErrorKind::NotFound,
                format!("{said}. Check the name and the namespace"),
            ),
            403 => Error::new(
                ErrorKind::Denied,
                format!("{said}. Ask for that right, or name a pod"),
            ),
            _ => Error::failure(format!("{said}. Try again, or name a pod")),
        })
    }
}

#[derive(Deserialize)]
struct PodList {
    items: Vec<Value>,
}

/// An object's `spec.selector`, as `-l` takes it. None if it is empty or malformed.
fn selector_text(selector: &Value) -> Option<String> {
    let expressions = selector["matchExpressions"].as_array();
    // A service's selector is a plain mapping of labels.
    let labels = match (selector["matchLabels"].as_object(), expressions) {
        (None, None) => selector.as_object(),
        (labels, _) => labels,
    };
    let mut terms = Vec::new();
    for (key, value) in labels.into_iter().flatten() {
        terms.push(format!("{key}={}", value.as_str()?));
    }
    for expression in expressions.into_iter().flatten() {
        let key = expression["key"].as_str()?;
        let values = expression["values"].as_array().into_iter().flatten();
        let values = values
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
            .join(",");
        terms.push(match expression["operator"].as_str()? {
            "In" => format!("{key} in ({values})"),
            "NotIn" => format!("{key} notin ({values})"),
            "Exists" => key.to_owned(),
            "DoesNotExist" => format!("!{key}"),
            _ => return None,
        });
    }
    (!terms.is_empty()).then(|| terms.join(","))
}
