use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::Cluster;
use serde::Serialize;
use serde_json::Value;

use super::Kind;
use super::subject::{self, Subject};
use crate::output;
use crate::session::Session;
use crate::site::PluginSummary;

/// Show what a plugin is, the config that it takes, and the grants that it needs
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nodeferry plugin inspect ./cloud.wasm\n  \
                        nodeferry plugin inspect kubernetes --config '{namespace: research}'")]
pub(super) struct Args {
    #[command(flatten)]
    subject: subject::Args,
}

#[derive(Serialize)]
struct Facts<'a> {
    #[serde(flatten)]
    summary: PluginSummary,
    optional_interfaces: Vec<&'static str>,
    wants_changes: bool,
    config_schema: &'a Value,
}

#[derive(Serialize)]
struct Needs {
    grants: Value,
}

#[derive(Serialize)]
struct Whole<'a> {
    #[serde(flatten)]
    facts: Facts<'a>,
    #[serde(flatten)]
    needs: Needs,
    /// Whether the grants are those of the user's config, and not of a typical one.
    grants_for_config: bool,
}

pub(super) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let subject = Subject::find(args.subject, session).await?;
    let plugin = &subject.plugin;
    let description = subject.plugin.description();
    let facts = Facts {
        summary: PluginSummary::of(plugin),
        optional_interfaces: plugin.optional_interfaces(),
        wants_changes: description.wants_changes,
        config_schema: &description.config_schema,
    };
    // Someone whose config is refused has all the more use for the schema.
    let (needed, code) = match needed(&subject, session).await {
        Ok(needed) => (needed, Ok(ExitCode::SUCCESS)),
        Err(error) => (None, Err(error)),
    };
    let grants_for_config = needed.is_some();
    let needs = Needs {
        grants: needed.unwrap_or_else(|| description.grants.clone()),
    };
    if session.json {
        output::json(&Whole {
            facts,
            needs,
            grants_for_config,
        })?;
        return code;
    }
    yaml(&facts)?;
    if Kind::of(plugin) == Kind::Provider {
        let whose = if grants_for_config {
            "this config"
        } else {
            "a typical config"
        };
        output::line("")?;
        output::line(format_args!(
            "# What it asks for with {whose}. To allow that, put it under `provider`."
        ))?;
        yaml(&needs)?;
    }
    code
}

async fn needed(subject: &Subject, session: &Session) -> Result<Option<Value>> {
    if !subject.plugin.is_provider() || !subject.has_config() {
        return Ok(None);
    }
    let cluster = Cluster::open(session.host()?, subject.as_provider()).await?;
    Ok(Some(cluster.provider().needed_grants()?))
}

fn yaml(value: &impl Serialize) -> Result<()> {
    let text = serde_saphyr::to_string(value);
    let text =
        text.map_err(|error| Error::failure(format!("cannot write the result as YAML: {error}")))?;
    text.lines().try_for_each(output::line)
}
