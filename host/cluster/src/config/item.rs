//! A YAML value that knows its line, and a fault that points at one.

use nodeferry_base::Error;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;
use std::cmp::Ordering;
use std::fmt;
use std::path::Path;

#[derive(Clone)]
pub struct Item {
    /// 0 if it came from no file.
    pub line: u64,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    Null,
    Bool(bool),
    Number(serde_json::Number),
    Text(String),
    List(Vec<Item>),
    /// Keys are text.
    Map(Vec<(Item, Item)>),
}

/// What is wrong with a file, and where.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub line: Option<u64>,
    /// The keys that lead to it, innermost first.
    pub keys: Vec<String>,
    pub message: String,
}

impl Fault {
    pub fn new(message: impl fmt::Display) -> Self {
        Self {
            line: None,
            keys: Vec::new(),
            message: message.to_string(),
        }
    }

    pub fn at(line: u64, message: impl fmt::Display) -> Self {
        Self {
            line: Some(line),
            ..Self::new(message)
        }
    }

    /// The same fault, seen from the mapping that has `key`.
    #[must_use]
    pub fn under(mut self, key: &str) -> Self {
        self.keys.push(key.to_owned());
        self
    }

    pub fn in_file(mut self, file: &Path) -> Error {
        let line = self
            .line
            .filter(|line| *line > 0)
            .map(|line| format!(":{line}"))
            .unwrap_or_default();
        self.keys.reverse();
        let keys = if self.keys.is_empty() {
            String::new()
        } else {
            format!("{}: ", self.keys.join("."))
        };
        Error::usage(format!("{}{line}: {keys}{}", file.display(), self.message))
    }
}

impl Item {
    /// Empty unless it is a mapping.
    pub fn entries(&self) -> &[(Item, Item)] {
        if let Value::Map(entries) = &self.value {
            entries
        } else {
            &[]
        }
    }

    fn entry(&self, key: &str) -> Option<&(Item, Item)> {
        self.entries()
            .iter()
            .find(|(name, _)| name.text() == Some(key))
    }

    pub fn get(&self, key: &str) -> Option<&Item> {
        self.entry(key).map(|(_, item)| item)
    }

    /// A fault in the value of `key`, at that key's line.
    pub fn fault(&self, key: &str, message: impl fmt::Display) -> Fault {
        Fault::at(
            self.entry(key).map_or(self.line, |(name, _)| name.line),
            message,
        )
        .under(key)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Refuses a `version` other than `known`. Do this first: a newer file may have keys that this release lacks.
    pub fn check_version(&self, known: u32) -> Result<(), Fault> {
        let Some(item) = self.get("version") else {
            return Ok(());
        };
        let version: u32 = item.decode()?;
        let remedy = match version.cmp(&known) {
            Ordering::Equal => return Ok(()),
            Ordering::Greater => "Upgrade nodeferry".to_owned(),
            Ordering::Less => format!("Write `version: {known}`"),
        };
        Err(Fault::at(
            item.line,
            format!("this nodeferry cannot read version {version}. {remedy}"),
        ))
    }
}

impl From<&serde_json::Value> for Item {
    fn from(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let item = |value| Self { line: 0, value };
        item(match json {
            Json::Null => Value::Null,
            Json::Bool(value) => Value::Bool(*value),
            Json::Number(number) => Value::Number(number.clone()),
            Json::String(text) => Value::Text(text.clone()),
            Json::Array(items) => Value::List(items.iter().map(Self::from).collect()),
            Json::Object(entries) => Value::Map(
                entries
                    .iter()
                    .map(|(key, value)| (item(Value::Text(key.clone())), value.into()))
                    .collect(),
            ),
        })
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::deserialize(deserializer)?;
        Ok(Self {
            line: defined.line(),
            value,
        })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, a list or a mapping")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        serde_json::Number::from_f64(value)
            .map(Value::Number)
            .ok_or_else(|| E::custom("a number must be finite"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, item)) = map.next_entry::<Spanned<String>, Item>()? {
            entries.push((
                Item {
                    line: key.defined.line(),
                    value: Value::Text(key.value),
                },
                item,
            ));
        }
        Ok(Value::Map(entries))
    }
}
