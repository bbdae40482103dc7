//! Lengths of time in a config.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer, Visitor};
use serde_json::{Value, json};

use crate::Instant;

/// A length of time that a user writes as `250ms`, `5m`, `1h 30m` or a number of seconds.
///
/// `now + interval` is an [`Instant`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval(u64);

impl Interval {
    pub const fn from_millis(milliseconds: u64) -> Self {
        Self(milliseconds)
    }

    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    /// The JSON Schema of a field of this type.
    pub fn schema(description: &str) -> Value {
        json!({"type": ["string", "number"], "minimum": 0, "description": description})
    }
}

impl Add<Interval> for Instant {
    type Output = Instant;

    fn add(self, interval: Interval) -> Instant {
        self.saturating_add(interval.0)
    }
}

impl<'de> Deserialize<'de> for Interval {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Written)
    }
}

struct Written;

impl Visitor<'_> for Written {
    type Value = Interval;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a time such as 250ms, 30s or 5m")
    }

    fn visit_u64<E: de::Error>(self, seconds: u64) -> Result<Interval, E> {
        Ok(Interval::from_secs(seconds))
    }

    fn visit_f64<E: de::Error>(self, seconds: f64) -> Result<Interval, E> {
        let duration = Duration::try_from_secs_f64(seconds);
        duration
            .map(rounded)
            .map_err(|_| E::invalid_value(de::Unexpected::Float(seconds), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Interval, E> {
        let is_bare = text
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.');
        let duration = humantime::parse_duration(&[text, if is_bare { "s" } else { "" }].concat());
        duration
            .map(rounded)
            .map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

fn rounded(duration: Duration) -> Interval {
    Interval(u64::try_from((duration.as_micros() + 500) / 1000).unwrap_or(u64::MAX))
}

#[cfg(feature = "schemars")]
impl schemars::JsonSchema for Interval {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Interval".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": ["string", "number"], "minimum": 0})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_time() {
        for written in [
            json!(90),
            json!(90.0),
            json!("90"),
            json!("90.0"),
            json!("90s"),
            json!("1m 30s"),
        ] {
            assert_eq!(
                serde_json::from_value::<Interval>(written).unwrap(),
                Interval::from_secs(90)
            );
        }
    }

    #[test]
    fn anything_else_is_refused_with_examples() {
        for written in [
            json!("soon"),
            json!(""),
            json!("1m 30"),
            json!(-1),
            json!(-0.5),
            json!(true),
        ] {
            assert!(
                serde_json::from_value::<Interval>(written)
                    .unwrap_err()
                    .to_string()
                    .contains("5m")
            );
        }
    }
}
