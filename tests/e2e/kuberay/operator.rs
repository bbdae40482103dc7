//! A stand-in for the operators of KubeRay and AppWrapper. As the real one does, it holds `replicas`
//! between the bounds, deletes the pods in `workersToDelete`, and never clears that list.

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
    let mut items = fetch(namespace, api, plural).ok().json()["items"].as_array().unwrap().clone();
    items.retain(|item| item["metadata"]["deletionTimestamp"].is_null());
    items
}

/// What the AppWrapper's controller does once Kueue has admitted it.
pub(super) fn unwrap(namespace: &Namespace) {
    let mut wrappers = Vec::new();
    wait_until("there is a wrapper", || {
        wrappers = list(namespace, "workload.codeflare.dev/v1beta2", "appwrappers");
        !wrappers.is_empty()
    });
    let wrapper = &wrappers[0];
    let (name, uid) = (&wrapper["metadata"]["name"], &wrapper["metadata"]["uid"]);
    let mut inner = wrapper["spec"]["components"][0]["template"].clone();
    inner["metadata"]["ownerReferences"] =
        json!([{"apiVersion": wrapper["apiVersion"], "kind": "AppWrapper", "name": name, "uid": uid}]);
    namespace.create(&inner);
}

pub(super) fn reconcile(namespace: &Namespace) {
    let (mut surplus, mut missing) = (list(namespace, "v1", "pods"), Vec::new());
    for cluster in list(namespace, "ray.io/v1", "rayclusters") {
        let mut head = cluster["spec"]["headGroupSpec"].clone();
        (head["groupName"], head["replicas"]) = (json!("headgroup"), json!(1));
        let workers =
            cluster["spec"]["workerGroupSpecs"].as_array().unwrap().iter().map(|group| ("worker", group));
        for (role, group) in workers.chain([("head", &head)]) {
            let number = |key: &str, default| group[key].as_u64().unwrap_or(default);
            let replicas =
                number("replicas", 0).clamp(number("minReplicas", 0), number("maxReplicas", u64::MAX));
            let name = cluster["metadata"]["name"].as_str().unwrap();
            let labels =
                json!({"ray.io/cluster": name, "ray.io/node-type": role, "ray.io/group": group["groupName"]});
            let listed = group["scaleStrategy"]["workersToDelete"].as_array().cloned().unwrap_or_default();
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
    for pod in surplus {
        namespace
            .kubectl(&["delete", "--raw", &format!("{pods}/{}", pod["metadata"]["name"].as_str().unwrap())])
            .run();
    }
    for pod in missing {
        namespace.kubectl(&["create", "--raw", &pods, "-f", "-"]).run_with(pod.to_string().as_bytes()).ok();
    }
}
