use std::collections::HashSet;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::ProgressBar;
use nodeferry_base::Result;
use nodeferry_cluster::{Filter, Fleet, Growth, Node, NodeId, NodeState};

use super::{nodes, restore};
use crate::output;
use crate::session::Session;

/// Create the nodes that the config asks for, and wait until they run
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nodeferry up\n  nodeferry up worker=8 --timeout 20m")]
pub(crate) struct Args {
    /// How many nodes of a type there should be; none is terminated [default: the config's counts]
    #[arg(value_name = "TYPE=COUNT", value_parser = parse_target)]
    targets: Vec<(String, u32)>,
    /// How long to wait for the nodes to run
    #[arg(long, default_value = "10m", value_name = "TIME", value_parser = parse_duration)]
    timeout: Duration,
    /// Return as soon as the nodes are asked for
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let site = session.site()?;
    let cluster = site.cluster_to_grow().await?;
    let growths = cluster.up(&args.targets.into_iter().collect()).await?;
    // With no node type, the nodes are those that came with the cluster, as a RayCluster's do.
    let mut nodes = if growths.is_empty() {
        cluster.nodes(Filter::default()).await?
    } else {
        Vec::new()
    };
    for growth in growths {
        report(&growth);
        nodes.extend(growth.nodes);
    }
    if !args.no_wait && nodes.iter().any(|node| node.state != NodeState::Running) {
        nodes = wait(&*cluster, &nodes, args.timeout).await?;
    }
    let restored = if args.no_wait {
        Vec::new()
    } else {
        site.restore().await?
    };
    let codes: Vec<_> = restored.iter().map(restore::conclude).collect();
    nodes::print(&nodes, session)?;
    Ok(codes
        .into_iter()
        .find(|code| *code != ExitCode::SUCCESS)
        .unwrap_or_default())
}

fn report(
    Growth {
        node_type,
        target,
        created,
        nodes,
    }: &Growth,
) {
    let living = output::count(nodes.len(), "node");
    output::note(match created {
        0 if nodes.len() > *target as usize => {
            format!(
                "{node_type}: {living} already, more than {target}. `nodeferry down NODE` removes one"
            )
        }
        0 => format!("{node_type}: {living} already"),
        _ => format!(
            "{node_type}: created {}",
            output::count(*created as usize, "node")
        ),
    });
}

async fn wait(cluster: &dyn Fleet, nodes: &[Node], patience: Duration) -> Result<Vec<Node>> {
    let ids: Vec<NodeId> = nodes.iter().map(|node| node.id.clone()).collect();
    let spinner = output::progress().add(ProgressBar::new_spinner());
    spinner.enable_steady_tick(Duration::from_millis(100));
    let mut told = HashSet::new();
    let observe = |nodes: &[Node]| {
        let running = nodes
            .iter()
            .filter(|node| node.state == NodeState::Running)
            .count();
        spinner.set_message(format!("{running} of {} running", nodes.len()));
        for node in nodes.iter().filter(|node| node.state == NodeState::Pending) {
            if let Some(reason) = &node.reason
                && told.insert(reason.clone())
            {
                output::note(format_args!("waiting for {}: {reason}", node.id));
            }
        }
    };
    let running = cluster.wait_until_running(&ids, patience, observe).await;
    spinner.finish_and_clear();
    running
}

fn parse_target(text: &str) -> Result<(String, u32), &'static str> {
    let target = text
        .split_once('=')
        .and_then(|(name, count)| Some((name.to_owned(), count.parse().ok()?)));
    target.ok_or("write TYPE=COUNT, as in worker=3")
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().map(Duration::from_secs);
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or("write a time such as 300, 300s or 5m")
}
