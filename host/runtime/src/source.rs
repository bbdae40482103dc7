//! Where a plugin's bytes come from.

use std::borrow::Cow;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use nodeferry_base::Environment;
use nodeferry_base::text::printable_within;

use crate::error::{ErrorKind, Failure};
use crate::limits::COMPONENT_BYTES;

static BUILT_INS: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/built_ins.rs"));

pub fn built_in_names() -> impl Iterator<Item = &'static str> {
    BUILT_INS.iter().map(|(name, _)| *name)
}

/// What a config's `plugin` key names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PluginSource {
    BuiltIn(String),
    File(PathBuf),
    /// As it was written, with its `oci://`. The engine fetches it.
    Registry(String),
    /// The name after `uploaded:`. A server has it.
    Uploaded(String),
}

impl PluginSource {
    /// Text with a `/` or a `.` is a file, relative to `folder`, so that no file in the current
    /// folder can stand in for a built-in.
    pub fn parse(text: &str, folder: &Path) -> Self {
        if text.starts_with("oci://") {
            Self::Registry(text.to_owned())
        } else if let Some(name) = text.strip_prefix("uploaded:") {
            Self::Uploaded(name.to_owned())
        } else if text.contains(['/', '.']) && !text.contains("://") {
            Self::File(folder.join(text).components().collect())
        } else {
            Self::BuiltIn(text.to_owned())
        }
    }

    /// Reads what the user of `environment` typed: a built-in's name, a path or an `oci://` name.
    pub fn typed(text: &str, environment: &Environment) -> Self {
        Self::parse(text, Path::new("")).within(environment)
    }

    /// Makes a file's path absolute, as the user of `environment` means it.
    #[must_use]
    pub fn within(self, environment: &Environment) -> Self {
        match self {
            Self::File(path) => Self::File(environment.path(&path)),
            other => other,
        }
    }

    /// The bytes of a built-in or a file. Blocks.
    pub fn read(&self) -> Result<Cow<'static, [u8]>, Failure> {
        match self {
            Self::BuiltIn(name) => match BUILT_INS.iter().find(|(known, _)| known == name) {
                Some((_, bytes)) => Ok(Cow::Borrowed(*bytes)),
                None => Err(format!(
                    "there is no such built-in plugin: name one of {}, a file such as ./plugin.wasm, \
                     or oci://REGISTRY/NAME:TAG",
                    built_in_names().collect::<Vec<_>>().join(", ")
                )),
            },
            Self::File(path) => {
                read_file(path).map(Cow::Owned).map_err(|error| format!("cannot be read: {error}"))
            }
            Self::Registry(_) => Err("has not been fetched from its registry".to_owned()),
            Self::Uploaded(_) => {
                Err("is known only to a server with tenants: see `nodeferry plugin list --server URL`"
                    .to_owned())
            }
        }
        .map_err(|message| ErrorKind::Unloadable.because(message))
    }
}

/// The SHA-256 of some bytes, as registries write it.
pub fn digest(bytes: &[u8]) -> String {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    format!(
        "sha256:{}",
        sum.as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
    )
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe would wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut bytes = Vec::new();
    if File::open(path)?
        .take(COMPONENT_BYTES + 1)
        .read_to_end(&mut bytes)? as u64
        > COMPONENT_BYTES
    {
        return Err(io::Error::other(format!(
            "it is over the limit of {} MiB",
            COMPONENT_BYTES >> 20
        )));
    }
    Ok(bytes)
}

impl fmt::Display for PluginSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::BuiltIn(name) | Self::Registry(name) => Cow::from(name),
            Self::File(path) => path.to_string_lossy(),
            Self::Uploaded(name) => format!("uploaded:{name}").into(),
        };
        formatter.pad(&printable_within(text.as_bytes(), usize::MAX))
    }
}
