//! What a node offers a scheduler, from its instance type, under Ray's names.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sdk::provider::NodeType;
use nodeferry_sdk::{Error, Result, Value};

use crate::api::{self, Element, numbered};
use crate::config::Config;

/// Ray keeps the rest for its object store.
const MEMORY_FOR_TASKS: f64 = 1.0 - 0.3;
/// The most instance types that one request may name.
const MOST_TYPES: usize = 100;

type Resources = Vec<(String, f64)>;

fn resources(info: Element<'_>) -> Resources {
    let number = |element: Element<'_>, path| {
        element
            .text(path)
            .and_then(|text| text.parse().ok())
            .unwrap_or(0.0)
    };
    let memory = number(info, "memoryInfo/sizeInMiB") * f64::from(1 << 20) * MEMORY_FOR_TASKS;
    let mut resources = vec![
        ("CPU".to_owned(), number(info, "vCpuInfo/defaultVCpus")),
        ("memory".to_owned(), memory.floor()),
    ];
    let mut accelerator = |resource: &str, count: f64, kind: Option<&str>| {
        if count > 0.0 {
            resources.push((resource.to_owned(), count));
            resources.extend(kind.map(|kind| (format!("accelerator_type:{kind}"), 1.0)));
        }
    };
    let gpus = || info.items("gpuInfo/gpus");
    accelerator(
        "GPU",
        gpus().map(|gpu| number(gpu, "count")).sum(),
        gpus().find_map(|gpu| gpu.text("name")),
    );
    let cores = info
        .items("neuronInfo/neuronDevices")
        .map(|device| number(device, "count") * number(device, "coreInfo/count"));
    accelerator("neuron_cores", cores.sum(), Some("aws-neuron-core"));
    resources
}

/// None where a launch template decides it.
fn instance_type(node_type: &NodeType) -> Option<String> {
    Some(
        serde_json::from_str::<Value>(&node_type.config).ok()?["InstanceType"]
            .as_str()?
            .to_owned(),
    )
}

/// Keeps the resources that a node type has already.
pub(crate) fn fill_in(config: &Config, node_types: &mut [NodeType]) -> Result<()> {
    let names = Vec::from_iter(
        node_types
            .iter()
            .filter_map(instance_type)
            .collect::<BTreeSet<_>>(),
    );
    let mut known = BTreeMap::new();
    for names in names.chunks(MOST_TYPES) {
        api::pages(
            config,
            "DescribeInstanceTypes",
            &numbered("InstanceType", names),
            |page| {
                let entry = |info: Element<'_>| {
                    Some((info.text("instanceType")?.to_owned(), resources(info)))
                };
                known.extend(page.items("instanceTypeSet").filter_map(entry));
                Ok(())
            },
        )?;
    }
    for node_type in node_types {
        let Some(name) = instance_type(node_type) else {
            continue;
        };
        let found = known.get(&name).ok_or_else(|| {
            Error::invalid_config(format!(
                "node type {}: region {} has no instance type {name}",
                node_type.name, config.region
            ))
        })?;
        for resource in found {
            if node_type
                .resources
                .iter()
                .all(|(given, _)| *given != resource.0)
            {
                node_type.resources.push(resource.clone());
            }
        }
    }
    Ok(())
}
