//! Edits an object that a user wrote, in which any part may be missing or have the wrong shape.

use nodeferry_sdk::{Result, Value, json};
use serde_json::Map;

use crate::config::refuse;

pub(crate) type Object = Map<String, Value>;

/// The mapping at a dotted path, made if need be.
pub(crate) fn mapping<'a>(object: &'a mut Object, path: &str) -> Result<&'a mut Object> {
    path.split('.').try_fold(object, |object, key| {
        match or_empty(object, key, json!({})) {
            Value::Object(inner) => Ok(inner),
            _ => refuse(format!("template: `{key}` must be a mapping")),
        }
    })
}

/// The list under a key, made if need be.
pub(crate) fn list<'a>(object: &'a mut Object, key: &str) -> Result<&'a mut Vec<Value>> {
    match or_empty(object, key, json!([])) {
        Value::Array(items) => Ok(items),
        _ => refuse(format!("template: `{key}` must be a list")),
    }
}

pub(crate) fn first<'a>(object: &'a mut Object, key: &str) -> Result<&'a mut Object> {
    match list(object, key)?.first_mut() {
        Some(Value::Object(first)) => Ok(first),
        _ => refuse(format!(
            "template: `{key}` is missing or empty. Give it at least one entry"
        )),
    }
}

fn or_empty<'a>(object: &'a mut Object, key: &str, empty: Value) -> &'a mut Value {
    let value = object.entry(key).or_insert(Value::Null);
    if value.is_null() {
        *value = empty;
    }
    value
}

pub(crate) fn set(object: &mut Object, key: &str, value: impl Into<Value>) {
    object.insert(key.to_owned(), value.into());
}

/// Adds to the mapping at `path`, which is made only if there is something to add.
pub(crate) fn add_pairs(object: &mut Object, path: &str, pairs: &[(&str, &str)]) -> Result<()> {
    for (key, value) in pairs {
        set(mapping(object, path)?, key, *value);
    }
    Ok(())
}

/// Adds to the list under `key`. An item takes the place of one with the same value at the JSON
/// Pointer `identity`.
pub(crate) fn add_items(
    object: &mut Object,
    key: &str,
    identity: &str,
    items: &[Value],
) -> Result<()> {
    for item in items {
        let present = list(object, key)?;
        match present
            .iter_mut()
            .find(|other| other.pointer(identity) == item.pointer(identity))
        {
            Some(other) => *other = item.clone(),
            None => present.push(item.clone()),
        }
    }
    Ok(())
}
