use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_jobs::{Backlog, HopState, HopStatus, JobStatus, Time};

use crate::output;
use crate::session::Session;

pub(super) const SLOW_TIMER: &str =
    "The host copies on a slow timer meanwhile. `nodeferry plugin rollback` undoes a swap";

/// Show each sync job's policy, and how each of its nodes stands
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nodeferry status\n  nodeferry status --json")]
pub(crate) struct Args {}

pub(crate) async fn run(_: Args, session: &Session) -> Result<ExitCode> {
    let jobs = session.site()?.status().await?;
    if session.json {
        output::json(&jobs)?;
    } else if jobs.is_empty() {
        output::note("No sync jobs.");
    } else {
        for (index, job) in jobs.iter().enumerate() {
            if index > 0 {
                output::line("")?;
            }
            print(job)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn print(
    JobStatus {
        job,
        watching,
        policy,
        policy_error,
        refused,
        hops,
        checkpoints,
        waiting,
        skipped,
        ..
    }: &JobStatus,
) -> Result<()> {
    output::line(format_args!(
        "{job}: policy {policy}{}",
        if *watching {
            ""
        } else {
            ", but no watch is running it"
        }
    ))?;
    if let Some(error) = policy_error {
        output::line(format_args!("The policy is failing: {}", one_line(error)))?;
        output::line(SLOW_TIMER)?;
    }
    if let Some(error) = refused {
        output::line(format_args!(
            "The config's last change was refused: {}",
            one_line(error)
        ))?;
    }
    for newest in checkpoints {
        let step = newest
            .step
            .map(|step| format!(" (step {step})"))
            .unwrap_or_default();
        let age = indicatif::HumanDuration(
            std::time::Duration::try_from_secs_f64(newest.age_seconds).unwrap_or_default(),
        );
        output::line(format_args!(
            "Newest whole checkpoint: {}{step}, {age:#} ago",
            newest.path
        ))?;
    }
    for (label, paths) in [("Not whole", waiting), ("Skipped", skipped)] {
        paths
            .iter()
            .try_for_each(|it| output::line(format_args!("{label}: {}: {}", it.path, it.reason)))?;
    }
    if hops.is_empty() {
        return output::line("None of its nodes is running.");
    }
    output::table(
        ["HOP", "STATE", "LAST SUCCESS", "OUTSTANDING", "LAST ERROR"],
        hops.iter().map(row),
    )?;
    for hop in hops.iter().filter(|hop| hop.state == HopState::Lost) {
        if let Some((
            node,
            Backlog {
                files: files @ 1..,
                paths,
                ..
            },
        )) = hop.lane.node.as_ref().zip(hop.outstanding.as_ref())
        {
            let more = if *files > paths.len() as u64 {
                ", …"
            } else {
                ""
            };
            output::line(format_args!(
                "{node} had not sent: {}{more}",
                paths.join(", ")
            ))?;
        }
    }
    Ok(())
}

fn row(hop: &HopStatus) -> [String; 5] {
    let error = hop.last_error_at.zip(hop.last_error.as_ref());
    [
        hop.lane.to_string(),
        hop.state.to_string(),
        hop.last_success.map_or_else(|| "never".to_owned(), ago),
        backlog(hop.outstanding.as_ref()),
        error
            .map(|(time, error)| format!("{}: {}", ago(time), one_line(error)))
            .unwrap_or_default(),
    ]
}

pub(super) fn backlog(backlog: Option<&Backlog>) -> String {
    match backlog {
        None => "unknown".to_owned(),
        Some(Backlog { files: 0, .. }) => "nothing".to_owned(),
        Some(Backlog { files, bytes, .. }) => output::amount(*files, *bytes),
    }
}

fn ago(Time(time): Time) -> String {
    format!(
        "{:#} ago",
        indicatif::HumanDuration(time.elapsed().unwrap_or_default())
    )
}

fn one_line(text: &str) -> String {
    text.lines().map(str::trim).collect::<Vec<_>>().join(" ")
}
