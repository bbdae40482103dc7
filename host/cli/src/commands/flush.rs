use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_jobs::{Flushed, Hop};

use crate::output;
use crate::session::Session;

/// Wait until every hop of every sync job durably holds all that was written before now
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry flush\n  nodeferry exec --all -- ./train.sh && nodeferry flush"
)]
pub(crate) struct Args {}

pub(crate) async fn run(_: Args, session: &Session) -> Result<ExitCode> {
    let flushed = session.site()?.flush().await?;
    if session.json {
        output::json(&flushed)?;
    } else {
        print(&flushed)?;
    }
    Ok(conclude(&flushed))
}

pub(super) fn print(flushed: &[Flushed]) -> Result<()> {
    if flushed.is_empty() {
        output::note("Nothing to flush: there is no sync job, or no node is running.");
    }
    let mut done = flushed.iter().filter(|hop| hop.error.is_none());
    done.try_for_each(|hop| {
        output::line(format_args!(
            "{hop}: flushed, {}",
            output::amount(hop.files, hop.bytes)
        ))
    })
}

/// Tells of all that did not go as a user would hope.
pub(super) fn conclude(flushed: &[Flushed]) -> ExitCode {
    for hop in flushed {
        if let Some(error) = &hop.error {
            output::error(&format_args!("{hop}: not flushed: {error}"));
        }
        hop.warnings
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        // An upload's source is missing only because its nodes' are.
        let follows_nodes = hop.lane.hop == Hop::DriverToBucket
            && flushed.iter().any(|other| other.lane.node.is_some());
        if hop.source_missing && !follows_nodes {
            tracing::warn!(
                "{hop}: the source does not exist. If it should, check the job's `from`"
            );
        }
        if !hop.incomplete.is_empty() {
            tracing::warn!(
                "{hop}: unfinished, so kept in .nodeferry/incomplete/: {}. If one is whole after all, say so by \
                 `nodeferry hint finished PATH`, or set a `marker` in its policy's config",
                hop.incomplete.join(", ")
            );
        }
    }
    if flushed.iter().any(|hop| hop.error.is_some()) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
