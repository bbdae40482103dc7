//! Hands a file of settings to the `kuberay` provider, with what a plugin cannot read for itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeferry_base::{Error, ErrorKind, Remedy, Result};
use nodeferry_cluster::config::document::{self, Fault, Item};
use nodeferry_cluster::{Config, Host};
use nodeferry_runtime::{PluginSource, Provider};
use serde_json::{Map, Value, json};

const PLUGIN: &str = "kuberay";
/// Set in the notebooks of OpenShift AI and Kubeflow.
const NOTEBOOK_VARIABLE: &str = "NB_PREFIX";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Offline,
    Online,
    Apply,
}

pub(super) struct Manifest {
    /// The last is the RayCluster, or its wrapper.
    pub(super) objects: Vec<Value>,
    /// Where `write_to_file` puts them.
    pub(super) default_file: Option<PathBuf>,
}

/// A file of settings, with its template and variables read.
pub(super) struct Settings {
    host: Arc<Host>,
    shown: PathBuf,
    /// The file, and its template.
    sources: Vec<PathBuf>,
    fields: Map<String, Value>,
    /// Of each field.
    lines: BTreeMap<String, u64>,
    writes_to_file: bool,
}

impl Settings {
    pub(super) async fn read(
        host: Arc<Host>,
        shown: &Path,
        namespace: Option<&str>,
    ) -> Result<Self> {
        let stand_in = Config::without_file(Default::default());
        let plugin = host
            .load_plugin(&PluginSource::BuiltIn(PLUGIN.into()), &stand_in)
            .await?;
        let file = host.environment().path(shown);
        let beside = host.environment().within(file.parent().unwrap_or(&file));
        let mut sources = vec![file.clone()];
        let mut lines = BTreeMap::new();
        let mut read = || {
            let mut document = document::read_unexpanded(&file)?;
            let document::Value::Map(entries) = &mut document.value else {
                return Err(Fault::new(
                    "expected a mapping of settings, as in `num_workers: 2`",
                ));
            };
            for (key, item) in entries.iter_mut() {
                check_known(key, &plugin.description().config_schema)?;
                lines.extend(key.text().map(|field| (field.to_owned(), key.line)));
                if let (Some("template"), Some(path)) =
                    (key.text(), item.text().filter(|path| !path.is_empty()))
                {
                    sources.push(beside.path(Path::new(path)));
                    item.value = Item::from(&json!({"$file": path})).value;
                }
            }
            let (document, _) = document.expanded(&beside)?;
            let writes_to_file = document
                .get("write_to_file")
                .map(Item::decode::<Option<bool>>)
                .transpose();
            let named = |fault| Fault {
                keys: vec!["write_to_file".to_owned()],
                ..fault
            };
            Ok((
                document.decode::<Map<String, Value>>()?,
                writes_to_file.map_err(named)?.flatten(),
            ))
        };
        let (mut fields, writes_to_file) = read().map_err(|fault| fault.in_file(shown))?;
        if let Some(prefix) = beside.text(NOTEBOOK_VARIABLE) {
            fields.entry("managed_by").or_insert(prefix.into());
        }
        fields.extend(namespace.map(|namespace| ("namespace".to_owned(), namespace.into())));
        Ok(Self {
            host,
            shown: shown.to_owned(),
            sources,
            fields,
            lines,
            writes_to_file: writes_to_file == Some(true),
        })
    }

    pub(super) fn sources(&self) -> &[PathBuf] {
        &self.sources
    }

    pub(super) async fn manifest(&self, mode: Mode) -> Result<Manifest> {
        let objects = self
            .objects(mode)
            .await
            .map_err(|error| self.placed(error))?;
        let name = objects
            .last()
            .and_then(|outermost| outermost["metadata"]["name"].as_str());
        let file =
            Path::new("~/.codeflare/resources").join(format!("{}.yaml", name.unwrap_or_default()));
        Ok(Manifest {
            default_file: self
                .writes_to_file
                .then(|| self.host.environment().path(&file)),
            objects,
        })
    }

    /// The plugin knows no lines, but starts a refusal with the field's name.
    fn placed(&self, error: Error) -> Error {
        let text = error.to_string();
        let refusal = text
            .strip_prefix(&format!("plugin {PLUGIN}: "))
            .filter(|_| error.kind() == ErrorKind::Usage);
        let line = refusal
            .map(|text| text.trim_start_matches("config."))
            .and_then(|refusal| {
                let field = refusal.split([' ', '.', ',', ':']).next()?;
                Some(Fault::at(*self.lines.get(field)?, refusal))
            });
        line.map_or_else(
            || error.context(self.shown.display()),
            |fault| fault.in_file(&self.shown),
        )
    }

    async fn objects(&self, mode: Mode) -> Result<Vec<Value>> {
        let or_offline = |error: Error| match mode {
            Mode::Online => error.with_remedy(Remedy::Offline),
            _ => error,
        };
        if mode != Mode::Offline {
            self.host
                .kubernetes()
                .target()
                .await
                .map_err(|error| or_offline(error.into()))?;
        }
        let provider = self.provider(mode).await?;
        if mode == Mode::Apply {
            if provider.is_read_only() {
                return Err(Error::usage(
                    "these settings are read-only. Take out `adopt` and `manage`",
                ));
            }
            provider.ensure().await?;
        }
        match provider
            .render(mode == Mode::Offline)
            .await
            .map_err(Error::from)
        {
            Ok(Some(objects)) if !objects.is_empty() => Ok(objects),
            Ok(_) => Err(Error::usage(
                "an adopted cluster has no manifest. Take out `adopt`",
            )),
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(or_offline(error)),
            Err(error) => Err(error),
        }
    }

    async fn provider(&self, mode: Mode) -> Result<Provider> {
        let mut fields = Value::from(self.fields.clone());
        if mode == Mode::Apply {
            fields["apply"] = true.into();
        }
        // Offline, a plugin is denied even the kubeconfig's namespace.
        if mode == Mode::Offline && (fields["namespace"].is_null() || fields["namespace"] == "") {
            let target = self.host.kubernetes().target().await.inspect_err(|error| {
                tracing::debug!("{error}");
                tracing::warn!(
                    "there is no current namespace, so `default` is used. Set `namespace`, or pass -n"
                );
            });
            fields["namespace"] = target.map_or("default", |target| &target.namespace).into();
        }
        let config = |cluster: &Value| {
            Config::decode(&Item::from(
                &json!({"cluster": cluster, "provider": {"plugin": PLUGIN, "config": fields}}),
            ))
        };
        // The plugin makes an empty name from the cluster's, and is the one to refuse a bad one.
        let config = match config(&fields["name"]) {
            Ok(config) => config,
            Err(_) => {
                config(&random_uuid()?.into()).map_err(|fault| Error::usage(fault.message))?
            }
        };
        nodeferry_cluster::provider_alone(&self.host, &config).await
    }
}

/// The plugin's schema would refuse it too, but knows no line.
fn check_known(key: &Item, schema: &Value) -> Result<(), Fault> {
    let word = key.text().unwrap_or_default();
    let known = schema["properties"].as_object().into_iter().flatten();
    if known.clone().any(|(field, _)| field == word) {
        return Ok(());
    }
    let nearest = nodeferry_base::text::nearest(word, known.map(|(field, _)| field.as_str()));
    Err(Fault::at(
        key.line,
        format!(
            "unknown field `{word}`. The nearest is `{}`",
            nearest.unwrap_or_default()
        ),
    ))
}

fn random_uuid() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::failure(format!("cannot generate a name: {error}")))?;
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    Ok(format!(
        "{}-{}-4{}-8{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..]
    ))
}
