//! Nodes that are folders and processes on this machine. The host keeps those; this keeps their tags.

use std::collections::BTreeMap;

use nodeferry_sdk::provider::local_nodes::{self, LocalNode, Spec};
use nodeferry_sdk::provider::{
    Cluster, Connection, Filter, Launch, Node, NodeState, Provider, Termination, Traits, state,
};
use nodeferry_sdk::{Description, Error, NodeId, Pairs, Plugin, Result, Value, describe, json};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

struct Local;

nodeferry_sdk::export_provider!(Local);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeConfig {
    /// A program and its arguments, to start in the node's home.
    #[serde(default)]
    command: Vec<String>,
}

const STATE_VERSION: u32 = 1;

/// Tags by node key, which is known before the node exists: so no node is ever seen without them.
type TagsByKey = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Default, Serialize, Deserialize)]
struct State {
    version: u32,
    #[serde(default)]
    tags: TagsByKey,
}

impl State {
    fn tags(&mut self) -> Result<&mut TagsByKey> {
        if self.version > STATE_VERSION {
            return Err(Error::other(
                "a newer nodeferry wrote this cluster's state: upgrade nodeferry",
            ));
        }
        self.version = STATE_VERSION;
        Ok(&mut self.tags)
    }
}

fn update_tags(mut change: impl FnMut(&mut TagsByKey)) -> Result<()> {
    state::update(|state: &mut State| state.tags().map(&mut change))
}

fn records(locals: Vec<LocalNode>) -> Result<Vec<Node>> {
    let mut state = state::load::<State>()?;
    let tags = state.tags()?;
    let record = |local: LocalNode| Node {
        created: Some(local.created),
        tags: tags.remove(&local.key).into_iter().flatten().collect(),
        internal_addresses: vec![local.address],
        connection: Some(Connection::Local(local.id.clone())),
        ..Node::new(local.id, NodeState::Running)
    };
    Ok(locals.into_iter().map(record).collect())
}

fn grants() -> Value {
    json!({"connect": {"local": true}})
}

impl Plugin for Local {
    type Config = IgnoredAny;

    fn describe() -> Description {
        describe!().grants(grants())
    }
}

impl Provider for Local {
    fn traits(_: &Cluster<IgnoredAny>) -> Result<Traits> {
        Ok(Traits::needing(grants()))
    }

    fn list(_: &Cluster<IgnoredAny>, _: &Filter) -> Result<Vec<Node>> {
        records(local_nodes::list_all()?)
    }

    fn create(_: &Cluster<IgnoredAny>, launch: &Launch) -> Result<Vec<Node>> {
        let NodeConfig { command } = launch.config()?;
        let create = |index| {
            let key = format!("{}/{index}", launch.idempotency_key);
            update_tags(|tags| {
                tags.entry(key.clone())
                    .or_insert_with(|| launch.tags.iter().cloned().collect());
            })?;
            let spec = Spec {
                key,
                command: command.clone(),
                extra: Vec::new(),
            };
            local_nodes::create(&spec).or_else(|error| {
                if !local_nodes::list_all()?
                    .iter()
                    .any(|local| local.key == spec.key)
                {
                    update_tags(|tags| drop(tags.remove(&spec.key)))?;
                }
                Err(error)
            })
        };
        records((0..launch.count).map(create).collect::<Result<_>>()?)
    }

    fn set_tags(cluster: &Cluster<IgnoredAny>, id: &str, new: &Pairs) -> Result<()> {
        let local = local_nodes::list_all()?
            .into_iter()
            .find(|local| local.id == id);
        let local = local.ok_or_else(|| {
            Error::not_found(format!("cluster {} has no node {id}", cluster.name))
        })?;
        update_tags(|tags| {
            tags.entry(local.key.clone())
                .or_default()
                .extend(new.iter().cloned())
        })
    }

    fn terminate(_: &Cluster<IgnoredAny>, ids: Vec<NodeId>) -> Result<Vec<Termination>> {
        let locals = local_nodes::list_all()?;
        Ok(Termination::each(ids, |id| {
            let Some(local) = locals.iter().find(|local| local.id == id) else {
                return Ok(());
            };
            local_nodes::remove(id)?;
            update_tags(|tags| drop(tags.remove(&local.key)))
        }))
    }
}
