//! Keeps tags on a pod.
//!
//! A label holds too little, so each tag is an annotation of its own: one merge patch then sets
//! some tags and cannot lose another call's. A tag that fits is a label too, for `kubectl -l`.

use std::collections::BTreeMap;
use std::fmt;

use nodeferry_sdk::{Pairs, Value, json};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{LAUNCH_LABEL, fingerprint};

/// Followed by the key's fingerprint. The value is `[key, value]`. Another format needs another prefix.
const ANNOTATION: &str = "tag.nodeferry.dev/";
/// Followed by the key's fingerprint. The value is that of the label which the tag made.
const OWN_LABEL: &str = "label.nodeferry.dev/";
const RESERVED_LABELS: &str = "nodeferry.dev/";

/// The part of a merge patch, under `metadata`, that sets these tags on a pod with this metadata.
pub fn patch(tags: &Pairs, present: &Value) -> Value {
    let mut metadata = json!({"labels": {}, "annotations": {}});
    for (key, value) in tags {
        metadata["annotations"][annotation(key)] = json!([key, value]).to_string().into();
        let record = format!("{OWN_LABEL}{}", fingerprint(key));
        // Services and controllers select by the labels that no tag made.
        let is_foreign = present["labels"]
            .get(key)
            .is_some_and(|label| *label != present["annotations"][&record]);
        if is_label_key(key) && !key.starts_with(RESERVED_LABELS) && !is_foreign {
            // Null removes the label of an earlier value.
            let label = json!((value.is_empty() || is_label_name(value)).then_some(value));
            metadata["labels"][key] = label.clone();
            metadata["annotations"][record] = label;
        }
    }
    metadata
}

/// What a pod's annotations say. They are read in passing, since a list has thousands.
#[derive(Default)]
pub(crate) struct Annotations {
    tags: Pairs,
    pub(crate) default_container: Option<String>,
}

impl Annotations {
    /// The pod's tags. On a pod that something else created, its labels count too.
    pub(crate) fn over(self, mut labels: BTreeMap<String, String>) -> Pairs {
        if labels.contains_key(LAUNCH_LABEL) {
            return self.tags;
        }
        labels.retain(|key, _| !key.starts_with(RESERVED_LABELS));
        labels.extend(self.tags);
        labels.into_iter().collect()
    }
}

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Annotations {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("annotations")
    }

    fn visit_map<Map: MapAccess<'de>>(mut self, mut map: Map) -> Result<Self, Map::Error> {
        while let Some((name, text)) = map.next_entry::<String, String>()? {
            if name == "kubectl.kubernetes.io/default-container" {
                self.default_container = Some(text);
                continue;
            }
            // Anyone may have written an annotation, and the host refuses a whole list for one bad tag.
            let tag = serde_json::from_str::<(String, String)>(&text).ok();
            let is_named = |key: &str| name.strip_prefix(ANNOTATION) == Some(&fingerprint(key));
            self.tags
                .extend(tag.filter(|(key, value)| is_named(key) && is_tag(key, value)));
        }
        Ok(self)
    }
}

fn annotation(key: &str) -> String {
    format!("{ANNOTATION}{}", fingerprint(key))
}

/// The contract's rule for `node.tags`.
fn is_tag(key: &str, value: &str) -> bool {
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    // Nearly all are ASCII, and decoding characters is slow.
    let is_clean = |text: &str| {
        text.bytes().all(|byte| matches!(byte, b' '..=b'~')) || !text.contains(is_control)
    };
    (1..=512).contains(&key.len()) && value.len() <= 4096 && is_clean(key) && is_clean(value)
}

fn is_word(text: &str, is_edge: fn(char) -> bool, inside: &str) -> bool {
    text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || inside.contains(c))
}

pub fn is_label_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

pub fn is_label_key(key: &str) -> bool {
    let Some((domain, name)) = key.split_once('/') else {
        return is_label_name(key);
    };
    let is_part = |part| is_word(part, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-");
    domain.len() <= 253 && domain.split('.').all(is_part) && is_label_name(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(tags: &[(&str, &str)]) -> Pairs {
        tags.iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect()
    }

    fn read(labels: BTreeMap<String, String>, annotations: &BTreeMap<String, String>) -> Pairs {
        let mut tags = serde_json::from_value::<Annotations>(json!(annotations))
            .unwrap()
            .over(labels);
        tags.sort();
        tags
    }

    #[test]
    fn a_tag_is_a_label_only_where_one_can_hold_it() {
        let long = "x".repeat(64);
        let tags = [
            ("a.io/b", "c"),
            ("e", ""),
            ("long", &long),
            ("a key", "v"),
            ("nodeferry.dev/cluster", "x"),
        ];
        assert_eq!(
            patch(&pairs(&tags), &Value::Null)["labels"],
            json!({"a.io/b": "c", "e": "", "long": null})
        );
    }

    #[test]
    fn a_created_pod_has_exactly_the_tags_that_were_set() {
        let tags = pairs(&[("a key", "é, \"quoted\""), ("role", "head")]);
        let annotations =
            serde_json::from_value(patch(&tags, &Value::Null)["annotations"].clone()).unwrap();
        let labels = pairs(&[(LAUNCH_LABEL, "1"), ("from-template", "x")])
            .into_iter()
            .collect();
        assert_eq!(read(labels, &annotations), tags);
    }

    #[test]
    fn an_adopted_pod_has_its_labels_as_tags() {
        let labels = pairs(&[("app", "ray"), ("nodeferry.dev/cluster", "c")])
            .into_iter()
            .collect();
        assert_eq!(read(labels, &BTreeMap::new()), pairs(&[("app", "ray")]));
    }

    #[test]
    fn a_tag_changes_only_a_label_that_a_tag_made() {
        let labels_set =
            |value, present: &Value| patch(&pairs(&[("app", value)]), present)["labels"].clone();
        let mut tagged = patch(&pairs(&[("app", "ray")]), &Value::Null);
        assert_eq!(labels_set("dask", &tagged), json!({"app": "dask"}));
        assert_eq!(labels_set("my run", &tagged), json!({"app": null}));
        tagged["labels"]["app"] = json!("relabelled");

        let from_template = json!({"labels": {"app": "ray"}});
        let mut tagged_alike = from_template.clone();
        tagged_alike["annotations"] =
            patch(&pairs(&[("app", "ray")]), &from_template)["annotations"].clone();
        for present in [from_template, tagged_alike, tagged] {
            assert_eq!(
                [labels_set("dask", &present), labels_set("my run", &present)],
                [json!({}), json!({})]
            );
        }
    }

    #[test]
    fn an_annotation_that_is_no_valid_tag_is_dropped() {
        let (long_key, long_value) = ("k".repeat(513), "v".repeat(4097));
        let tags = [
            ("", ""),
            (&long_key, ""),
            ("a", &long_value),
            ("b", "\n"),
            ("\u{202e}", ""),
            ("good", "1"),
        ];
        let mut annotations = BTreeMap::from(
            tags.map(|(key, value)| (annotation(key), json!([key, value]).to_string())),
        );
        annotations.insert(
            format!("{ANNOTATION}x"),
            json!(["good", "misplaced"]).to_string(),
        );
        annotations.insert(annotation("c"), "not JSON".to_owned());
        assert_eq!(read(BTreeMap::new(), &annotations), pairs(&[("good", "1")]));
    }
}
