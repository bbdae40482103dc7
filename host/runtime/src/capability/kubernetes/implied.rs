//! How many pods an object's controller will make of it, so that they count before they exist.

use serde_json::Value;

/// 0 for a kind that is not known to make any.
pub(super) fn implied_pods(object: &Value) -> u64 {
    let spec = &object["spec"];
    let number = |value: &Value| value.as_u64().unwrap_or(1);
    let sum = |list: &Value, of: &dyn Fn(&Value) -> u64| {
        list.as_array()
            .into_iter()
            .flatten()
            .map(of)
            .fold(0, u64::saturating_add)
    };
    let of_ray = |spec: &Value| {
        let of_group = |group: &Value| {
            let replicas = group["replicas"]
                .as_u64()
                .max(group["minReplicas"].as_u64())
                .unwrap_or(0);
            replicas.saturating_mul(number(&group["numOfHosts"]))
        };
        sum(&spec["workerGroupSpecs"], &of_group).saturating_add(1)
    };
    match object["kind"].as_str().unwrap_or_default() {
        "Pod" => 1,
        "Deployment" | "ReplicaSet" | "ReplicationController" | "StatefulSet" => {
            number(&spec["replicas"])
        }
        "Job" => number(&spec["parallelism"]),
        "RayCluster" => of_ray(spec),
        "RayJob" => of_ray(&spec["rayClusterSpec"]),
        "RayService" => of_ray(&spec["rayClusterConfig"]),
        "AppWrapper" => sum(&spec["components"], &|component| {
            implied_pods(&component["template"])
        }),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn wrapped_ray_cluster_counts_its_head_and_every_host_of_its_workers() {
        let groups = json!([{"replicas": 2, "numOfHosts": 4}, {"replicas": 0, "minReplicas": 3}]);
        let ray = json!({"kind": "RayCluster", "spec": {"workerGroupSpecs": groups}});
        let components = json!([{"template": ray}, {"template": {"kind": "Service"}}]);
        assert_eq!(
            implied_pods(&json!({"kind": "AppWrapper", "spec": {"components": components}})),
            12
        );
    }
}
