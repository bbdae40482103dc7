//! The CodeFlare SDK's `ClusterConfiguration`. `schema.json` has checked each field's type; what
//! reads a field checks its value, and names it.

use indexmap::IndexMap;
use nodeferry_sdk::provider::kubernetes::current_namespace;
use nodeferry_sdk::{Error, Interval, Result, Value, json};
use serde::Deserialize;

/// KubeRay adds suffixes to it, for services and pods.
const LONGEST_NAME: usize = 53;
const OPERATOR_TIMEOUT: Interval = Interval::from_secs(60);

/// Every field may be null, which is how the SDK's `None` is written.
#[derive(Default, Deserialize)]
pub(crate) struct Config(IndexMap<String, Field>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Field {
    /// In the order written: that of Ray's `resources`, and of variables that refer to each other.
    Mapping(IndexMap<String, Value>),
    Other(Value),
}

pub(crate) fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::invalid_config(message))
}

/// A whole number that Kubernetes can hold. It may be written as text.
pub(crate) fn count(field: &str, value: &Value) -> Result<u32> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    match number
        .filter(|number| number.fract() == 0.0 && (0.0..=f64::from(i32::MAX)).contains(number))
    {
        Some(number) => Ok(number as u32),
        None => refuse(format!(
            "{field} is {value}, which is not a count. Write a whole number, 0 or more"
        )),
    }
}

impl Config {
    pub(crate) fn get(&self, field: &str) -> Option<&Value> {
        match self.0.get(field)? {
            Field::Other(value) if !value.is_null() => Some(value),
            _ => None,
        }
    }

    pub(crate) fn entries(&self, field: &str) -> impl Iterator<Item = (&String, &Value)> + use<'_> {
        match self.0.get(field) {
            Some(Field::Mapping(entries)) => Some(entries),
            _ => None,
        }
        .into_iter()
        .flatten()
    }

    /// None if it is empty, as in the SDK.
    pub(crate) fn text(&self, field: &str) -> Option<&str> {
        self.get(field)?.as_str().filter(|text| !text.is_empty())
    }

    pub(crate) fn flag(&self, field: &str) -> Option<bool> {
        self.get(field)?.as_bool()
    }

    pub(crate) fn is_set(&self, field: &str) -> bool {
        self.flag(field).unwrap_or(false)
    }

    pub(crate) fn count(&self, field: &str) -> Result<Option<u32>> {
        self.get(field).map(|value| count(field, value)).transpose()
    }

    pub(crate) fn list(&self, field: &str) -> &[Value] {
        self.get(field)
            .and_then(Value::as_array)
            .map_or(&[], Vec::as_slice)
    }

    /// A number is refused, since it may not be what was written: `0755` arrives as 493.
    pub(crate) fn pairs(&self, field: &str) -> Result<Vec<(&str, &str)>> {
        let pairs = self
            .entries(field)
            .map(|(key, value)| match value.as_str() {
                Some(text) => Ok((key.as_str(), text)),
                None => refuse(format!("{field}.{key} must be text. Put it in quotes")),
            });
        pairs.collect()
    }

    /// YAML as text, or the object itself.
    pub(crate) fn template(&self) -> Option<Value> {
        match self.0.get("template")? {
            Field::Mapping(object) => Some(json!(object)),
            Field::Other(_) => self.text("template").map(Value::from),
        }
    }

    /// Every call is a fresh instance, so a generated name follows from nodeferry's name for the cluster.
    pub(crate) fn name(&self, cluster: &str) -> Result<String> {
        let name = match self.text("name") {
            Some(name) => name.to_owned(),
            None if self.is_adopted() => {
                return refuse("adopt needs `name`: the RayCluster to adopt");
            }
            None => {
                let kind = if self.is_set("appwrapper") {
                    "appwrapper"
                } else {
                    "cluster"
                };
                format!(
                    "{kind}-{}",
                    cluster.to_ascii_lowercase().replace(['.', '_'], "-")
                )
            }
        };
        if name.len() > LONGEST_NAME
            || !is_dns_label(&name)
            || name.starts_with(|c: char| c.is_ascii_digit())
        {
            return refuse(format!(
                "name `{name}` cannot name a RayCluster. Use up to {LONGEST_NAME} lower-case letters, digits and \
                 `-`, starting with a letter and not ending with `-`"
            ));
        }
        Ok(name)
    }

    pub(crate) fn namespace(&self) -> Result<String> {
        match self.text("namespace") {
            Some(namespace) if is_dns_label(namespace) => Ok(namespace.to_owned()),
            Some(namespace) => refuse(format!(
                "namespace `{namespace}` cannot name one. Use up to 63 lower-case letters, digits and `-`"
            )),
            None => current_namespace(),
        }
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.is_set("adopt")
    }

    pub(crate) fn manages(&self) -> bool {
        self.flag("manage").unwrap_or(!self.is_adopted())
    }

    pub(crate) fn operator_timeout(&self) -> Result<Interval> {
        let Some(time) = self.get("operator_timeout") else {
            return Ok(OPERATOR_TIMEOUT);
        };
        Interval::deserialize(time).or_else(|error| refuse(format!("operator_timeout: {error}")))
    }
}

fn is_dns_label(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    text.len() <= 63 && text.chars().all(is_allowed) && text.trim_matches('-') == text
}
