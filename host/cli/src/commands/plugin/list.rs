use std::process::ExitCode;

use nodeferry_engine::Result;
use nodeferry_runtime::{Plugin, PluginSource, built_in_names};
use serde::Serialize;

use super::{Kind, subject};
use crate::output;
use crate::session::Session;

/// List the built-in plugins, and those that the config file names
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nodeferry plugin list\n  nodeferry plugin list --json")]
pub(super) struct Args {}

#[derive(Serialize)]
pub(super) struct Summary<'a> {
    name: &'a str,
    version: &'a str,
    kind: Kind,
    summary: &'a str,
    source: String,
    digest: &'a str,
}

impl<'a> Summary<'a> {
    pub(super) fn of(plugin: &'a Plugin) -> Self {
        let description = plugin.description();
        Self {
            name: plugin.name(),
            version: &description.version,
            kind: Kind::of(plugin),
            summary: &description.summary,
            source: match plugin.source() {
                PluginSource::BuiltIn(_) => "built-in".to_owned(),
                source => source.to_string(),
            },
            digest: plugin.digest(),
        }
    }
}

pub(super) async fn run(_: Args, session: &Session) -> Result<ExitCode> {
    let (host, config) = (session.host()?, session.config()?);
    let mut sources: Vec<_> = built_in_names().map(|name| PluginSource::BuiltIn(name.to_owned())).collect();
    for source in subject::sources(&config) {
        if !sources.contains(source) {
            sources.push(source.clone());
        }
    }
    let (mut plugins, mut code) = (Vec::new(), ExitCode::SUCCESS);
    for source in &sources {
        match host.load_plugin(source, &config).await {
            Ok(plugin) => plugins.push(plugin),
            Err(error) => {
                output::error(&error);
                code = ExitCode::FAILURE;
            }
        }
    }
    plugins.sort_by_key(|plugin| !plugin.is_provider());
    let summaries: Vec<_> = plugins.iter().map(Summary::of).collect();
    if session.json {
        output::json(&summaries)?;
    } else {
        let row = |Summary { name, version, kind, summary, source, .. }: Summary| {
            [name, kind.name(), version, &source, summary].map(str::to_owned)
        };
        output::table(["NAME", "KIND", "VERSION", "SOURCE", "SUMMARY"], summaries.into_iter().map(row))?;
    }
    Ok(code)
}
