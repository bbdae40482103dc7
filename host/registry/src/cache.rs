//! What has been fetched, kept so that a plugin loads without its registry.
//!
//! Manifests and components are checked against their digests whenever they are read, and the caller
//! verifies signatures afresh. The cache is never needed: any fault in it is a miss.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use nodeferry_base::Environment;
use nodeferry_base::state::private_folder;
use nodeferry_runtime::digest;
use serde::{Deserialize, Serialize};

use super::Reference;
use super::reference::is_digest;

/// How long a tag's last answer is used without asking.
pub(super) const TAG_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
pub(super) struct Tag {
    pub(super) digest: String,
    /// In seconds since 1970.
    expires: u64,
}

impl Tag {
    pub(super) fn is_fresh(&self) -> bool {
        // One that expires too late was written before the clock was set back.
        (1..=TAG_LIFETIME.as_secs()).contains(&self.expires.saturating_sub(now()))
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

pub(super) struct Cache {
    /// Its name has the format's version, so that releases never read each other's entries.
    folder: Option<PathBuf>,
}

impl Cache {
    pub(super) fn open(environment: &Environment) -> Self {
        let folder = environment
            .cache_home()
            .map(|cache| private_folder(cache.join("registry-v1")));
        let unusable = |error: &_| tracing::debug!("keeping no plugins for use offline: {error}");
        Self {
            folder: folder.and_then(|folder| folder.inspect_err(unusable).ok()),
        }
    }

    pub(super) fn blob(&self, wanted: &str) -> Option<Vec<u8>> {
        self.read(wanted, "blob")
            .filter(|bytes| digest(bytes) == wanted)
    }

    pub(super) fn keep_blob(&self, digest: &str, bytes: &[u8]) {
        self.write(digest, "blob", bytes);
    }

    /// The bundle that last vouched for a manifest.
    pub(super) fn signature(&self, manifest: &str) -> Option<Vec<u8>> {
        self.read(manifest, "signature")
    }

    pub(super) fn keep_signature(&self, manifest: &str, bundle: &[u8]) {
        self.write(manifest, "signature", bundle);
    }

    pub(super) fn tag(&self, reference: &Reference) -> Option<Tag> {
        serde_json::from_slice(&self.read(&digest(reference.to_string().as_bytes()), "tag")?).ok()
    }

    pub(super) fn keep_tag(&self, reference: &Reference, manifest: &str, lifetime: Duration) {
        let tag = Tag {
            digest: manifest.to_owned(),
            expires: now() + lifetime.as_secs(),
        };
        if let Ok(json) = serde_json::to_vec(&tag) {
            self.write(&digest(reference.to_string().as_bytes()), "tag", &json);
        }
    }

    fn path(&self, digest: &str, kind: &str) -> Option<PathBuf> {
        let folder = self.folder.as_ref().filter(|_| is_digest(digest))?;
        Some(folder.join(format!("{}.{kind}", digest.replace(':', "-"))))
    }

    fn read(&self, digest: &str, kind: &str) -> Option<Vec<u8>> {
        fs::read(self.path(digest, kind)?).ok()
    }

    fn write(&self, digest: &str, kind: &str, bytes: &[u8]) {
        let (Some(folder), Some(path)) = (&self.folder, self.path(digest, kind)) else {
            return;
        };
        let replace = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(bytes)?;
            Ok(file.persist(&path).map(drop)?)
        };
        if let Err(error) = replace() {
            tracing::warn!(
                "cannot write {}: {error}. The plugin may not load offline",
                path.display()
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tag_is_fresh_only_within_its_lifetime() {
        let is_fresh = |expires| {
            Tag {
                digest: String::new(),
                expires,
            }
            .is_fresh()
        };
        assert_eq!(
            [0, now(), now() + 500, now() + 86_400].map(is_fresh),
            [false, false, true, false]
        );
    }
}
