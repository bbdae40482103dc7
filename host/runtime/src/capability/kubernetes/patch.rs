//! Works out what a patch does to an object's labels, and pins it to one version of the object.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{ErrorKind, Failure};
use crate::grants::Labels;

const VERSION: &str = "/metadata/resourceVersion";

pub(super) enum Patch {
    Merge(Map<String, Value>),
    Operations(Vec<Operation>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Operation {
    op: String,
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
    #[serde(default)]
    value: Value,
}

fn opaque() -> Failure {
    ErrorKind::Denied.because(
        "may not send a patch that could move an object out of its cluster: \
         add, replace or remove labels one at a time",
    )
}

/// Whether a write at `pointer` can change a label.
fn reaches_labels(pointer: &str) -> bool {
    // The server reads `x/metadata` as `/metadata`, and may read `/` as the whole object.
    !pointer.starts_with('/')
        || matches!(
            pointer,
            "/" | "/metadata" | "/metadata/" | "/metadata/labels"
        )
        || pointer.starts_with("/metadata/labels/")
}

fn set(labels: &mut Labels, key: String, value: &Value) -> Result<(), Failure> {
    labels.insert(key, value.as_str().ok_or_else(opaque)?.to_owned());
    Ok(())
}

impl Operation {
    fn apply(&self, labels: &mut Labels) -> Result<(), Failure> {
        if self.op == "move" && self.from.as_deref().is_none_or(reaches_labels) {
            return Err(opaque());
        }
        if self.op == "test" || !reaches_labels(&self.path) {
            return Ok(());
        }
        let key = self
            .path
            .strip_prefix("/metadata/labels/")
            .filter(|key| !key.is_empty() && !key.contains('/'));
        let key = key
            .ok_or_else(opaque)?
            .replace("~1", "/")
            .replace("~0", "~");
        match self.op.as_str() {
            "add" | "replace" => set(labels, key, &self.value),
            "remove" => {
                labels.remove(&key);
                Ok(())
            }
            _ => Err(opaque()),
        }
    }
}

impl Patch {
    pub(super) fn content_type(&self) -> &'static str {
        match self {
            Self::Merge(_) => "application/merge-patch+json",
            Self::Operations(_) => "application/json-patch+json",
        }
    }

    /// Refuses a patch whose effect on the labels is not plain.
    pub(super) fn labels_after(&self, mut labels: Labels) -> Result<Labels, Failure> {
        match self {
            Self::Operations(operations) => operations
                .iter()
                .try_for_each(|step| step.apply(&mut labels))?,
            Self::Merge(patch) => {
                let metadata = patch
                    .get("metadata")
                    .map(|part| part.as_object().ok_or_else(opaque))
                    .transpose()?;
                let changes = metadata.and_then(|metadata| metadata.get("labels"));
                let changes = changes
                    .map(|part| part.as_object().ok_or_else(opaque))
                    .transpose()?;
                for (key, value) in changes.into_iter().flatten() {
                    match value {
                        Value::Null => drop(labels.remove(key)),
                        value => set(&mut labels, key.clone(), value)?,
                    }
                }
            }
        }
        Ok(labels)
    }

    /// The body to send, which the server applies only to this version. A version that the plugin
    /// named is its own condition, and must hold too.
    pub(super) fn only_at(&self, version: &str) -> Result<Value, Failure> {
        let (body, is_stale) = match self {
            Self::Merge(patch) => {
                let mut patch = patch.clone();
                let metadata = patch
                    .entry("metadata")
                    .or_insert(json!({}))
                    .as_object_mut()
                    .ok_or_else(opaque)?;
                let named = metadata.insert("resourceVersion".to_owned(), json!(version));
                (
                    Value::from(patch),
                    named.is_some_and(|named| named != version),
                )
            }
            Self::Operations(operations) => {
                let is_stale = operations
                    .iter()
                    .any(|step| step.path == VERSION && step.value != version);
                // Its `test` of the version has passed here. The server would call a failed one invalid.
                let steps = operations
                    .iter()
                    .filter(|step| step.path != VERSION)
                    .map(|step| json!(step));
                (
                    steps
                        .chain([json!({"op": "add", "path": VERSION, "value": version})])
                        .collect(),
                    is_stale,
                )
            }
        };
        if is_stale {
            Err(ErrorKind::Conflict.because("the object has changed since it was read"))
        } else {
            Ok(body)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(json: Value) -> Patch {
        match json {
            Value::Object(merge) => Patch::Merge(merge),
            steps => Patch::Operations(serde_json::from_value(steps).unwrap()),
        }
    }

    fn labels_after(json: Value) -> Result<Value, Failure> {
        let before = Labels::from([("a/b".into(), "1".into()), ("c".into(), "2".into())]);
        patch(json).labels_after(before).map(|labels| json!(labels))
    }

    #[test]
    fn plain_changes_to_labels_are_followed() {
        let merge = json!({"metadata": {"labels": {"a/b": null, "d": "3"}}, "spec": null});
        let steps = json!([
            {"op": "test", "path": "/metadata", "value": {}},
            {"op": "remove", "path": "/metadata/labels/a~1b"},
            {"op": "add", "path": "/metadata/labels/d", "value": "3"},
            {"op": "copy", "from": "/metadata/labels", "path": "/spec/selector"},
        ]);
        for json in [merge, steps] {
            assert_eq!(labels_after(json), Ok(json!({"c": "2", "d": "3"})));
        }
    }

    #[test]
    fn every_roundabout_change_to_labels_is_refused() {
        for json in [
            json!({"metadata": null}),
            json!({"metadata": {"labels": null}}),
            json!({"metadata": {"labels": {"c": {}}}}),
            json!([{"op": "replace", "path": "", "value": {}}]),
            json!([{"op": "add", "path": "/metadata", "value": {}}]),
            json!([{"op": "remove", "path": "/metadata/labels"}]),
            json!([{"op": "remove", "path": "x/metadata/labels/c"}]),
            json!([{"op": "add", "path": "/metadata/labels/c", "value": null}]),
            json!([{"op": "move", "from": "/metadata/labels/c", "path": "/spec/x"}]),
            json!([{"op": "copy", "from": "/spec/x", "path": "/metadata/labels/c"}]),
        ] {
            assert_eq!(
                labels_after(json.clone()).unwrap_err().kind,
                ErrorKind::Denied,
                "{json}"
            );
        }
    }

    #[test]
    fn a_patch_is_pinned_to_the_version_that_was_checked() {
        assert_eq!(
            patch(json!({})).only_at("7"),
            Ok(json!({"metadata": {"resourceVersion": "7"}}))
        );
        assert_eq!(
            patch(json!([])).only_at("7"),
            Ok(json!([{"op": "add", "path": VERSION, "value": "7"}]))
        );
    }

    #[test]
    fn the_plugins_own_version_must_hold_too() {
        let test = json!([{"op": "test", "path": VERSION, "value": "6"}]);
        for json in [json!({"metadata": {"resourceVersion": "6"}}), test] {
            assert!(patch(json.clone()).only_at("6").is_ok());
            assert_eq!(
                patch(json).only_at("7").unwrap_err().kind,
                ErrorKind::Conflict
            );
        }
    }
}
