use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_jobs::{Swap, SwapOutcome};

use crate::output;
use crate::session::Session;

/// Make the running watch read its config and plugins again, and say what it swapped
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry reload\n  cp target/my-policy.wasm . && nodeferry reload"
)]
pub(crate) struct Args {}

pub(crate) async fn run(_: Args, session: &Session) -> Result<ExitCode> {
    report(&session.site()?.reload().await?, session)
}

pub(super) fn report(swaps: &[Swap], session: &Session) -> Result<ExitCode> {
    for swap in swaps {
        match swap.outcome {
            SwapOutcome::Refused => output::error(&describe(swap)),
            _ if session.json => {}
            _ => output::line(describe(swap))?,
        }
    }
    if session.json {
        output::json(&swaps)?;
    }
    Ok(
        if swaps
            .iter()
            .any(|swap| swap.outcome == SwapOutcome::Refused)
        {
            ExitCode::from(2)
        } else {
            ExitCode::SUCCESS
        },
    )
}

pub(super) fn describe(
    Swap {
        job,
        plugin,
        outcome,
        error,
        swap_seconds,
        ..
    }: &Swap,
) -> String {
    let subject = job.as_deref().unwrap_or("provider");
    match outcome {
        SwapOutcome::Swapped => {
            format!(
                "{subject}: swapped to {plugin} in {:.1} ms",
                swap_seconds.unwrap_or_default() * 1e3
            )
        }
        SwapOutcome::Unchanged => format!("{subject}: {plugin} is in force"),
        SwapOutcome::Refused => {
            format!(
                "{subject}: refused, and left as it was: {}",
                error.as_deref().unwrap_or(plugin)
            )
        }
        SwapOutcome::Started => format!("{subject}: started with {plugin}"),
        SwapOutcome::Stopped => format!("{subject}: stopped"),
    }
}
