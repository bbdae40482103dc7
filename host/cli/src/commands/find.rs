use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_server::client::NodeRecord;

use crate::output;
use crate::session::Session;

/// Print the id of the node that has an address
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry find tcp://10.0.0.7:4021\n  nodeferry find '[fd00::7]:4021' --json"
)]
pub(crate) struct Args {
    /// An IPv4 or IPv6 address, alone or in a worker's URL
    address: String,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let node = session.site()?.cluster().await?.find(&args.address).await?;
    if session.json {
        output::json(&NodeRecord::from(node))?;
    } else {
        output::line(&node.id)?;
    }
    Ok(ExitCode::SUCCESS)
}
