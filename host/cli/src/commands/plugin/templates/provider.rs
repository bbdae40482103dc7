//! A node provider. As it stands, its nodes are folders on this machine, and it keeps their tags in
//! its state. For a real backend, replace the calls to `local_nodes` with `provider::http` or
//! `provider::kubernetes`. The comments in sdk/wit/provider.wit say what each call must do.

use std::collections::BTreeMap;

use nodeferry_sdk::provider::local_nodes::{self, LocalNode, Spec};
use nodeferry_sdk::provider::{
    Cluster, Connection, Filter, Launch, Node, NodeState, Provider, Termination, Traits, state,
};
use nodeferry_sdk::{Description, Error, NodeId, Pairs, Plugin, Result, Value, describe, json};
use serde::Deserialize;

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    command: Vec<String>,
}

/// Each node's tags, by its key. Every call runs in a fresh instance, so only state outlives one.
type State = BTreeMap<String, BTreeMap<String, String>>;

struct MyProvider;

nodeferry_sdk::export_provider!(MyProvider);

fn grants() -> Value {
    json!({"connect": {"local": true}})
}

impl Plugin for MyProvider {
    type Config = Config;

    fn describe() -> Description {
        describe!().grants(grants()).schema(json!({
            "type": "object",
            "additionalProperties": false,
            "properties": {
                "command": {
                    "description": "A program and its arguments, to start on each node.",
                    "type": "array",
                    "items": {"type": "string"},
                },
            },
        }))
    }
}

impl Provider for MyProvider {
    fn traits(_: &Cluster<Config>) -> Result<Traits> {
        Ok(Traits::needing(grants()))
    }

    /// Only this cluster's nodes. The SDK applies the filter.
    fn list(_: &Cluster<Config>, _: &Filter) -> Result<Vec<Node>> {
        records(local_nodes::list_all()?)
    }

    /// The host may repeat a launch. Keys that follow from its idempotency key make no node twice.
    fn create(cluster: &Cluster<Config>, launch: &Launch) -> Result<Vec<Node>> {
        let mut made = Vec::new();
        for index in 0..launch.count {
            let key = format!("{}/{index}", launch.idempotency_key);
            state::update(|state: &mut State| {
                state
                    .entry(key.clone())
                    .or_insert_with(|| launch.tags.iter().cloned().collect());
                Ok(())
            })?;
            let command = cluster.config.command.clone();
            made.push(local_nodes::create(&Spec {
                key,
                command,
                extra: Vec::new(),
            })?);
        }
        records(made)
    }

    fn set_tags(_: &Cluster<Config>, id: &str, tags: &Pairs) -> Result<()> {
        let local = find(id)?.ok_or_else(|| Error::not_found(format!("there is no node {id}")))?;
        state::update(|state: &mut State| {
            state
                .entry(local.key.clone())
                .or_default()
                .extend(tags.iter().cloned());
            Ok(())
        })
    }

    /// A node that is gone already is no error.
    fn terminate(_: &Cluster<Config>, ids: Vec<NodeId>) -> Result<Vec<Termination>> {
        Ok(Termination::each(ids, |id| {
            let Some(local) = find(id)? else {
                return Ok(());
            };
            local_nodes::remove(id)?;
            state::update(|state: &mut State| Ok(state.remove(&local.key))).map(drop)
        }))
    }
}

fn find(id: &str) -> Result<Option<LocalNode>> {
    Ok(local_nodes::list_all()?
        .into_iter()
        .find(|local| local.id == id))
}

fn records(locals: Vec<LocalNode>) -> Result<Vec<Node>> {
    let mut state: State = state::load()?;
    let record = |local: LocalNode| Node {
        created: Some(local.created),
        tags: state.remove(&local.key).into_iter().flatten().collect(),
        internal_addresses: vec![local.address],
        connection: Some(Connection::Local(local.id.clone())),
        ..Node::new(local.id, NodeState::Running)
    };
    Ok(locals.into_iter().map(record).collect())
}
