//! What a pod offers a scheduler, from the limits of its container, under Ray's names.

use nodeferry_sdk::provider::NodeType;
use nodeferry_sdk::{Result, Value};
use pods::quantity;

fn offered(pod: &Value, container: Option<&str>) -> Vec<(&'static str, f64)> {
    let default =
        pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"].as_str();
    let mut containers = pod["spec"]["containers"].as_array().into_iter().flatten();
    let chosen = containers.find(|each| {
        container
            .or(default)
            .is_none_or(|name| each["name"] == name)
    });
    let amounts = |bound: &str| chosen.and_then(|chosen| chosen["resources"][bound].as_object());
    let resource = |(key, amount): (&String, &Value)| {
        let name = match key.as_str() {
            "cpu" => "CPU",
            "memory" => "memory",
            _ if key.ends_with("/gpu") => "GPU",
            _ => return None,
        };
        Some((name, quantity(amount)?.ceil()))
    };
    ["limits", "requests"]
        .into_iter()
        .filter_map(amounts)
        .flatten()
        .filter_map(resource)
        .collect()
}

/// What the node type has already wins over a limit, and a limit over a request.
pub(crate) fn fill_in(node_type: &mut NodeType, container: Option<&str>) -> Result<()> {
    for (name, amount) in offered(&serde_json::from_str(&node_type.config)?, container) {
        if node_type.resources.iter().all(|(given, _)| given != name) {
            node_type.resources.push((name.to_owned(), amount));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use nodeferry_sdk::json;

    use super::*;

    #[test]
    fn resources_come_from_the_container_that_commands_run_in() {
        let resources = json!({
            "limits": {"cpu": "1500m", "nvidia.com/gpu": 2},
            "requests": {"cpu": 1, "memory": "1Ki"},
        });
        let containers = json!([{"name": "proxy"}, {"name": "main", "resources": resources}]);
        let mut node_type = NodeType {
            name: "worker".to_owned(),
            config: json!({"spec": {"containers": containers}}).to_string(),
            resources: vec![("GPU".to_owned(), 1.0)],
            extra: Vec::new(),
        };
        fill_in(&mut node_type, None).unwrap();
        assert_eq!(json!(node_type.resources), json!([["GPU", 1.0]]));
        fill_in(&mut node_type, Some("main")).unwrap();
        assert_eq!(
            json!(node_type.resources),
            json!([["GPU", 1.0], ["CPU", 2.0], ["memory", 1024.0]])
        );
    }
}
