//! Extended resources: what a container asks of Kubernetes, and what Ray is told that it has.

use indexmap::IndexMap;
use nodeferry_sdk::{Result, Value, json};

use crate::config::{Config, count, refuse};
use crate::sizes;
use crate::tree::{self, Object};

const NVIDIA: &str = "nvidia.com/gpu";
const BUILT_IN: [(&str, &str); 8] = [
    (NVIDIA, "GPU"),
    ("intel.com/gpu", "GPU"),
    ("amd.com/gpu", "GPU"),
    ("aws.amazon.com/neuroncore", "neuron_cores"),
    ("google.com/tpu", "TPU"),
    ("habana.ai/gaudi", "HPU"),
    ("huawei.com/Ascend910", "NPU"),
    ("huawei.com/Ascend310", "NPU"),
];

/// How many a pod has of each of Ray's types, in the order first seen.
pub(crate) struct Accelerators(IndexMap<String, u64>);

impl Accelerators {
    /// Writes the role's requests into a container's `resources`, and counts them with those already there.
    pub(crate) fn request(resources: &mut Object, config: &Config, role: &str) -> Result<Self> {
        let mapping = mapping(config)?;
        let mut counts = IndexMap::new();
        for bound in ["requests", "limits"] {
            for (key, amount) in tree::mapping(resources, bound)? {
                if let Some(ray_type) = ray_type(&mapping, key) {
                    counts.insert(
                        key.clone(),
                        (ray_type, count(&format!("template: {key}"), amount)?),
                    );
                }
            }
        }
        let field = format!("{role}_extended_resource_requests");
        for (key, amount) in requests(config, &field)? {
            let Some(ray_type) = ray_type(&mapping, &key) else {
                return refuse(format!(
                    "{field} asks for {key}, which has no name in Ray. Add it to extended_resource_mapping"
                ));
            };
            let number = count(&format!("{field}.{key}"), &amount)?;
            let written = if amount.is_string() {
                json!(number.to_string())
            } else {
                json!(number)
            };
            for bound in ["requests", "limits"] {
                tree::set(tree::mapping(resources, bound)?, &key, written.clone());
            }
            counts.insert(key, (ray_type, number));
        }
        let mut totals = IndexMap::new();
        // Ray has parameters of its own for these two, which KubeRay fills in.
        for (ray_type, number) in counts
            .into_values()
            .filter(|(name, _)| !["CPU", "memory"].contains(name))
        {
            *totals.entry(ray_type.to_owned()).or_default() += u64::from(number);
        }
        Ok(Self(totals))
    }

    /// Tells Ray of them. What the group declares already stays, unless it is of a type counted here.
    pub(crate) fn declare(mut self, group: &mut Object) -> Result<()> {
        // KubeRay refuses a group that has resources both here and in its start parameters.
        if let Some(Value::Object(declared)) = group.get_mut("resources")
            && !declared.is_empty()
        {
            declared.extend(
                self.0
                    .into_iter()
                    .map(|(name, total)| (name, json!(total.to_string()))),
            );
            return Ok(());
        }
        let parameters = tree::mapping(group, "rayStartParams")?;
        let gpus = self
            .0
            .shift_remove("GPU")
            .map(|total| json!(total.to_string()));
        let gpus = gpus
            .or_else(|| parameters.remove("num-gpus"))
            .unwrap_or(json!("0"));
        tree::set(parameters, "num-gpus", gpus);

        let mut custom = parameters
            .get("resources")
            .map(unquote)
            .transpose()?
            .unwrap_or_default();
        custom.extend(self.0.into_iter().map(|(name, total)| (name, json!(total))));
        let entries: Vec<_> = custom
            .iter()
            .map(|(name, total)| format!("{}: {total}", json!(name)))
            .collect();
        // JSON in quotes, for the shell that runs `ray start`.
        tree::set(
            parameters,
            "resources",
            json!(format!("{{{}}}", entries.join(", "))).to_string(),
        );
        Ok(())
    }
}

/// KubeRay counts each slice of a GPU as a GPU.
fn ray_type<'a>(mapping: &IndexMap<&str, &'a str>, key: &str) -> Option<&'a str> {
    let slice = key.starts_with("nvidia.com/mig-").then_some("GPU");
    mapping.get(key).copied().or(slice)
}

fn mapping(config: &Config) -> Result<IndexMap<&str, &str>> {
    let mut mapping = IndexMap::from(BUILT_IN);
    for (key, ray_type) in config.pairs("extended_resource_mapping")? {
        if mapping.insert(key, ray_type).is_some()
            && !config.is_set("overwrite_default_resource_mapping")
        {
            return refuse(format!(
                "extended_resource_mapping redefines the built-in key {key}. To allow that, set \
                 `overwrite_default_resource_mapping: true`"
            ));
        }
    }
    Ok(mapping)
}

fn requests(config: &Config, field: &str) -> Result<IndexMap<String, Value>> {
    let mut requests: IndexMap<_, _> = config
        .entries(field)
        .map(|(key, count)| (key.clone(), count.clone()))
        .collect();
    if let Some((old, gpus)) = sizes::under_old_name(config, field) {
        count(old, gpus)?;
        if requests.insert(NVIDIA.to_owned(), gpus.clone()).is_some() {
            return refuse(format!(
                "GPUs are given twice: by {old}, and by {NVIDIA} in {field}. Keep one"
            ));
        }
    }
    Ok(requests)
}

/// Reads a `resources` parameter, in either of the shell's quotes or in none.
fn unquote(parameter: &Value) -> Result<IndexMap<String, Value>> {
    let text = parameter.as_str().unwrap_or_default().trim();
    let json = serde_json::from_str(text).unwrap_or_else(|_| text.trim_matches('\'').to_owned());
    serde_json::from_str(&json).or_else(|_| {
        refuse(
            r#"template: rayStartParams.resources must be JSON in quotes, as in '"{\"disk\": 1}"'"#,
        )
    })
}
