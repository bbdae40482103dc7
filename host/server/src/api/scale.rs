//! Creates and terminates nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use axum::Json;
use nodeferry_base::{Error, ErrorKind};
use nodeferry_cluster::{Cluster, Filter, Fleet, NODE_TYPE_TAG, Node, Tags, address_in};
use nodeferry_jobs::{Downed, Flushed};
use nodeferry_runtime::Launch;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::nodes::{NodeRecord, records};
use super::{Caller, Problem, Reply, Route};
use crate::tenant::check_flushed;
use crate::token::Role;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post("/v1/clusters/{cluster}/nodes", Role::Write, create)
            .about(
                "createNodes",
                "Create exactly this many more nodes, without waiting for them to run",
            )
            .body::<Create>()
            .reply::<Vec<NodeRecord>>(),
        Route::post("/v1/clusters/{cluster}/up", Role::Write, up)
            .about("up", "Create the nodes that each type lacks")
            .body::<Up>()
            .reply::<Vec<Growth>>(),
        Route::post("/v1/clusters/{cluster}/down", Role::Write, down)
            .about("down", "Flush the jobs of nodes, then terminate the nodes")
            .body::<Down>()
            .reply::<Vec<Fate>>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Launch")]
struct Create {
    /// One of the config's `node_types`. With `config`, it only names the nodes' type.
    #[serde(rename = "type")]
    node_type: Option<String>,
    /// In place of the type's own.
    config: Option<Value>,
    #[serde(default = "one")]
    count: u32,
    #[serde(default)]
    tags: Tags,
    /// What a scheduler expects each node to offer, such as `CPU`.
    #[serde(default)]
    resources: BTreeMap<String, f64>,
    /// A scheduler's labels for each node.
    #[serde(default)]
    labels: BTreeMap<String, String>,
    /// Requests with one key make one set of nodes, so that one can be repeated safely.
    idempotency_key: Option<String>,
}

fn one() -> u32 {
    1
}

impl Create {
    fn launch(self, cluster: &Cluster) -> Reply<Launch> {
        let Self {
            mut node_type,
            config,
            count,
            mut tags,
            resources,
            labels,
            idempotency_key,
        } = self;
        let types = &cluster.config().node_types;
        if node_type.is_none() && config.is_none() && types.len() == 1 {
            node_type = types.keys().next().cloned();
        }
        let config = match (config, node_type.as_ref().and_then(|name| types.get(name))) {
            (Some(config), _) => config,
            (None, Some(known)) => known.config.clone(),
            (None, None) if node_type.is_none() && types.is_empty() => Value::Null,
            (None, None) => {
                let known = types
                    .keys()
                    .map(String::as_str)
                    .collect::<Vec<_>>()
                    .join(", ");
                return Err(Problem::usage(format!(
                    "give a `config`, or one of these as `type`: [{known}]"
                )));
            }
        };
        tags.extend(node_type.map(|name| (NODE_TYPE_TAG.to_owned(), name)));
        Ok(Launch {
            config,
            tags,
            count,
            resources,
            labels,
            idempotency_key,
        })
    }
}

async fn create(caller: Caller, Json(create): Json<Create>) -> Reply<Json<Vec<NodeRecord>>> {
    let tenant = caller.tenant()?;
    let cluster = caller.cluster().await?;
    let provider = cluster.managing("create")?;
    let launch = create.launch(&cluster)?;
    let _room = tenant.quota().launching(tenant.open_clusters()).await?;
    provider.ensure().await?;
    let nodes = provider.create(&launch).await?;
    tenant.expect_nodes(cluster.name());
    caller.note(format!(
        "created {}",
        names(nodes.iter().map(|node| node.id.as_str()))
    ));
    Ok(Json(records(nodes)))
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Up {
    /// How many nodes of each type there should be. If empty, the config's counts.
    pub(crate) counts: BTreeMap<String, u32>,
    /// How many seconds to wait for them to run. If left out, it does not wait.
    pub(crate) wait: Option<u32>,
}

/// What `up` did for one node type.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Growth {
    #[serde(rename = "type")]
    pub(crate) node_type: String,
    pub(crate) target: u32,
    pub(crate) created: u32,
    /// All of the type's living nodes. There may be more than the target: `up` terminates none.
    pub(crate) nodes: Vec<NodeRecord>,
}

async fn up(caller: Caller, Json(up): Json<Up>) -> Reply<Json<Vec<Growth>>> {
    let tenant = caller.tenant()?;
    let cluster = caller.cluster().await?;
    let room = tenant.quota().launching(tenant.open_clusters()).await?;
    let mut growths = cluster.up(&up.counts).await?;
    drop(room);
    tenant.expect_nodes(cluster.name());
    let new = growths.iter().flat_map(|growth| {
        growth
            .nodes
            .iter()
            .rev()
            .take(growth.created as usize)
            .rev()
    });
    caller.note(format!(
        "created {}",
        names(new.map(|node| node.id.as_str()))
    ));
    if let Some(seconds) = up.wait {
        let ids: Vec<_> = growths
            .iter()
            .flat_map(|growth| &growth.nodes)
            .map(|node| node.id.clone())
            .collect();
        let fleet: &dyn Fleet = &*cluster;
        let running = tokio::select! {
            running = fleet.wait_until_running(&ids, Duration::from_secs(seconds.into()), |_| ()) => running?,
            () = caller.abandoned() => Vec::new(),
            () = caller.ended() => return Err(Error::failure("the wait was cut short. The nodes stay").into()),
        };
        let mut running: BTreeMap<_, _> = running
            .into_iter()
            .map(|node| (node.id.clone(), node))
            .collect();
        for growth in &mut growths {
            growth.nodes = growth
                .nodes
                .iter()
                .filter_map(|node| running.remove(&node.id))
                .collect();
        }
    }
    let growths = growths.into_iter().map(|growth| Growth {
        node_type: growth.node_type,
        target: growth.target,
        created: growth.created,
        nodes: records(growth.nodes),
    });
    Ok(Json(growths.collect()))
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Down {
    /// Ids or addresses. If left out, the whole cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) nodes: Option<Vec<String>>,
    /// These `nodes` are all that the cluster had, so the rest of it goes too.
    pub(crate) whole: bool,
    /// Do not flush: what the nodes have not yet sent is lost.
    pub(crate) force: bool,
}

/// What became of a node that was to be terminated.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Fate {
    pub(crate) id: String,
    pub(crate) terminated: bool,
    /// False if the provider lists no such node: it has gone already, or the id is mistyped.
    pub(crate) found: bool,
    pub(crate) error: Option<String>,
    /// The node's own hops, and those that are no listed node's, such as an upload. One may have failed
    /// even if the node is terminated.
    pub(crate) flushed: Vec<Flushed>,
}

async fn down(caller: Caller, Json(down): Json<Down>) -> Reply<Json<Vec<Fate>>> {
    let cluster = caller.cluster().await?;
    cluster.managing("terminate")?;
    let (nodes, gone) = choose(&cluster, down.nodes.as_deref()).await?;
    let chosen = nodeferry_jobs::Down {
        nodes,
        gone: gone.iter().filter_map(|word| word.parse().ok()).collect(),
        is_whole: down.whole || down.nodes.is_none(),
        force: down.force,
    };
    let tenant = caller.tenant()?;
    let name = cluster.name();
    let Downed {
        flushed,
        fates,
        rest,
    } = chosen
        .run(
            &cluster,
            |flush| async move { tenant.flush(name, &flush).await },
        )
        .await?;
    let ended = names(
        fates
            .iter()
            .filter(|fate| fate.terminated)
            .map(|fate| fate.id.as_str()),
    );
    caller.note(format!(
        "terminated {ended}{}",
        if down.force { ", with no flush" } else { "" }
    ));
    rest?;
    let known = fates.into_iter().map(|fate| Fate {
        id: fate.id.to_string(),
        terminated: fate.terminated,
        found: true,
        error: fate.error.map(|error| caller.show(&error)),
        flushed: Vec::new(),
    });
    let unknown = gone.into_iter().map(|id| Fate {
        error: Some(format!(
            "cluster {name} has no node {id:?}. Check the id, unless it has ended already"
        )),
        id,
        terminated: false,
        found: false,
        flushed: Vec::new(),
    });
    let mut fates: Vec<Fate> = known.chain(unknown).collect();
    if fates.is_empty() {
        check_flushed(&flushed).map_err(|error| error.context("not flushed"))?;
    }
    share_out(flushed, &mut fates);
    Ok(Json(fates))
}

/// Gives each hop to its node, or else to every node, so that the reply leaves out no failure.
fn share_out(flushed: Vec<Flushed>, fates: &mut [Fate]) {
    for hop in flushed {
        let node = hop.lane.node.as_ref().map(|id| id.as_str());
        match fates.iter_mut().find(|fate| Some(fate.id.as_str()) == node) {
            Some(fate) => fate.flushed.push(hop),
            None => fates
                .iter_mut()
                .for_each(|fate| fate.flushed.push(hop.clone())),
        }
    }
}

/// The nodes that `words` name, and the words that name none. Nodes that ended by themselves are
/// included, so that nothing of them is left behind.
async fn choose(cluster: &Cluster, words: Option<&[String]>) -> Reply<(Vec<Node>, Vec<String>)> {
    let ids = words.map(|words| words.iter().filter_map(|word| word.parse().ok()).collect());
    let mut nodes = cluster
        .nodes(Filter {
            ids,
            include_terminated: true,
            ..Filter::default()
        })
        .await?;
    let mut others: BTreeSet<&str> = words.into_iter().flatten().map(String::as_str).collect();
    for node in &nodes {
        others.remove(node.id.as_str());
    }
    let mut gone = Vec::new();
    for word in others {
        let is_pod_name = word.contains('/') && address_in(word).is_err();
        let found = if is_pod_name {
            cluster.resolve(word).await
        } else {
            cluster.find(word).await
        };
        match found {
            Ok(node) if nodes.iter().any(|chosen| chosen.id == node.id) => {}
            Ok(node) => nodes.push(node),
            // A provider that fails has not said that the node is gone.
            Err(error) if error.downcast_ref::<nodeferry_runtime::Error>().is_some() => {
                return Err(error.into());
            }
            Err(error) if is_pod_name && error.kind() == ErrorKind::Usage => {
                return Err(error.into());
            }
            Err(error) if matches!(error.kind(), ErrorKind::Usage | ErrorKind::NotFound) => {
                gone.push(word.to_owned())
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok((nodes, gone))
}

fn names<'a>(ids: impl Iterator<Item = &'a str>) -> String {
    format!("[{}]", ids.collect::<Vec<_>>().join(", "))
}
