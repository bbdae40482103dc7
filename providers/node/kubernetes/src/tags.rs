//! Keeps tags on a pod.
//!
//! A label holds too little, so each tag is an annotation of its own: one merge patch then sets
//! some tags and cannot lose another call's. A tag that fits is a label too, for `kubectl -l`.

use std::collections::BTreeMap;

use nodeferry_sdk::{Pairs, Value, json};

use crate::{fingerprint, launch};

/// Followed by the key's fingerprint. The value is `[key, value]`. Another format needs another prefix.
const ANNOTATION: &str = "tag.nodeferry.dev/";
const RESERVED_LABELS: &str = "nodeferry.dev/";

/// The part of a merge patch, under `metadata`, that sets these tags.
pub(crate) fn patch(tags: &Pairs) -> Value {
    let mut metadata = json!({"labels": {}, "annotations": {}});
    for (key, value) in tags {
        metadata["annotations"][format!("{ANNOTATION}{}", fingerprint(key))] =
            json!([key, value]).to_string().into();
        if is_label_key(key) && !key.starts_with(RESERVED_LABELS) {
            // Null removes the label of an earlier value.
            metadata["labels"][key] = json!((value.is_empty() || is_label_name(value)).then_some(value));
        }
    }
    metadata
}

/// The tags that were set. On a pod that something else created, its labels count too.
pub(crate) fn read(mut labels: BTreeMap<String, String>, annotations: &BTreeMap<String, String>) -> Pairs {
    let is_adopted = !labels.contains_key(launch::LABEL);
    labels.retain(|key, _| is_adopted && !key.starts_with(RESERVED_LABELS));
    let stored = annotations.iter().filter(|(name, _)| name.starts_with(ANNOTATION));
    labels.extend(stored.filter_map(|(_, tag)| serde_json::from_str::<(String, String)>(tag).ok()));
    labels.into_iter().collect()
}

fn is_word(text: &str, is_edge: fn(char) -> bool, inside: &str) -> bool {
    text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || inside.contains(c))
}

fn is_label_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn is_label_key(key: &str) -> bool {
    let Some((domain, name)) = key.split_once('/') else { return is_label_name(key) };
    let is_part = |part| is_word(part, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-");
    domain.len() <= 253 && domain.split('.').all(is_part) && is_label_name(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(tags: &[(&str, &str)]) -> Pairs {
        tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    #[test]
    fn a_tag_is_a_label_only_where_one_can_hold_it() {
        let long = "x".repeat(64);
        let tags =
            [("a.io/b", "c"), ("e", ""), ("long", &long), ("a key", "v"), ("nodeferry.dev/cluster", "x")];
        assert_eq!(patch(&pairs(&tags))["labels"], json!({"a.io/b": "c", "e": "", "long": null}));
    }

    #[test]
    fn a_created_pod_has_exactly_the_tags_that_were_set() {
        let tags = pairs(&[("a key", "é, \"quoted\""), ("role", "head")]);
        let annotations = serde_json::from_value(patch(&tags)["annotations"].clone()).unwrap();
        let labels = pairs(&[(launch::LABEL, "1"), ("from-template", "x")]).into_iter().collect();
        assert_eq!(read(labels, &annotations), tags);
    }

    #[test]
    fn an_adopted_pod_has_its_labels_as_tags() {
        let labels = pairs(&[("app", "ray"), ("nodeferry.dev/cluster", "c")]).into_iter().collect();
        assert_eq!(read(labels, &BTreeMap::new()), pairs(&[("app", "ray")]));
    }
}
