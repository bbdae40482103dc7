//! Reads and merges kubeconfig files as kubectl does.
//!
//! An entry is decoded only when it is used, so that one which is half written spoils no other.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use kube::config::{AuthInfo, Cluster};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use crate::{Error, Result};

/// The keys whose values are paths that start at the file's folder.
const PATHS: [&str; 4] = [
    "certificate-authority",
    "client-certificate",
    "client-key",
    "tokenFile",
];

#[derive(Default)]
pub(in crate::kubernetes) struct Kubeconfig {
    pub(super) current_context: Option<String>,
    /// Those of earlier files come first, and win.
    entries: Vec<Entry>,
}

struct Entry {
    /// `cluster`, `context` or `user`.
    kind: &'static str,
    name: String,
    fields: Map<String, Value>,
    file: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::kubernetes) struct Context {
    pub(super) cluster: String,
    pub(super) user: String,
    pub(super) namespace: Option<String>,
}

impl Kubeconfig {
    /// A file that does not exist is skipped.
    pub(super) fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut merged = Self::default();
        for path in paths.iter().filter(|path| path.exists()) {
            let file = File::open(path).map_err(|error| unusable(path, &error.to_string()))?;
            merged.add(file, path)?;
        }
        Ok(merged)
    }

    pub(in crate::kubernetes) fn from_text(text: &str) -> Result<Self> {
        let mut kubeconfig = Self::default();
        kubeconfig.add(text.as_bytes(), Path::new(""))?;
        Ok(kubeconfig)
    }

    fn add(&mut self, mut reader: impl Read, path: &Path) -> Result<()> {
        let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
        for document in serde_saphyr::read_with_options::<_, Map<_, _>>(&mut reader, options) {
            // The parser's own message quotes nearby lines, which may hold a token.
            let document = document.map_err(|error| match error.location() {
                Some(place) => unusable(path, &format!("it is malformed at line {}", place.line())),
                None => unusable(path, "it is malformed"),
            })?;
            let document = Value::Object(without_blanks(&document));
            if self.current_context.is_none() {
                self.current_context = name_in(&document["current-context"]);
            }
            for kind in ["cluster", "context", "user"] {
                let listed = document[format!("{kind}s")]
                    .as_array()
                    .into_iter()
                    .flatten();
                self.entries.extend(listed.map(|named| {
                    Entry {
                        kind,
                        name: name_in(&named["name"]).unwrap_or_default(),
                        fields: named[kind]
                            .as_object()
                            .map(without_blanks)
                            .unwrap_or_default(),
                        file: path.to_owned(),
                    }
                }));
            }
        }
        Ok(())
    }

    fn entry(&self, kind: &str, name: &str) -> Option<&Entry> {
        self.entries
            .iter()
            .find(|entry| entry.kind == kind && entry.name == name)
    }

    pub(super) fn context_names(&self) -> Vec<&str> {
        let contexts = self.entries.iter().filter(|entry| entry.kind == "context");
        contexts.map(|entry| entry.name.as_str()).collect()
    }

    pub(super) fn context(&self, name: &str) -> Result<Option<Context>> {
        self.entry("context", name).map(Entry::decode).transpose()
    }

    pub(super) fn cluster(&self, name: &str) -> Result<Option<Cluster>> {
        self.entry("cluster", name).map(Entry::decode).transpose()
    }

    /// A user that is missing has no credentials.
    pub(in crate::kubernetes) fn user(&self, name: &str) -> Result<AuthInfo> {
        let user = self.entry("user", name).map(Entry::decode).transpose()?;
        Ok(user.unwrap_or_default())
    }

    pub(super) fn file_of_user(&self, name: &str) -> Option<&Path> {
        Some(&self.entry("user", name)?.file)
    }
}

impl Entry {
    fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        let folder = self.file.parent().unwrap_or(Path::new(""));
        let resolve = |path: &mut Value| {
            if let Value::String(path) = path {
                *path = folder.join(&*path).to_string_lossy().into_owned();
            }
        };
        let mut fields = Value::Object(self.fields.clone());
        for key in PATHS {
            fields.get_mut(key).map(resolve);
        }
        // A program that is named without a slash is looked for on the `PATH`.
        let program = fields.pointer_mut("/exec/command");
        if let Some(program) =
            program.filter(|name| name.as_str().is_some_and(|name| name.contains('/')))
        {
            resolve(program);
        }
        // Only the key is named: the decoder's own message quotes the value, which may be a secret.
        serde_path_to_error::deserialize(fields).map_err(|error| {
            let Self { kind, name, .. } = self;
            let key = error.path();
            let cause =
                format!("`{key}` of the {kind} {name} has the wrong type. Put text in quotes");
            unusable(&self.file, &cause)
        })
    }
}

fn name_in(value: &Value) -> Option<String> {
    match value {
        Value::String(name) => Some(name.clone()),
        Value::Number(name) => Some(name.to_string()),
        _ => None,
    }
}

/// Leaves out the keys that are null or empty, which kubectl cannot tell from absent ones. Lists stay as they are, since
/// a plugin's argument or variable may be empty. So does an OIDC login's empty token, which is replaced where it stands.
fn without_blanks(fields: &Map<String, Value>) -> Map<String, Value> {
    let keep = |(key, value): (&String, &Value)| match value {
        Value::Null => None,
        Value::String(text) if text.is_empty() => None,
        Value::Object(login) if key == "config" => {
            let mut login = login.clone();
            login.retain(|_, value| !value.is_null());
            Some((key.clone(), login.into()))
        }
        Value::Object(inner) => Some((key.clone(), without_blanks(inner).into())),
        _ => Some((key.clone(), value.clone())),
    };
    fields.iter().filter_map(keep).collect()
}

fn unusable(path: &Path, cause: &str) -> Error {
    Error::Kubeconfig(format!(
        "cannot use the kubeconfig {}: {cause}",
        path.display()
    ))
}
