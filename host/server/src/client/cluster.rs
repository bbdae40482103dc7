//! A server's cluster, and its nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use nodeferry_base::{Error, Result};
use nodeferry_cluster::{Filter, Fleet, Growth, LogOptions, Node, Tags, address_in};
use nodeferry_jobs::{Downed, Fate, Flushed};
use nodeferry_transport::{Reader, Transport};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::Client;
use super::transport::RemoteTransport;
use crate::api::nodes::NodeRecord;
use crate::api::scale::{self, Down, Up};

/// More would not fit in the URL that a proxy takes.
const MOST_IDS_IN_A_QUERY: usize = 50;

#[derive(Clone)]
pub struct RemoteCluster {
    pub(super) client: Client,
    pub(super) name: String,
    /// What its nodes are reached in order to run.
    pub(super) program: Option<String>,
}

impl RemoteCluster {
    /// Tells the server's audit log of the command, which it cannot see inside a tunnel.
    #[must_use]
    pub fn running(self, program: &str) -> Self {
        Self {
            program: Some(program.to_owned()),
            ..self
        }
    }
}

impl Client {
    /// It need not exist yet.
    pub fn cluster(&self, name: &str) -> RemoteCluster {
        RemoteCluster {
            client: self.clone(),
            name: name.to_owned(),
            program: None,
        }
    }

    /// The one cluster that the token sees.
    pub async fn only_cluster(&self) -> Result<RemoteCluster> {
        #[derive(Deserialize)]
        struct Named {
            name: String,
        }
        let clusters: Vec<Named> = self.get(&["clusters"], &[]).await?;
        let names: Vec<&str> = clusters
            .iter()
            .map(|cluster| cluster.name.as_str())
            .collect();
        Err(Error::usage(match names[..] {
            [name] => return Ok(self.cluster(name)),
            [] => format!(
                "{} has no cluster of yours. `nodeferry up` sends it a config file",
                self.address
            ),
            _ => format!("choose a cluster with --cluster: {}", names.join(", ")),
        }))
    }
}

impl RemoteCluster {
    /// Flushes, unless `force`, and terminates these nodes, or else the whole cluster.
    pub async fn down(&self, down: &nodeferry_jobs::Down) -> Result<Downed> {
        let nodes = Some(down.nodes.iter().map(|node| node.id.to_string()).collect());
        let ended: Vec<Ended> = self
            .call(
                Method::POST,
                &["down"],
                &Down {
                    nodes,
                    whole: down.is_whole,
                    force: down.force,
                },
            )
            .await?;
        let mut hops = Vec::<Flushed>::new();
        let mut fates = Vec::new();
        for Ended {
            mut fate,
            found,
            flushed,
        } in ended
        {
            // It was listed a moment ago, so its id is no slip.
            if !found {
                fate = Fate {
                    terminated: true,
                    error: None,
                    ..fate
                };
            }
            // Each node repeats the hops that all of them share.
            let is_first = fates.is_empty();
            hops.extend(
                flushed
                    .into_iter()
                    .filter(|hop| is_first || hop.lane.node.as_ref() == Some(&fate.id)),
            );
            fates.push(fate);
        }
        Ok(Downed {
            flushed: hops,
            fates,
            rest: Ok(()),
        })
    }

    pub(super) fn path<'a>(&'a self, rest: &[&'a str]) -> Vec<&'a str> {
        [&["clusters", self.name.as_str()], rest].concat()
    }

    pub(super) async fn get<T: DeserializeOwned>(
        &self,
        rest: &[&str],
        query: &[(&str, &str)],
    ) -> Result<T> {
        self.client.get(&self.path(rest), query).await
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        rest: &[&str],
        body: &(impl Serialize + Sync),
    ) -> Result<T> {
        self.client.call(method, &self.path(rest), body).await
    }
}

/// A [`scale::Fate`], with its id checked.
#[derive(Deserialize)]
struct Ended {
    #[serde(flatten)]
    fate: Fate,
    found: bool,
    flushed: Vec<Flushed>,
}

#[async_trait]
impl Fleet for RemoteCluster {
    fn name(&self) -> &str {
        &self.name
    }

    async fn nodes(&self, filter: Filter) -> Result<Vec<Node>> {
        let tags: Vec<String> = filter
            .tags
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        let ids = filter
            .ids
            .iter()
            .filter(|ids| ids.len() <= MOST_IDS_IN_A_QUERY)
            .flatten();
        let mut query: Vec<_> = tags.iter().map(|tag| ("tag", tag.as_str())).collect();
        query.extend(ids.map(|id| ("id", id.as_str())));
        query.extend(filter.include_terminated.then_some(("terminated", "true")));
        let mut nodes = nodes(self.get(&["nodes"], &query).await?);
        nodes.retain(|node| filter.ids.as_ref().is_none_or(|ids| ids.contains(&node.id)));
        Ok(nodes)
    }

    async fn running_nodes(&self) -> Result<Vec<Node>> {
        self.get(&["nodes"], &[("running", "true")])
            .await
            .map(nodes)
    }

    async fn resolve(&self, word: &str) -> Result<Node> {
        self.get::<NodeRecord>(&["nodes", word], &[])
            .await
            .map(Node::from)
    }

    async fn find(&self, address: &str) -> Result<Node> {
        self.resolve(&address_in(address)?.to_string()).await
    }

    async fn up(&self, targets: &BTreeMap<String, u32>) -> Result<Vec<Growth>> {
        let growths: Vec<_> = self
            .call(
                Method::POST,
                &["up"],
                &Up {
                    counts: targets.clone(),
                    wait: None,
                },
            )
            .await?;
        let growth = |scale::Growth {
                          node_type,
                          target,
                          created,
                          nodes: records,
                      }| Growth {
            node_type,
            target,
            created,
            nodes: nodes(records),
        };
        Ok(growths.into_iter().map(growth).collect())
    }

    async fn tag(&self, node: &Node, tags: &Tags) -> Result<()> {
        self.call::<IgnoredAny>(Method::PATCH, &["nodes", node.id.as_str(), "tags"], tags)
            .await
            .map(drop)
    }

    async fn logs(
        &self,
        node: &Node,
        container: Option<&str>,
        options: LogOptions,
    ) -> Result<Reader> {
        let query = [
            options.previous.then_some(("previous", "true")),
            options.follow.then_some(("follow", "true")),
            container.map(|name| ("container", name)),
        ];
        let query: Vec<_> = query.into_iter().flatten().collect();
        let path = self.path(&["nodes", node.id.as_str(), "logs"]);
        self.client
            .stream(self.client.request(Method::GET, &path, &query))
            .await
    }

    async fn transport(&self, node: &Node, container: Option<&str>) -> Result<Arc<dyn Transport>> {
        Ok(Arc::new(
            RemoteTransport::open(self, node.id.as_str(), container).await?,
        ))
    }
}

fn nodes(records: Vec<NodeRecord>) -> Vec<Node> {
    records.into_iter().map(Node::from).collect()
}
