use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::{Filter, Fleet, Node, NodeState};
use nodeferry_jobs::{Down, Downed, Fate, HopState, HopStatus, JobStatus};

use super::flush;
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

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let site = session.site()?;
    let cluster = site.cluster_to_shrink().await?;
    let nodes = choose(&*cluster, &args.nodes).await?;
    if !args.force && nodes.iter().any(|node| node.state == NodeState::Running) {
        // If this fails, so does the flush, which says why.
        site.status()
            .await
            .iter()
            .flatten()
            .for_each(warn_if_never_found);
    }
    if !args.yes && !nodes.is_empty() {
        confirm(&*cluster, &nodes, args.force)?;
    }
    let down = Down {
        nodes,
        gone: Vec::new(),
        is_whole: args.nodes.is_empty(),
        force: args.force,
    };
    let Downed {
        flushed,
        fates,
        rest,
    } = site.down(down).await?;
    for hop in flushed.iter().filter(|hop| hop.files > 0) {
        output::note(format_args!(
            "{hop}: {}",
            output::amount(hop.files, hop.bytes)
        ));
    }
    let flush_code = flush::conclude(&flushed);
    report(&fates, session)?;
    rest?;
    Ok(if fates.iter().all(|fate| fate.terminated) {
        flush_code
    } else {
        ExitCode::FAILURE
    })
}

/// Nodes that ended by themselves are included, so that nothing of them is left behind.
async fn choose(cluster: &dyn Fleet, words: &[String]) -> Result<Vec<Node>> {
    if words.is_empty() {
        return cluster
            .nodes(Filter {
                include_terminated: true,
                ..Filter::default()
            })
            .await;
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

/// Before the question, since a mistyped `from` would let every result go down with its node.
fn warn_if_never_found(job: &JobStatus) {
    let is_waiting =
        |hop: &HopStatus| hop.lane.hop.is_from_nodes() && hop.state == HopState::Waiting;
    if !job.source_found && job.hops.iter().any(is_waiting) {
        tracing::warn!(
            "job {}: its source has never existed on any node, so it has brought nothing home. If the nodes \
             hold results, check the job's `from` before you terminate them",
            job.job
        );
    }
}

fn confirm(cluster: &dyn Fleet, nodes: &[Node], force: bool) -> Result<()> {
    const NAMED: usize = 10;
    let mut names: Vec<&str> = nodes
        .iter()
        .take(NAMED)
        .map(|node| node.id.as_str())
        .collect();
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
