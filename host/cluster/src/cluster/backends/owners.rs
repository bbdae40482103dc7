//! Decides which plugins may use a state on a state host.
//!
//! A plugin chooses its own name, so the name proves nothing. What the user chose does: where the plugin
//! is loaded from, and its bytes. An upgrade keeps the first, and a copy on another machine keeps the second.

use nodeferry_base::state::Record;
use nodeferry_registry::Reference;
use nodeferry_runtime::PluginSource;
use serde::{Deserialize, Serialize};

/// How many origins, and how many digests, are remembered. The oldest are forgotten first.
const MOST_REMEMBERED: usize = 256;

/// What tells one plugin from another of the same name.
pub(super) struct PluginIdentity {
    /// Its file, its upload, or its repository without a tag.
    origin: String,
    digest: String,
}

impl PluginIdentity {
    pub(super) fn new(source: &PluginSource, digest: &str) -> Self {
        let origin = match source.to_string().parse::<Reference>() {
            Ok(reference) => reference.without_version(),
            Err(_) => source.to_string(),
        };
        Self {
            origin,
            digest: digest.to_owned(),
        }
    }
}

/// Every origin and digest that the state's plugin has had, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Owners {
    origins: Vec<String>,
    digests: Vec<String>,
}

impl Record for Owners {
    const VERSION: u32 = 1;
}

impl Owners {
    /// Returns the origin of the plugin that owns the state, if that is not `plugin`. A state that nobody
    /// has claimed yet belongs to the first plugin that asks.
    pub(super) fn other_than(&self, plugin: &PluginIdentity) -> Option<&str> {
        if self.origins.contains(&plugin.origin) || self.digests.contains(&plugin.digest) {
            return None;
        }
        self.origins.last().map(String::as_str)
    }

    /// Remembers the plugin's origin and digest, and returns whether either was new.
    pub(super) fn add(&mut self, plugin: &PluginIdentity) -> bool {
        let is_new_origin = remember(&mut self.origins, &plugin.origin);
        let is_new_digest = remember(&mut self.digests, &plugin.digest);
        is_new_origin || is_new_digest
    }
}

fn remember(known: &mut Vec<String>, text: &str) -> bool {
    if known.iter().any(|other| other == text) {
        return false;
    }
    known.push(text.to_owned());
    known.drain(..known.len().saturating_sub(MOST_REMEMBERED));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plugin(source: &str, digest: &str) -> PluginIdentity {
        PluginIdentity::new(&PluginSource::parse(source, "/lab".as_ref()), digest)
    }

    #[test]
    fn upgrade_and_copy_are_the_same_plugin_and_a_namesake_is_not() {
        for (first, second, digest, is_same) in [
            ("./pool.wasm", "./pool.wasm", "2", true),
            ("./pool.wasm", "/head/provider.wasm", "1", true),
            ("./pool.wasm", "/theirs/pool.wasm", "2", false),
            (
                "oci://r.test/lab/pool:1",
                "oci://r.test/lab/pool:2",
                "2",
                true,
            ),
            (
                "oci://r.test/lab/pool:1",
                "oci://r.test/theirs/pool:1",
                "2",
                false,
            ),
            ("uploaded:pool", "uploaded:pool", "2", true),
            ("uploaded:pool", "uploaded:other", "2", false),
        ] {
            let mut owners = Owners::default();
            assert_eq!(owners.other_than(&plugin(first, "1")), None);
            assert!(owners.add(&plugin(first, "1")));
            assert!(!owners.add(&plugin(first, "1")));
            let other = owners.other_than(&plugin(second, digest));
            assert_eq!(other.is_none(), is_same, "{first} and {second}");
        }
    }
}
