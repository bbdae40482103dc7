use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_cluster::Filter;
use nodeferry_kit::doctor::{self, Check, Diagnosis, Report};
use nodeferry_server::client::Client;
use serde_json::json;

use crate::output;
use crate::session::{Session, refuse};

/// Check the config, plugins, credentials, rights, one node and the buckets, and say what to mend
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry doctor\n  nodeferry doctor trainer-0 -n research --json"
)]
pub(crate) struct Args {
    /// The node to try the agent and the direct route on [default: the oldest that runs]
    node: Option<String>,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let mut checks = Vec::new();
    let mut printed = Ok(());
    let report = &mut |check: Check| {
        if !session.json && printed.is_ok() {
            printed = print(&check);
        }
        checks.push(check);
    };
    match session.server()? {
        Some(client) => {
            refuse(
                args.node.as_ref().map(|_| "NODE"),
                "it is the server that reaches the nodes",
            )?;
            examine_server(&client, session, report).await;
        }
        None => {
            doctor::examine(
                &session.host()?,
                session.config(),
                args.node.as_deref(),
                report,
            )
            .await
        }
    }
    printed?;
    let count = |outcome| {
        checks
            .iter()
            .filter(|check| check.outcome == outcome)
            .count()
    };
    let [passed, warnings, failed, skipped] = [
        Diagnosis::Passed,
        Diagnosis::Warning,
        Diagnosis::Failed,
        Diagnosis::Skipped,
    ]
    .map(count);
    if session.json {
        output::json(&json!({"passed": failed == 0, "checks": checks}))?;
    } else {
        let warnings = output::count(warnings, "warning");
        output::line(format_args!(
            "{passed} passed, {warnings}, {failed} failed, {skipped} skipped"
        ))?;
    }
    Ok(u8::from(failed > 0).into())
}

async fn examine_server(client: &Client, session: &Session, report: Report<'_>) {
    if let Err(why) = client.examine(report).await {
        return report(Check::skipped("cluster", why));
    }
    match async { session.site()?.cluster().await }.await {
        Ok(cluster) => {
            let remedy = "Check --cluster. `nodeferry up` sends the server a config, and its operator grants the rest";
            let census = cluster
                .nodes(Filter::default())
                .await
                .map(|nodes| doctor::census(&nodes));
            let is_open = census.is_ok();
            report(Check::of(
                format_args!("cluster {}", cluster.name()),
                census,
                remedy,
            ));
            if is_open {
                client.cluster(cluster.name()).examine_jobs(report).await;
            }
        }
        Err(error) => {
            let remedy = "`nodeferry up` sends the server a config. Among several, choose with --cluster or -f";
            report(Check::failed("cluster", error, remedy))
        }
    }
}

fn print(
    Check {
        subject,
        outcome,
        detail,
        remedy,
    }: &Check,
) -> Result<()> {
    let mark = match outcome {
        Diagnosis::Passed => "ok",
        Diagnosis::Warning => "warn",
        Diagnosis::Failed => "FAIL",
        Diagnosis::Skipped => "skip",
    };
    let mut lines = detail
        .lines()
        .map(str::to_owned)
        .chain(remedy.iter().map(|remedy| format!("→ {remedy}")));
    output::line(format_args!(
        "{mark:4}  {subject:14}  {}",
        lines.next().unwrap_or_default()
    ))?;
    lines.try_for_each(|line| output::line(format_args!("{:22}{line}", "")))
}
