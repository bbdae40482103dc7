//! Nodes: the one part of the page that is asked of plugins, and not read from memory.

use std::time::Duration;

use futures::future::join_all;
use maud::{Markup, html};
use nodeferry_cluster::{Filter, NODE_TYPE_TAG, Node, NodeState};
use tokio::time::timeout;

use super::parts::Column::{Figure, Word};
use super::parts::{Row, Tone, age, badge, section, table, text, tile};
use crate::tenant::{ClusterOverview, Tenant};

/// For all providers together, so that a slow one delays the page by no more than this.
const PATIENCE: Duration = Duration::from_secs(2);

/// Each cluster's name, with its nodes or why they are unknown.
pub(super) struct NodeListings<'a>(Vec<(&'a str, Result<Vec<Node>, String>)>);

impl<'a> NodeListings<'a> {
    pub(super) async fn take(tenant: &Tenant, clusters: &'a [ClusterOverview]) -> Self {
        let answers = join_all(clusters.iter().map(|cluster| ask(tenant, cluster))).await;
        Self(
            clusters
                .iter()
                .map(|cluster| cluster.name.as_str())
                .zip(answers)
                .collect(),
        )
    }

    fn nodes(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.0
            .iter()
            .flat_map(|(cluster, nodes)| nodes.iter().flatten().map(|node| (*cluster, node)))
    }

    fn failures(&self) -> impl Iterator<Item = (&str, &String)> {
        self.0
            .iter()
            .filter_map(|(cluster, nodes)| Some((*cluster, nodes.as_ref().err()?)))
    }

    pub(super) fn tile(&self) -> Markup {
        let running = self
            .nodes()
            .filter(|(_, node)| node.state == NodeState::Running)
            .count();
        match self.failures().next() {
            None => tile("Running nodes", Tone::Plain, running),
            Some(_) => tile("Running nodes", Tone::Warn, format_args!("≥ {running}")),
        }
    }

    pub(super) fn section(&self) -> Markup {
        let mut nodes: Vec<_> = self.nodes().collect();
        nodes.sort_by_key(|(_, node)| node.state == NodeState::Terminated);
        let rows = nodes.into_iter().map(|(cluster, node)| row(cluster, node));
        let columns = [
            Word("Node"),
            Word("Cluster"),
            Word("State"),
            Word("Type"),
            Word("Address"),
            Figure("Age"),
        ];
        let content = html! {
            @for (cluster, why) in self.failures() {
                p { (badge(Tone::Warn, "not listed")) " Cluster " (cluster) ": " (text(why)) }
            }
            (table(columns, rows, "None listed."))
        };
        section("nodes", "Nodes", content)
    }
}

async fn ask(tenant: &Tenant, overview: &ClusterOverview) -> Result<Vec<Node>, String> {
    let Some(cluster) = &overview.cluster else {
        return Err(overview
            .error
            .clone()
            .unwrap_or_else(|| "it is not open yet".to_owned()));
    };
    match timeout(
        PATIENCE,
        cluster.nodes(Filter {
            include_terminated: true,
            ..Filter::default()
        }),
    )
    .await
    {
        Ok(listed) => listed.map_err(|error| tenant.rights().show(&error.to_string())),
        Err(_) => Err(format!(
            "its provider did not answer within {} s",
            PATIENCE.as_secs()
        )),
    }
}

fn row(cluster: &str, node: &Node) -> Row<6> {
    let tone = match node.state {
        NodeState::Running => Tone::Good,
        NodeState::Pending => Tone::Warn,
        NodeState::Terminated => Tone::Plain,
    };
    let address = node
        .internal_addresses
        .iter()
        .chain(&node.external_addresses)
        .next();
    let cells = [
        text(&node.id),
        text(cluster),
        badge(tone, node.state),
        node.tags.get(NODE_TYPE_TAG).map(text).unwrap_or_default(),
        address.map(text).unwrap_or_default(),
        text(age(node.created)),
    ];
    (cells, node.reason.clone().unwrap_or_default())
}
