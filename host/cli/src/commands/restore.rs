use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_cluster::checkpoints::{self, Restored};
use nodeferry_cluster::place::Place;
use nodeferry_sync::Cancel;

use super::copy::{fleet_for, place, session_for};
use crate::interrupt::Interrupt;
use crate::output;
use crate::session::Session;

/// Copy the newest whole checkpoint of each series, checked against its record
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry restore s3://experiments/run ./resume\n  nodeferry restore ./results '*:/tmp/out'"
)]
pub(crate) struct Args {
    /// A folder or a bucket that a job has committed checkpoints to
    #[arg(value_name = "SRC", value_parser = place())]
    source: Place,

    /// The folder that is to hold each under its own name: PATH, NODE:PATH or '*:PATH'
    #[arg(value_name = "DST", value_parser = place())]
    destination: Place,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let source = args.source.within(&session.environment)?;
    let destination = args.destination.within(&session.environment)?;
    let session = &session_for([&source, &destination], session)?;
    let cluster = fleet_for([&source, &destination], session).await?;

    let cancel = Cancel::new();
    let stop = cancel.clone();
    let interrupt = Interrupt::on_signal(move || stop.cancel())?;
    let restored = checkpoints::restore(
        &source,
        &destination,
        &session.host()?,
        cluster.as_deref(),
        &cancel,
    )
    .await?;
    if session.json {
        output::json(&restored)?;
    }
    let code = conclude(&restored);
    Ok(interrupt.exit_code().map_or(code, ExitCode::from))
}

/// Says what was restored, and what did not go as a user would hope.
pub(super) fn conclude(
    Restored {
        job,
        checkpoints,
        transfers,
        warnings,
    }: &Restored,
) -> ExitCode {
    let whose = job
        .as_ref()
        .map(|job| format!("{job}: "))
        .unwrap_or_default();
    warnings
        .iter()
        .chain(transfers.iter().flat_map(|it| &it.warnings))
        .for_each(|warning| tracing::warn!("{whose}{warning}"));
    let mut errors = transfers
        .iter()
        .filter_map(|it| it.error.as_ref())
        .peekable();
    if errors.peek().is_some() {
        errors.for_each(|error| output::error(&format_args!("{whose}not restored: {error}")));
        return ExitCode::FAILURE;
    }
    for it in checkpoints {
        output::note(format_args!(
            "{whose}restored {}, {}",
            it.full_path(),
            output::amount(it.files, it.bytes)
        ));
    }
    ExitCode::SUCCESS
}
