//! A tenant's quotas, as the tenants file gives them.

use nodeferry_runtime::{ShareLimits, deserialize_size};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// Each field's name is the one that a refusal gives.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Quotas {
    /// Cores for running and compiling plugins, averaged over a minute.
    #[serde(deserialize_with = "above_zero")]
    pub(crate) plugin_cpu: f64,
    /// Bytes for all plugin calls together, and for the compiler.
    #[serde(deserialize_with = "deserialize_size")]
    pub(crate) plugin_memory: u64,
    /// Bytes for the listings of copies and jobs, their compiled globs, and the replies of dry runs.
    #[serde(deserialize_with = "deserialize_size")]
    pub(crate) memory: u64,
    /// Plugin calls at once.
    #[serde(deserialize_with = "at_least_one")]
    pub(crate) calls: u64,
    /// Commands of the route `exec` at once.
    #[serde(deserialize_with = "at_least_one")]
    pub(crate) commands: u64,
    /// Passes, copies, tunnels, uploads and downloads at once.
    #[serde(deserialize_with = "at_least_one")]
    pub(crate) transfers: u64,
    #[serde(deserialize_with = "count")]
    pub(crate) nodes: u64,
    #[serde(deserialize_with = "count")]
    pub(crate) clusters: u64,
    #[serde(deserialize_with = "count")]
    pub(crate) jobs: u64,
    /// Uploaded ones.
    #[serde(deserialize_with = "count")]
    pub(crate) plugins: u64,
    #[serde(deserialize_with = "deserialize_size")]
    pub(crate) plugin_size: u64,
    #[serde(deserialize_with = "deserialize_size")]
    pub(crate) disk: u64,
    /// Requests at once, open streams among them.
    #[serde(deserialize_with = "at_least_one")]
    pub(crate) requests: u64,
    /// Requests a second.
    #[serde(deserialize_with = "above_zero")]
    pub(crate) request_rate: f64,
    /// Requests a second that may change something other than a file.
    #[serde(deserialize_with = "above_zero")]
    pub(crate) change_rate: f64,
    /// Bytes in a body that is neither a file nor a plugin.
    #[serde(deserialize_with = "deserialize_size")]
    pub(crate) request_size: u64,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            plugin_cpu: 0.5,
            plugin_memory: 1 << 30,
            memory: 1 << 30,
            calls: 16,
            commands: 100,
            transfers: 16,
            nodes: 100,
            clusters: 16,
            jobs: 64,
            plugins: 16,
            plugin_size: 64 << 20,
            disk: 10 << 30,
            requests: 128,
            request_rate: 200.0,
            change_rate: 5.0,
            request_size: 1 << 20,
        }
    }
}

impl Quotas {
    pub(super) fn of_plugins(&self) -> ShareLimits {
        ShareLimits {
            cores: self.plugin_cpu,
            memory: self.plugin_memory,
            calls: self.calls,
            nodes: self.nodes,
        }
    }
}

/// A number, quoted or not.
fn number<'de, D: Deserializer<'de>, T: std::str::FromStr>(
    deserializer: D,
    wanted: &str,
    is_fit: impl Fn(&T) -> bool,
) -> Result<T, D::Error> {
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse()
        .ok()
        .filter(is_fit)
        .ok_or_else(|| D::Error::custom(format!("`{text}` is not {wanted}")))
}

fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    number(deserializer, "a whole number, such as 0 or 16", |_| true)
}

fn at_least_one<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    number(
        deserializer,
        "a whole number above zero, such as 16",
        |count| *count > 0,
    )
}

fn above_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    number(
        deserializer,
        "a number from 0.001 to a million, such as 0.5",
        |rate| (1e-3..=1e6).contains(rate),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn quotas_that_are_left_out_keep_their_defaults() {
        let read: Quotas =
            from_value(json!({"nodes": "0", "plugin_cpu": 2, "disk": "1GiB"})).unwrap();
        assert_eq!(
            read,
            Quotas {
                nodes: 0,
                plugin_cpu: 2.0,
                disk: 1 << 30,
                ..Quotas::default()
            }
        );
    }

    #[test]
    fn quota_that_nothing_could_meet_is_refused() {
        for bad in [
            json!({"calls": 0}),
            json!({"nodes": -1}),
            json!({"plugin_cpu": "NaN"}),
            json!({"disk": 0}),
        ] {
            assert!(
                from_value::<Quotas>(bad)
                    .unwrap_err()
                    .to_string()
                    .contains("such as")
            );
        }
    }
}
