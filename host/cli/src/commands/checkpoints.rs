use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_cluster::checkpoints::{self, Listed};
use nodeferry_cluster::place::Place;

use super::copy::{fleet_for, place, session_for};
use crate::output;
use crate::session::Session;

/// List the checkpoints that jobs have committed
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry checkpoints\n  nodeferry checkpoints s3://experiments/run --latest"
)]
pub(crate) struct Args {
    /// A folder or a bucket [default: each job's]
    #[arg(value_parser = place())]
    place: Option<Place>,

    /// Print only the path of the newest whole one
    #[arg(long)]
    latest: bool,
}

pub(crate) async fn run(Args { place, latest }: Args, session: &Session) -> Result<ExitCode> {
    let listed = match place {
        Some(place) => {
            let place = place.within(&session.environment)?;
            let session = &session_for([&place, &place], session)?;
            let cluster = fleet_for([&place, &place], session).await?;
            checkpoints::list(&place, &session.host()?, cluster.as_deref()).await?
        }
        None => session.site()?.checkpoints().await?,
    };
    match (latest, session.json) {
        (true, true) => output::json(checkpoints::latest(&listed)?)?,
        (true, false) => output::line(checkpoints::latest(&listed)?.full_path())?,
        (false, true) => output::json(&listed)?,
        (false, false) if listed.is_empty() => {
            output::note("No checkpoint has been committed there.")
        }
        (false, false) => output::table(
            ["CHECKPOINT", "STEP", "STATE", "SIZE", "NODES", "COMMITTED"],
            listed.iter().map(row),
        )?,
    }
    Ok(ExitCode::SUCCESS)
}

fn row(it: &Listed) -> [String; 6] {
    [
        it.full_path(),
        it.step.map(|step| step.to_string()).unwrap_or_default(),
        it.state.to_string(),
        output::amount(it.files, it.bytes),
        it.nodes.len().to_string(),
        it.committed.clone(),
    ]
}
