//! What one call, or compiling one plugin, may spend. The user sets these; a plugin never does.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::error::{ErrorKind, Failure};

pub(crate) const MOST_MEMORIES: u32 = 2;
pub(crate) const MOST_TABLES: u32 = 8;
/// A component in Python links a module for each native library.
pub(crate) const MOST_INSTANCES: u32 = 256;

pub(crate) const MEMORY_QUOTA: &str = "plugin_memory";
pub(crate) const MOST_HANDLES: usize = 1024;

/// The largest component that is loaded. One written in Python is about 20 MB.
pub const COMPONENT_BYTES: u64 = 64 << 20;
/// The most that crosses between guest and host at once, in either direction.
pub(crate) const REPLY_BYTES: usize = 64 << 20;
/// The largest body of an HTTP request or response.
pub(crate) const HTTP_BODY_BYTES: usize = 32 << 20;
/// The largest state of a provider or a policy.
const STATE_BYTES: usize = 1 << 20;
/// What one call may log.
pub(crate) const LOG_BYTES: usize = 64 << 10;

pub(crate) fn check_state(state: &[u8]) -> Result<(), Failure> {
    if state.len() <= STATE_BYTES {
        return Ok(());
    }
    let message = format!(
        "its state of {} bytes is over the limit of {} MiB",
        state.len(),
        STATE_BYTES >> 20
    );
    Err(ErrorKind::OverLimit.because(message))
}

/// The config's `limits` key.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Processor time for one call of a provider, with what the host spends on its behalf.
    #[serde(deserialize_with = "duration")]
    pub provider_cpu_time: Duration,
    /// Processor time for one decision of a policy.
    #[serde(deserialize_with = "duration")]
    pub policy_cpu_time: Duration,
    /// Time by the clock for one call.
    #[serde(deserialize_with = "duration")]
    pub wall_time: Duration,
    /// Bytes of memories and tables for one call, summed.
    #[serde(deserialize_with = "deserialize_size")]
    pub memory: u64,
    /// Processor time for compiling one component, over all threads. It is rounded up to seconds.
    #[serde(deserialize_with = "duration")]
    pub compile_cpu_time: Duration,
    /// Time by the clock for compiling one component.
    #[serde(deserialize_with = "duration")]
    pub compile_wall_time: Duration,
    /// Bytes of memory for compiling one component.
    #[serde(deserialize_with = "deserialize_size")]
    pub compile_memory: u64,
    /// The most nodes that the cluster may have at once.
    pub max_nodes: Option<u32>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            provider_cpu_time: Duration::from_secs(5),
            policy_cpu_time: Duration::from_secs(1),
            wall_time: Duration::from_secs(300),
            memory: 256 << 20,
            compile_cpu_time: Duration::from_secs(300),
            compile_wall_time: Duration::from_secs(900),
            compile_memory: 2 << 30,
            max_nodes: None,
        }
    }
}

/// A number or a string, as text: `300` and `"300"` mean the same.
fn scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    })
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = scalar(deserializer)?;
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    parsed
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| {
            D::Error::custom(format!(
                "`{text}` is not a time above zero, such as 500ms, 30s or 5m"
            ))
        })
}

/// Bytes, as in `64MiB` or `1GB`.
pub fn deserialize_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text = scalar(deserializer)?;
    nodeferry_base::size::parse_size(&text).ok_or_else(|| {
        D::Error::custom(format!(
            "`{text}` is not a size above zero, such as 64MiB or 1GB"
        ))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn times_and_sizes_are_read_as_people_write_them() {
        for time in [json!(300), json!("300"), json!("300s"), json!("5m")] {
            assert_eq!(
                from_value::<Limits>(json!({"wall_time": time})).unwrap(),
                Limits::default()
            );
        }
        for size in [
            json!(268_435_456),
            json!("256MiB"),
            json!("256Mi"),
            json!("262144 KiB"),
        ] {
            assert_eq!(
                from_value::<Limits>(json!({"memory": size})).unwrap(),
                Limits::default()
            );
        }
    }

    #[test]
    fn a_limit_that_nothing_could_meet_is_refused() {
        for bad in [
            json!({"wall_time": 0}),
            json!({"wall_time": -1}),
            json!({"memory": "lots"}),
        ] {
            assert!(
                from_value::<Limits>(bad)
                    .unwrap_err()
                    .to_string()
                    .contains("above zero")
            );
        }
    }
}
