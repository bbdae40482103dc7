use std::process::ExitCode;
use std::sync::Arc;

use nodeferry_engine::cluster::{Filter, Node, NodeId, NodeState};
use nodeferry_engine::config::JobConfig;
use nodeferry_engine::job::{Control, Flush, Flushed};
use nodeferry_engine::place::{Nodes, Place};
use nodeferry_engine::{Cluster, Config, Error, Result};
use serde::Serialize;

use super::flush;
use super::watch::amount;
use crate::output;
use crate::session::Session;

/// Flush the sync jobs of nodes, then terminate the nodes
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nodeferry down\n  nodeferry down 10.0.0.7 --yes")]
pub(crate) struct Args {
    /// Their ids or addresses [default: the whole cluster]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Do not flush: what the nodes have not yet sent is lost
    #[arg(long)]
    force: bool,
}

#[derive(Serialize)]
struct Fate {
    id: NodeId,
    terminated: bool,
    error: Option<String>,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let cluster = session.cluster().await?;
    cluster.managing("terminate")?;
    let nodes = choose(&cluster, &args.nodes).await?;
    if !args.yes && !nodes.is_empty() {
        confirm(&cluster, &nodes, args.force)?;
    }
    let (nodes, mut fates, flush_code) = if args.force {
        (nodes, Vec::new(), ExitCode::SUCCESS)
    } else {
        flush_first(&cluster, nodes).await?
    };
    for termination in cluster.terminate(&nodes).await? {
        let error = termination.result.err().map(|error| error.to_string());
        fates.push(Fate { id: termination.id, terminated: error.is_none(), error });
    }
    report(&fates, session)?;
    if flush_code != ExitCode::SUCCESS || fates.iter().any(|fate| !fate.terminated) {
        return Ok(ExitCode::FAILURE);
    }
    if args.nodes.is_empty() && cluster.config().selection.selector.is_none() {
        cluster.destroy().await?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Nodes that ended by themselves are included, so that nothing of them is left behind.
async fn choose(cluster: &Cluster, words: &[String]) -> Result<Vec<Node>> {
    if words.is_empty() {
        return cluster.nodes(Filter { include_terminated: true, ..Filter::default() }).await;
    }
    let mut nodes: Vec<Node> = Vec::new();
    for word in words {
        let node = cluster.resolve(word).await?;
        if nodes.iter().all(|chosen| chosen.id != node.id) {
            nodes.push(node);
        }
    }
    Ok(nodes)
}

/// Returns the nodes that are safe to terminate, the fates of the others, and how the flush ended.
async fn flush_first(cluster: &Arc<Cluster>, nodes: Vec<Node>) -> Result<(Vec<Node>, Vec<Fate>, ExitCode)> {
    let request = Flush { nodes: Some(nodes.iter().map(|node| node.id.clone()).collect()), leaving: true };
    let flushed = Control::of(cluster)?.flush(Some(cluster), &request).await;
    let flushed =
        flushed.map_err(|error| error.context("nothing was terminated (--force skips the flush)"))?;
    for hop in flushed.iter().filter(|hop| hop.files > 0) {
        output::note(format_args!("{hop}: {}", amount(hop.files, hop.bytes)));
    }
    let code = flush::conclude(&flushed);
    let (mut safe, mut spared) = (Vec::new(), Vec::new());
    for node in nodes {
        match danger(&cluster.config(), &node, &flushed) {
            None => safe.push(node),
            Some(danger) => {
                let error = format!(
                    "{danger}. Mend that and try again, or pass --force and lose what it has not sent"
                );
                spared.push(Fate { id: node.id, terminated: false, error: Some(error) });
            }
        }
    }
    Ok((safe, spared, code))
}

/// Why a node is not safe to terminate. No word of a node is not word that it was flushed.
fn danger(config: &Config, node: &Node, flushed: &[Flushed]) -> Option<String> {
    let addresses = || node.internal_addresses.iter().chain(&node.external_addresses);
    let pulls_it = |job: &JobConfig| match &job.from {
        Place::Node { nodes: Nodes::One(word), .. } => {
            word == node.id.as_str() || addresses().any(|own| own.to_string() == *word)
        }
        from => matches!(from, Place::Node { .. }),
    };
    let reason = node.reason.as_deref().unwrap_or("not running");
    let may_hold_files = match node.state {
        NodeState::Running => true,
        // Between two restarts of its container, unless it was never placed or never got its image.
        NodeState::Pending => addresses().next().is_some() && !reason.contains("Image"),
        NodeState::Terminated => false,
    };
    let was_flushed = flushed.iter().any(|hop| hop.lane.node.as_ref() == Some(&node.id));
    if flushed.iter().any(|hop| hop.endangers(&node.id)) {
        Some("its flush failed".to_owned())
    } else {
        (may_hold_files && !was_flushed && config.sync.values().any(pulls_it))
            .then(|| format!("it cannot be flushed now ({reason})"))
    }
}

fn confirm(cluster: &Cluster, nodes: &[Node], force: bool) -> Result<()> {
    const NAMED: usize = 10;
    let mut names: Vec<&str> = nodes.iter().take(NAMED).map(|node| node.id.as_str()).collect();
    if nodes.len() > NAMED {
        names.push("…");
    }
    let unflushed = force && nodes.iter().any(|node| node.state == NodeState::Running);
    let question = format!(
        "Terminate {} of cluster {} ({}){}?",
        output::count(nodes.len(), "node"),
        cluster.name(),
        names.join(", "),
        if unflushed { ", without flushing" } else { "" }
    );
    match output::confirm(&question) {
        Some(true) => Ok(()),
        Some(false) => Err(Error::failure("nothing was terminated")),
        None => Err(Error::usage(
            "there was no answer, so nothing was terminated. Pass --yes to skip the question",
        )),
    }
}

fn report(fates: &[Fate], session: &Session) -> Result<()> {
    for fate in fates {
        match &fate.error {
            Some(error) => output::error(&format_args!("{} is not terminated: {error}", fate.id)),
            None if session.json => {}
            None => output::line(format_args!("terminated {}", fate.id))?,
        }
    }
    if session.json {
        output::json(&fates)?;
    } else if fates.is_empty() {
        output::note("No nodes.");
    }
    Ok(())
}
