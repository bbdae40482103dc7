//! Which of a job's files a policy may read.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use nodeferry_base::text::quote;
use serde::Deserialize;
use serde_json::Value;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::error::{ErrorKind, Failure};
use crate::limits::deserialize_size;
use crate::policy::path::JobPath;

const MOST_BYTES: u64 = 64 << 20;
const MOST_GLOB_BYTES: usize = 4 << 10;

/// A policy's `grants` key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyGrants {
    pub read: ReadGrant,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReadGrant {
    /// A glob with no `/` matches a name at any depth, and one with a `/` a whole path.
    pub files: Vec<String>,
    /// For each call of the policy.
    #[serde(deserialize_with = "deserialize_size")]
    pub bytes: u64,
}

impl Default for ReadGrant {
    fn default() -> Self {
        Self {
            files: Vec::new(),
            bytes: 1 << 20,
        }
    }
}

impl PolicyGrants {
    /// What a built-in's description asks for. In it, `{"$config": POINTER}` stands for a name in the config.
    pub fn implied(described: &Value, config: &Value) -> Self {
        let name = |file: &Value| {
            let configured = || {
                config
                    .pointer(file["$config"].as_str()?)?
                    .as_str()
                    .map(|name| format!("**/{}", globset::escape(name)))
            };
            file.as_str().map(str::to_owned).or_else(configured)
        };
        let files = described["read"]["files"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(name)
            .collect();
        Self {
            read: ReadGrant {
                files,
                bytes: described["read"]["bytes"].as_u64().unwrap_or(0),
            },
        }
    }
}

/// A compiled [`ReadGrant`].
#[derive(Default)]
pub(crate) struct ReadPermit {
    files: GlobSet,
    bytes: u64,
}

impl ReadPermit {
    pub(crate) fn new(ReadGrant { files, bytes }: &ReadGrant) -> Result<Self, Failure> {
        let invalid =
            |fault: String| ErrorKind::InvalidConfig.because(format!("its `grants.read` {fault}"));
        if *bytes > MOST_BYTES || files.iter().map(String::len).sum::<usize>() > MOST_GLOB_BYTES {
            let (bytes, globs) = (MOST_BYTES >> 20, MOST_GLOB_BYTES >> 10);
            return Err(invalid(format!(
                "is over the limit of {bytes} MiB for a call, or {globs} KiB of globs"
            )));
        }
        let mut set = GlobSetBuilder::new();
        for glob in files {
            let whole = if glob.contains('/') {
                glob.clone()
            } else {
                format!("**/{glob}")
            };
            let built = GlobBuilder::new(&whole).literal_separator(true).build();
            set.add(built.map_err(|error| {
                invalid(format!(
                    "has the invalid glob {}: {}",
                    quote(glob),
                    error.kind()
                ))
            })?);
        }
        let files = set
            .build()
            .map_err(|error| invalid(format!("is too complex: {}", error.kind())))?;
        Ok(Self {
            files,
            bytes: *bytes,
        })
    }

    /// `spent` is all that the call has asked to read, this read too.
    pub(crate) fn check(&self, path: &JobPath, spent: u64) -> Result<(), Failure> {
        let fault = if !self.files.is_match(OsStr::from_bytes(path.as_bytes())) {
            format!(
                "has no grant to read {path}. To allow it, add its name to the policy's `grants: {{read: {{files: []}}}}`"
            )
        } else if spent > self.bytes {
            format!(
                "has no grant to read over {} bytes in one call. To allow it, raise the policy's `grants.read.bytes`",
                self.bytes
            )
        } else {
            return Ok(());
        };
        Err(ErrorKind::Denied.because(fault))
    }
}
