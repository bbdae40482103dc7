//! Creates pods. Their names follow from the idempotency key, so a repeat makes none twice.

use std::collections::BTreeMap;

use nodeferry_sdk::provider::kubernetes::{Collection, Query};
use nodeferry_sdk::provider::{Cluster, Launch};
use nodeferry_sdk::{Error, ErrorKind, Result, Value, json};
use pods::{LAUNCH_LABEL, Pod, TYPE_TAG, fingerprint, tags};
use serde::Deserialize;

use crate::{Config, linger};

/// How many names a pod may try. A suffix is short, so another pod may have the first.
const DRAWS: u32 = 3;

/// A node type's config: a pod's manifest, of which only `spec` is needed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Template {
    api_version: Option<String>,
    kind: Option<String>,
    #[serde(default)]
    metadata: Metadata,
    spec: Value,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    generate_name: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

pub(crate) fn create(cluster: &Cluster<Config>, launch: &Launch) -> Result<Vec<Pod>> {
    let mut template: Template = launch.config()?;
    linger::apply(
        &cluster.config,
        &mut template.spec,
        &template.metadata.annotations,
    )?;
    if template.kind.as_deref().is_some_and(|kind| kind != "Pod") {
        return Err(Error::invalid_config(
            "the node type's config must be a Pod, or only a pod's `spec`",
        ));
    }
    let launch_id = fingerprint(&format!("{}/{}", cluster.name, launch.idempotency_key));
    let Metadata {
        name,
        generate_name,
        ..
    } = &template.metadata;
    let own = match launch.tags.iter().find(|(key, _)| key == TYPE_TAG) {
        Some((_, node_type)) => format!("{}-{node_type}", cluster.name),
        None => cluster.name.clone(),
    };
    let stem = stem(generate_name.as_ref().or(name.as_ref()).unwrap_or(&own));
    let mut manifest = manifest(
        template,
        cluster.config.selector.as_deref(),
        launch,
        &launch_id,
    );

    let pods = cluster.config.pods()?;
    let mut made: Vec<Pod> =
        pods.list(&Query::keeping(pods::FIELDS).labels(format!("{LAUNCH_LABEL}={launch_id}")))?;
    let mut launched: Vec<Pod> = Vec::new();
    for index in 0..launch.count {
        let draws = (0..DRAWS)
            .map(|draw| format!("{stem}-{}", suffix(&format!("{launch_id}/{index}/{draw}"))));
        let names: Vec<_> = draws
            .filter(|name| launched.iter().all(|pod| pod.name() != name))
            .collect();
        let earlier = made
            .iter()
            .position(|pod| names.iter().any(|name| name == pod.name()));
        launched.push(match earlier {
            Some(position) => made.swap_remove(position),
            None => create_under_one_of(&names, &pods, &mut manifest, &launch_id)?,
        });
    }
    Ok(launched)
}

fn create_under_one_of(
    names: &[String],
    pods: &Collection,
    manifest: &mut Value,
    launch_id: &str,
) -> Result<Pod> {
    for name in names {
        manifest["metadata"]["name"] = json!(name);
        match pods.create(manifest) {
            Err(error) if error.kind == ErrorKind::Conflict => {}
            created => return created,
        }
        // A call with the same key may be running beside this one.
        let is_ours = |pod: &Pod| {
            pod.label(LAUNCH_LABEL)
                .is_some_and(|label| label == launch_id)
        };
        if let Some(pod) = pods.get(name)?.filter(is_ours) {
            return Ok(pod);
        }
    }
    let message = format!("the names {} are all taken", names.join(", "));
    Err(Error::new(ErrorKind::Conflict, message))
}

/// Five characters that follow from `text`. Without vowels they spell no word, and none looks like another.
fn suffix(text: &str) -> String {
    const ALPHABET: &[u8] = b"bcdfghjkmnpqrstvwxz23456789";
    let digits = fingerprint(text).into_bytes();
    let draw = |digits: &[u8]| {
        digits
            .iter()
            .fold(0, |sum, &digit| sum * 131 + usize::from(digit))
    };
    let letters = digits
        .chunks_exact(3)
        .map(|digits| ALPHABET[draw(digits) % ALPHABET.len()]);
    letters.map(char::from).collect()
}

/// The start of a pod's name, short enough for the whole to be a host name.
fn stem(text: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '-'
        }
    };
    text.chars()
        .map(plain)
        .take(52)
        .collect::<String>()
        .trim_matches('-')
        .to_owned()
}

fn manifest(template: Template, selector: Option<&str>, launch: &Launch, launch_id: &str) -> Value {
    let mut metadata = json!(template.metadata.rest);
    metadata["labels"] = json!(template.metadata.labels);
    metadata["annotations"] = json!(template.metadata.annotations);
    // A pod that the selector did not match would be lost to its own cluster.
    for (key, value) in selector
        .unwrap_or_default()
        .split(',')
        .filter_map(|term| term.split_once('='))
    {
        if !key.ends_with('!') {
            metadata["labels"][key.trim()] = json!(value.trim_start_matches('=').trim());
        }
    }
    metadata["labels"][LAUNCH_LABEL] = json!(launch_id);
    let tags = tags::patch(&launch.tags, &metadata);
    for part in ["labels", "annotations"] {
        for (key, value) in tags[part]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
        {
            metadata[part][key] = value.clone();
        }
    }
    let api_version = template.api_version.unwrap_or_else(|| "v1".to_owned());
    json!({"apiVersion": api_version, "kind": "Pod", "metadata": metadata, "spec": template.spec})
}
