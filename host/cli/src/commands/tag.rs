use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_server::client::NodeRecord;

use super::nodes;
use super::nodes::parse_tag;
use crate::output;
use crate::session::Session;

/// Add or replace tags of a node
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nodeferry tag 10.0.0.7 role=trainer owner=ada")]
pub(crate) struct Args {
    /// Its id or address
    node: String,
    /// The tags to set; the node keeps its others
    #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_tag)]
    tags: Vec<(String, String)>,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let cluster = session.site()?.cluster().await?;
    let mut node = cluster.resolve(&args.node).await?;
    let mut tags = args.tags.into_iter().collect();
    cluster.tag(&node, &tags).await?;
    node.tags.append(&mut tags);
    if session.json {
        output::json(&NodeRecord::from(node))?;
    } else {
        nodes::print(&[node], session)?;
    }
    Ok(ExitCode::SUCCESS)
}
