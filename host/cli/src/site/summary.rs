use nodeferry_base::Result;
use nodeferry_cluster::{Config, Host};
use nodeferry_runtime::{Plugin, PluginSource, built_in_names};
use nodeferry_server::client::PluginRecord;
use serde::Serialize;

/// A plugin, as `plugin list` shows it.
#[derive(Serialize)]
pub(crate) struct PluginSummary {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) kind: String,
    pub(crate) summary: String,
    pub(crate) source: String,
    digest: String,
}

/// The built-in plugins, and then those that `config` names.
pub(super) async fn with_built_ins(host: &Host, config: &Config) -> Vec<Result<PluginSummary>> {
    let mut sources: Vec<_> = built_in_names()
        .map(|name| PluginSource::BuiltIn(name.to_owned()))
        .collect();
    for source in config.plugins() {
        if !sources.contains(source) {
            sources.push(source.clone());
        }
    }
    let mut plugins = Vec::new();
    for source in &sources {
        plugins.push(
            host.load_plugin(source, config)
                .await
                .map(|plugin| PluginSummary::of(&plugin)),
        );
    }
    plugins
}

impl PluginSummary {
    pub(crate) fn of(plugin: &Plugin) -> Self {
        let description = plugin.description();
        Self {
            name: plugin.name().to_owned(),
            version: description.version.clone(),
            kind: if plugin.is_provider() {
                "provider"
            } else {
                "policy"
            }
            .to_owned(),
            summary: description.summary.clone(),
            source: match plugin.source() {
                PluginSource::BuiltIn(_) => "built-in".to_owned(),
                source => source.to_string(),
            },
            digest: plugin.digest().to_owned(),
        }
    }

    /// The version that is in force.
    pub(super) fn of_upload(
        PluginRecord {
            name,
            active,
            versions,
            ..
        }: PluginRecord,
    ) -> Option<Self> {
        let active = versions
            .into_iter()
            .find(|version| version.digest == active)?;
        Some(Self {
            source: PluginSource::Uploaded(name.clone()).to_string(),
            name,
            version: active.version,
            kind: active.kind,
            summary: active.summary,
            digest: active.digest,
        })
    }
}
