//! Nodes that are pods: the cluster's own, or those that a selector adopts.
//!
//! It is the host that keeps clusters apart, by the grant that `traits` asks for.

mod launch;
mod linger;
mod resources;

use nodeferry_sdk::provider::kubernetes::{CLUSTER_LABEL, Collection, Query, current_namespace};
use nodeferry_sdk::provider::{
    Bootstrap, Cluster, Filter, Launch, Node, NodeType, Provider, Termination, Traits,
};
use nodeferry_sdk::{
    Description, Error, ErrorKind, Interval, NodeId, Pairs, Plugin, Result, Value, describe, json,
};
use pods::{LAUNCH_LABEL, Pod, tags};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// Up to this many ids are fetched one by one, which costs the same however many pods there are.
const MOST_SINGLE_LOOKUPS: usize = 4;

struct Kubernetes;

nodeferry_sdk::export_provider!(Kubernetes, bootstrap);

#[derive(Default, Serialize, Deserialize)]
struct Config {
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    selector: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    manage: Option<bool>,
    /// An [`Interval`](nodeferry_sdk::Interval), kept as it was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    linger: Option<Value>,
}

impl Config {
    fn namespace(&self) -> Result<String> {
        self.namespace.clone().map_or_else(current_namespace, Ok)
    }

    fn pods(&self) -> Result<Collection> {
        Ok(Collection::core("pods", &self.namespace()?))
    }

    fn manages(&self) -> bool {
        self.manage.unwrap_or(self.selector.is_none())
    }

    fn grants(&self, namespace: &str) -> Value {
        let verbs: &[&str] = if self.manages() {
            &["get", "list", "create", "patch", "delete"]
        } else {
            &["get", "list"]
        };
        let mut rule = json!({"resources": ["pods"], "verbs": verbs, "namespaces": [namespace]});
        if let Some(selector) = &self.selector {
            rule["selector"] = json!(selector);
        }
        json!({"kubernetes": [rule], "connect": {"pods": [namespace]}})
    }

    fn nodes(&self, pods: Vec<Pod>) -> Vec<Node> {
        pods.into_iter()
            .map(|pod| pod.into_node(self.container.as_deref()))
            .collect()
    }
}

impl Plugin for Kubernetes {
    type Config = Config;

    fn describe() -> Description {
        describe!().grants(Config::default().grants("default")).schema(json!({
            "type": "object",
            "additionalProperties": false,
            "properties": {
                "namespace": {
                    "type": "string",
                    "minLength": 1,
                    "description": "Where the pods are. By default, the current namespace.",
                },
                "selector": {
                    "type": "string",
                    "description": "Adopts the pods that match this label selector. Empty matches all.",
                },
                "container": {
                    "type": "string",
                    "minLength": 1,
                    "description": "The container to connect to. By default, the pod's default one.",
                },
                "linger": Interval::schema(
                    "How long a pod whose command has ended waits to be flushed, before it exits with that command's code."
                ),
                "manage": {
                    "type": "boolean",
                    "description": "Whether pods may be created, tagged and terminated. \
                        By default, only if there is no selector.",
                },
            },
        }))
    }
}

impl Provider for Kubernetes {
    fn traits(Cluster { config, .. }: &Cluster<Config>) -> Result<Traits> {
        Ok(Traits::needing(config.grants(&config.namespace()?)).read_only(!config.manages()))
    }

    fn list(Cluster { name, config, .. }: &Cluster<Config>, filter: &Filter) -> Result<Vec<Node>> {
        let pods = config.pods()?;
        // A written grant may reach further than the config, and must not make this adopt pods.
        let selector = config
            .selector
            .clone()
            .unwrap_or_else(|| format!("{CLUSTER_LABEL}={name}"));
        let list = |fields: &str| {
            let keeping =
                |paths| pods.list::<Pod>(&Query::keeping(paths).labels(&selector).fields(fields));
            // The labels of a launched pod only repeat its tags, and are a third of what there is to read.
            let launched = config
                .selector
                .is_none()
                .then(|| keeping(pods::launched_fields()))
                .transpose()?;
            let is_whole =
                |pods: &Vec<Pod>| pods.iter().all(|pod| pod.label(LAUNCH_LABEL).is_some());
            launched
                .filter(is_whole)
                .map_or_else(|| keeping(pods::FIELDS), Ok)
        };
        let mut found = match (filter.ids.as_deref(), config.selector.as_deref()) {
            (Some(ids), None | Some("")) if ids.len() <= MOST_SINGLE_LOOKUPS => ids
                .iter()
                .filter_map(|id| pods.get::<Pod>(id).transpose())
                .collect::<Result<_>>()?,
            (Some([id]), _) => list(&format!("metadata.name={id}"))?,
            _ if filter.include_terminated => list("")?,
            _ => list("status.phase!=Succeeded,status.phase!=Failed")?,
        };
        found.retain(|pod| config.selector.is_some() || pod.label(CLUSTER_LABEL) == Some(name));
        Ok(config.nodes(found))
    }

    fn create(cluster: &Cluster<Config>, launch: &Launch) -> Result<Vec<Node>> {
        Ok(cluster.config.nodes(launch::create(cluster, launch)?))
    }

    fn set_tags(Cluster { config, .. }: &Cluster<Config>, id: &str, tags: &Pairs) -> Result<()> {
        let pods = config.pods()?;
        let gone = || Error::new(ErrorKind::NotFound, format!("pod {id} is gone"));
        let pod: Value = pods.get(id)?.ok_or_else(gone)?;
        pods.merge_patch::<IgnoredAny>(
            id,
            &json!({"metadata": tags::patch(tags, &pod["metadata"])}),
        )
        .map(drop)
    }

    fn terminate(
        Cluster { config, .. }: &Cluster<Config>,
        ids: Vec<NodeId>,
    ) -> Result<Vec<Termination>> {
        let pods = config.pods()?;
        Ok(Termination::each(ids, |id| pods.delete(id)))
    }
}

impl Bootstrap for Kubernetes {
    fn complete(
        Cluster { config, .. }: &Cluster<Config>,
        node_types: &mut [NodeType],
    ) -> Result<Value> {
        for node_type in node_types {
            resources::fill_in(node_type, config.container.as_deref())?;
        }
        Ok(serde_json::to_value(config)?)
    }

    /// The head's current namespace need not be the user's.
    fn config_for_head(Cluster { config, .. }: &Cluster<Config>) -> Result<Value> {
        let mut for_head = serde_json::to_value(config)?;
        for_head["namespace"] = json!(config.namespace()?);
        Ok(for_head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(config: Value) -> Value {
        serde_json::from_value::<Config>(config)
            .unwrap()
            .grants("ns")["kubernetes"][0]
            .clone()
    }

    #[test]
    fn adopted_pods_are_read_only_unless_managed() {
        assert_eq!(
            rule(json!({"selector": ""}))["verbs"],
            json!(["get", "list"])
        );
        assert_eq!(
            rule(json!({"selector": "a=b", "manage": true}))["verbs"],
            rule(json!({}))["verbs"]
        );
    }

    #[test]
    fn only_a_selector_widens_the_scope_past_the_cluster() {
        assert_eq!(rule(json!({})).get("selector"), None);
        assert_eq!(rule(json!({"selector": ""}))["selector"], "");
    }
}
