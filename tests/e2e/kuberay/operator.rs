//! A stand-in for KubeRay's operator. As the real one does, it holds `replicas` between the bounds,
//! deletes the pods in `workersToDelete`, never clears that list, and deletes every pod of a suspended
//! cluster. As those up to 1.3 do, it counts a deleted pod that is not listed as running.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::*;

/// Keeps the namespace's pods in step with its RayClusters while `work` runs.
pub(super) fn operating<T>(namespace: &Namespace, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_stopped.load(Ordering::Relaxed) {
                reconcile(namespace);
                thread::sleep(Duration::from_millis(200));
            }
        });
        let _stop = Stop(&is_stopped);
        work()
    })
}

pub(super) fn list(namespace: &Namespace, api: &str, plural: &str) -> Vec<Value> {
    let mut items = fetch(namespace, api, plural).ok().json()["items"]
        .as_array()
        .unwrap()
        .clone();
    items.retain(is_present);
    items
}

fn is_present(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_null()
}

/// One round of every controller.
pub(super) fn reconcile(namespace: &Namespace) {
    let clusters = list(namespace, "ray.io/v1", "rayclusters");
    admission::unwrap(namespace, &clusters);
    let mut surplus = fetch(namespace, "v1", "pods").ok().json()["items"]
        .as_array()
        .unwrap()
        .clone();
    // The real one may pick any pod to delete, so this one picks those that are healthy.
    surplus.sort_by_key(is_present);
    let mut missing = Vec::new();
    for cluster in clusters {
        let cluster = admission::queue(namespace, cluster);
        if cluster["spec"]["suspend"] == true {
            continue;
        }
        let mut head = cluster["spec"]["headGroupSpec"].clone();
        (head["groupName"], head["replicas"]) = (json!("headgroup"), json!(1));
        let workers = cluster["spec"]["workerGroupSpecs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|group| ("worker", group));
        for (role, group) in workers.chain([("head", &head)]) {
            let number = |key: &str, default| group[key].as_u64().unwrap_or(default);
            let replicas = number("replicas", 0)
                .clamp(number("minReplicas", 0), number("maxReplicas", u64::MAX));
            let name = cluster["metadata"]["name"].as_str().unwrap();
            let labels = json!({"ray.io/cluster": name, "ray.io/node-type": role, "ray.io/group": group["groupName"]});
            let listed = group["scaleStrategy"]["workersToDelete"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            let is_kept = |pod: &Value| {
                labels
                    .as_object()
                    .unwrap()
                    .iter()
                    .all(|(key, value)| pod["metadata"]["labels"][key] == *value)
                    && !listed.contains(&pod["metadata"]["name"])
            };
            for _ in 0..replicas * number("numOfHosts", 1) {
                match surplus.iter().position(is_kept) {
                    Some(kept) => drop(surplus.remove(kept)),
                    None => missing.push(json!({
                        "apiVersion": "v1",
                        "kind": "Pod",
                        "metadata": {"generateName": format!("{name}-{role}-"), "labels": labels},
                        "spec": group["template"]["spec"],
                    })),
                }
            }
        }
    }
    let pods = format!("/api/v1/namespaces/{}/pods", namespace.name);
    for pod in surplus.into_iter().filter(is_present) {
        namespace
            .kubectl(&[
                "delete",
                "--raw",
                &format!("{pods}/{}", pod["metadata"]["name"].as_str().unwrap()),
            ])
            .run();
    }
    for pod in missing {
        namespace
            .kubectl(&["create", "--raw", &pods, "-f", "-"])
            .run_with(pod.to_string().as_bytes())
            .ok();
    }
}
