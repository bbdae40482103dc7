use std::process::ExitCode;

use nodeferry_base::Result;

use crate::output;
use crate::session::Session;
use crate::site::PluginSummary;

/// List the built-in plugins, and those that the config file names or that were uploaded to the server
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nodeferry plugin list\n  nodeferry plugin list --json")]
pub(super) struct Args {}

pub(super) async fn run(_: Args, session: &Session) -> Result<ExitCode> {
    let mut plugins = Vec::new();
    let mut code = ExitCode::SUCCESS;
    for plugin in session.site()?.plugins().await? {
        match plugin {
            Ok(plugin) => plugins.push(plugin),
            Err(error) => {
                output::error(&error);
                code = ExitCode::FAILURE;
            }
        }
    }
    plugins.sort_by_key(|plugin| plugin.kind != "provider");
    if session.json {
        output::json(&plugins)?;
    } else {
        let row = |PluginSummary {
                       name,
                       version,
                       kind,
                       summary,
                       source,
                       ..
                   }| { [name, kind, version, source, summary] };
        output::table(
            ["NAME", "KIND", "VERSION", "SOURCE", "SUMMARY"],
            plugins.into_iter().map(row),
        )?;
    }
    Ok(code)
}
