use std::net::IpAddr;
use std::process::ExitCode;
use std::time::Duration;

use nodeferry_base::Result;
use nodeferry_cluster::{Filter, NODE_TYPE_TAG, Node};
use nodeferry_server::client::NodeRecord;

use crate::output;
use crate::session::Session;

/// List the cluster's nodes
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry nodes --tag role=trainer\n  nodeferry nodes -n research -l app=ray --json"
)]
pub(crate) struct Args {
    /// Only the nodes with this tag; may be repeated
    #[arg(long = "tag", value_name = "KEY=VALUE", value_parser = parse_tag)]
    tags: Vec<(String, String)>,
    /// Also show nodes that have ended, and why
    #[arg(short, long)]
    all: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let filter = Filter {
        tags: args.tags.into_iter().collect(),
        ids: None,
        include_terminated: args.all,
    };
    let nodes = session.site()?.cluster().await?.nodes(filter).await?;
    print(&nodes, session)?;
    Ok(ExitCode::SUCCESS)
}

pub(super) fn print(nodes: &[Node], session: &Session) -> Result<()> {
    if session.json {
        return output::json(
            &nodes
                .iter()
                .cloned()
                .map(NodeRecord::from)
                .collect::<Vec<_>>(),
        );
    }
    if nodes.is_empty() {
        output::note("No nodes.");
        return Ok(());
    }
    output::table(
        ["NODE", "TYPE", "STATE", "ADDRESS", "AGE", "TAGS", "REASON"],
        nodes.iter().map(to_row),
    )
}

fn to_row(node: &Node) -> [String; 7] {
    let address = node
        .internal_addresses
        .first()
        .or(node.external_addresses.first());
    let tags = node
        .tags
        .iter()
        .filter(|(key, _)| *key != NODE_TYPE_TAG)
        .map(|(key, value)| format!("{key}={}", shortened(value)));
    [
        node.id.to_string(),
        node.tags.get(NODE_TYPE_TAG).cloned().unwrap_or_default(),
        node.state.to_string(),
        address.map(IpAddr::to_string).unwrap_or_default(),
        node.created
            .map(|created| age(created.elapsed().unwrap_or_default()))
            .unwrap_or_default(),
        tags.collect::<Vec<_>>().join(","),
        node.reason.clone().unwrap_or_default(),
    ]
}

/// Ray's tags hold several hashes, which would fill the screen.
fn shortened(value: &str) -> String {
    if value.chars().count() > 32 {
        format!("{value:.8}…")
    } else {
        value.to_owned()
    }
}

fn age(elapsed: Duration) -> String {
    match elapsed.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub(super) fn parse_tag(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}
