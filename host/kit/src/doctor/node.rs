//! Starts the agent on one node, and dials it.

use std::path::Path;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::node::{NodeError, NodeLink};
use nodeferry_cluster::{Cluster, Node, NodeState};
use nodeferry_sync::{Location, Route};

use super::{Check, Report};

pub(super) async fn examine(
    cluster: &Cluster,
    nodes: &[Node],
    named: Option<&str>,
    report: Report<'_>,
) {
    let config = cluster.config();
    let running = nodes.iter().find(|node| node.state == NodeState::Running);
    let node = match (named, running) {
        (Some(word), _) => cluster.resolve(word).await,
        // Any pod of the namespace may be somebody else's.
        _ if config.is_stand_in() && config.selection.selector.is_none() => {
            return skip("name a pod, or choose some with -l", report);
        }
        (None, Some(node)) => Ok(node.clone()),
        (None, None) => return skip("no node is running", report),
    };
    let (name, home) = match start_agent(cluster, node).await {
        Ok(started) => started,
        Err(error) => {
            report(match NodeError::unfit(&error) {
                Some(_) => Check::failed(
                    "agent",
                    error,
                    "Mend that: until then, only whole copies work, through tar",
                )
                .tolerated(config.sync.is_empty()),
                None => Check::failed(
                    "agent",
                    error,
                    "Mend that, or name another node: nodeferry doctor NODE",
                ),
            });
            return report(Check::skipped("direct route", "it needs the agent"));
        }
    };
    report(Check::passed("agent", format_args!("runs on {name}")));

    let dialed = tokio::task::spawn_blocking(move || home.probe_direct_route()).await;
    let dialed = dialed
        .map_err(Error::from)
        .and_then(|dialed| Ok(dialed?))
        .map(|()| format!("reaches {name}"));
    let remedy = "Let this machine reach the node's address on any port. Until then, data goes over exec, more slowly";
    let is_required = config.sync.values().any(|job| job.route == Route::Direct);
    report(Check::of("direct route", dialed, remedy).tolerated(!is_required));
}

fn skip(why: &str, report: Report<'_>) {
    ["agent", "direct route"]
        .into_iter()
        .for_each(|subject| report(Check::skipped(subject, why)));
}

async fn start_agent(cluster: &Cluster, node: Result<Node>) -> Result<(String, Location)> {
    let link = NodeLink::new(cluster.transport(&node?, None).await?);
    Ok((link.name().to_owned(), link.location(Path::new("~")).await?))
}
