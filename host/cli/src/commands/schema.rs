use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_cluster::config::SCHEMA;

use crate::output;

/// Print the JSON Schema of the config file, for an editor
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nodeferry schema >nodeferry.schema.json")]
pub(crate) struct Args {}

pub(crate) fn run(Args {}: Args) -> Result<ExitCode> {
    SCHEMA.lines().try_for_each(output::line)?;
    Ok(ExitCode::SUCCESS)
}
