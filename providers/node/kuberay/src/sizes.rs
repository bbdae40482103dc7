//! The CPU and memory of the head, or of a worker.

use nodeferry_sdk::{Result, Value, json};

use crate::config::{Config, refuse};
use crate::tree::{self, Object};

/// The SDK's old names, and the fields that each wins over.
const OLD_NAMES: [(&str, &[&str]); 8] = [
    ("head_cpus", &["head_cpu_requests", "head_cpu_limits"]),
    (
        "head_memory",
        &["head_memory_requests", "head_memory_limits"],
    ),
    ("head_gpus", &["head_extended_resource_requests"]),
    ("min_cpus", &["worker_cpu_requests"]),
    ("max_cpus", &["worker_cpu_limits"]),
    ("min_memory", &["worker_memory_requests"]),
    ("max_memory", &["worker_memory_limits"]),
    ("num_gpus", &["worker_extended_resource_requests"]),
];
/// A bare number this large was meant as bytes.
const MOST_GIGABYTES: f64 = 1e6;

pub(crate) fn old_name_warnings(config: &Config) -> impl Iterator<Item = String> {
    let used = OLD_NAMES
        .into_iter()
        .filter(|(old, _)| config.get(old).is_some());
    used.map(|(old, new)| format!("{old} is deprecated: use {}", new.join(" and ")))
}

/// The old name of a field and its value, unless that is 0.
pub(crate) fn under_old_name<'a>(
    config: &'a Config,
    field: &str,
) -> Option<(&'static str, &'a Value)> {
    let (old, _) = OLD_NAMES
        .into_iter()
        .find(|(_, new)| new.contains(&field))?;
    Some((
        old,
        config
            .get(old)
            .filter(|value| pods::quantity(value) != Some(0.0))?,
    ))
}

/// Writes them into a container's `resources`.
pub(crate) fn set(resources: &mut Object, config: &Config, role: &str) -> Result<()> {
    let (cpus, gigabytes) = if role == "head" { (2, 8) } else { (1, 2) };
    for (resource, default) in [("cpu", cpus), ("memory", gigabytes)] {
        let size = |bound| {
            Size::read(
                config,
                &format!("{role}_{resource}_{bound}"),
                resource,
                default,
            )
        };
        let (mut request, mut limit) = (size("requests")?, size("limits")?);
        // The slack is for rounding: 0.3 is not above 300m.
        if request.amount > limit.amount * (1.0 + 1e-12) {
            match (request.is_default, limit.is_default) {
                (true, _) => request.written.clone_from(&limit.written),
                (_, true) => limit.written.clone_from(&request.written),
                _ => {
                    return refuse(format!(
                        "{} is above {}. Raise the limit, or lower the request",
                        request.origin, limit.origin
                    ));
                }
            }
        }
        tree::set(
            tree::mapping(resources, "requests")?,
            resource,
            request.written,
        );
        tree::set(tree::mapping(resources, "limits")?, resource, limit.written);
    }
    Ok(())
}

struct Size {
    /// As it goes into the manifest.
    written: Value,
    amount: f64,
    /// A default yields to what the user wrote.
    is_default: bool,
    /// For messages.
    origin: String,
}

impl Size {
    fn read(config: &Config, field: &str, resource: &str, default: u32) -> Result<Self> {
        let (field, given) = match under_old_name(config, field) {
            Some((old, value)) => (old, Some(value)),
            None => (field, config.get(field)),
        };
        let value = given.cloned().unwrap_or(default.into());
        let is_bare = |text: &&str| text.chars().all(|c| c.is_ascii_digit() || c == '.');
        let bare = value
            .as_f64()
            .or_else(|| value.as_str().filter(is_bare)?.parse().ok());
        let written = match (resource, bare) {
            ("memory", Some(MOST_GIGABYTES..)) => {
                return refuse(format!(
                    "{field} is {value}, and a bare number means G. Add a unit, as in 512Mi"
                ));
            }
            ("memory", Some(gigabytes)) => json!(format!("{gigabytes}G")),
            // The RayCluster's schema takes whole numbers and text.
            (_, Some(cpus)) if value.is_f64() && cpus.fract() == 0.0 => json!(cpus as i64),
            (_, Some(cpus)) if value.is_f64() => json!(format!("{}m", (cpus * 1e6).round() / 1e3)),
            _ => value.clone(),
        };
        let Some(amount) = pods::quantity(&written).filter(|amount| *amount >= 0.0) else {
            let examples = if resource == "cpu" {
                "2, 0.5 or 500m"
            } else {
                "8, 8G or 512Mi"
            };
            return refuse(format!(
                "{field} is {value}, which is not a quantity such as {examples}"
            ));
        };
        let origin = format!("{field} ({})", written.to_string().trim_matches('"'));
        Ok(Self {
            written,
            amount,
            is_default: given.is_none(),
            origin,
        })
    }
}
