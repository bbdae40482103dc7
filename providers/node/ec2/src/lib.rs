//! Nodes that are EC2 instances, tagged as Ray's own AWS provider tags them, so that each sees the other's.
//!
//! The host cannot keep clusters apart here. Every instance that is listed, tagged or terminated must
//! therefore be known to carry the cluster's tag.

mod api;
mod change;
mod config;
mod instance;
mod launch;
mod list;
mod memory;
mod parameters;
mod resources;
mod tags;

use nodeferry_sdk::provider::{
    Bootstrap, Diagnose, Filter, Finding, Launch, Node, NodeType, Provider, Termination, Traits,
};
use nodeferry_sdk::{Description, NodeId, Pairs, Plugin, Result, Value, describe};

use crate::config::Config;
use crate::parameters::NodeConfig;

type Cluster = nodeferry_sdk::provider::Cluster<Config>;

/// The most ids that TerminateInstances takes.
const LARGEST_BATCH: u32 = 1000;

struct Ec2;

nodeferry_sdk::export_provider!(Ec2, bootstrap, diagnose);

impl Plugin for Ec2 {
    type Config = Config;

    fn describe() -> Description {
        describe!()
            .schema(config::schema())
            .grants(Config::typical().grants())
    }
}

impl Provider for Ec2 {
    fn traits(Cluster { config, .. }: &Cluster) -> Result<Traits> {
        Ok(Traits::needing(config.grants())
            .credentials(config.credentials())
            .max_terminate_batch(LARGEST_BATCH))
    }

    fn list(cluster: &Cluster, filter: &Filter) -> Result<Vec<Node>> {
        Ok(list::instances(cluster, filter)?
            .into_iter()
            .map(|instance| instance.into_node(&cluster.config))
            .collect())
    }

    fn create(cluster: &Cluster, launch: &Launch) -> Result<Vec<Node>> {
        Ok(launch::launch(cluster, launch)?
            .into_iter()
            .map(|instance| instance.into_node(&cluster.config))
            .collect())
    }

    fn set_tags(cluster: &Cluster, id: &str, tags: &Pairs) -> Result<()> {
        change::set_tags(cluster, id, tags)
    }

    fn terminate(cluster: &Cluster, ids: Vec<NodeId>) -> Result<Vec<Termination>> {
        change::terminate(cluster, ids)
    }
}

impl Bootstrap for Ec2 {
    fn complete(cluster: &Cluster, node_types: &mut [NodeType]) -> Result<Value> {
        resources::fill_in(&cluster.config, node_types)?;
        Ok(serde_json::to_value(&cluster.config)?)
    }

    /// The head is inside the network and has a role. The user's profile is not there. The key stays
    /// named, so that the host can send it.
    fn config_for_head(cluster: &Cluster) -> Result<Value> {
        let config = Config {
            profile: None,
            use_internal_ips: true,
            ..cluster.config.clone()
        };
        Ok(serde_json::to_value(config)?)
    }
}

impl Diagnose for Ec2 {
    fn findings(cluster: &Cluster) -> Result<Vec<Finding>> {
        let finding = |(name, config): (&str, Result<NodeConfig>)| {
            let fault = config
                .and_then(|config| config.plan(&cluster.name, &Pairs::new()))
                .err();
            Finding {
                subject: format!("node type {name}"),
                passed: fault.is_none(),
                remedy: fault
                    .is_some()
                    .then(|| format!("Mend `node_types.{name}.config`")),
                detail: fault.map_or("it names an image".to_owned(), |fault| fault.message),
                extra: Vec::new(),
            }
        };
        Ok(cluster.node_types().map(finding).collect())
    }
}
