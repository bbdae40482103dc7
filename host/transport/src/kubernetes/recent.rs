//! Pods that the host has just read.
//!
//! Before it runs anything on a pod, the host must see for itself the pod's UID and addresses. It has
//! usually just fetched them on a provider's behalf, and remembering that saves a round trip.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

/// Exec cannot be made conditional on a UID, so this bounds how stale the check may be.
const LIFETIME: Duration = Duration::from_secs(1);
/// Parsing a larger list a second time would cost more than it saves.
const LARGEST_BODY: usize = 512 * 1024;

/// The parts of a pod that exec depends on.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pod {
    pub(super) metadata: Metadata,
    pub(super) spec: Spec,
    pub(super) status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Metadata {
    namespace: String,
    name: String,
    pub(super) uid: String,
    pub(super) annotations: Annotations,
}

#[derive(Default, Deserialize)]
pub(super) struct Annotations {
    #[serde(rename = "kubectl.kubernetes.io/default-container")]
    pub(super) default_container: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub(super) containers: Vec<Container>,
    pub(super) init_containers: Vec<Container>,
    pub(super) ephemeral_containers: Vec<Container>,
}

#[derive(Deserialize)]
pub(super) struct Container {
    pub(super) name: String,
    /// Only in a status: `running`, `waiting` or `terminated`, with its details.
    #[serde(default)]
    pub(super) state: HashMap<String, StateDetails>,
}

#[derive(Deserialize)]
pub(super) struct StateDetails {
    pub(super) reason: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    pub(super) phase: String,
    #[serde(rename = "podIPs")]
    pub(super) pod_ips: Vec<Address>,
    pub(super) container_statuses: Vec<Container>,
    pub(super) init_container_statuses: Vec<Container>,
    pub(super) ephemeral_container_statuses: Vec<Container>,
}

#[derive(Deserialize)]
pub(super) struct Address {
    pub(super) ip: String,
}

#[derive(Deserialize)]
struct PodList {
    items: Vec<Pod>,
}

type NamespaceAndName = (String, String);

#[derive(Default)]
pub(super) struct RecentPods(Mutex<HashMap<NamespaceAndName, (Instant, Arc<Pod>)>>);

impl RecentPods {
    /// Keeps the pods in `body`, if `path` is one that the server answers with pods.
    pub(super) fn remember(&self, path: &str, body: &[u8], read: Instant) {
        if body.len() > LARGEST_BODY {
            return;
        }
        let segments: Vec<&str> = path.split('/').collect();
        let pods = match segments[..] {
            ["", "api", "v1", "namespaces", _, "pods"] => {
                serde_json::from_slice(body).map(|list: PodList| list.items)
            }
            ["", "api", "v1", "namespaces", _, "pods", _] => {
                serde_json::from_slice(body).map(|pod| vec![pod])
            }
            _ => return,
        };
        let mut recent = self.0.lock();
        recent.retain(|_, (read, _)| read.elapsed() < LIFETIME);
        for pod in pods.unwrap_or_default() {
            recent.insert(
                (pod.metadata.namespace.clone(), pod.metadata.name.clone()),
                (read, Arc::new(pod)),
            );
        }
    }

    pub(super) fn get(&self, namespace: &str, name: &str) -> Option<Arc<Pod>> {
        let recent = self.0.lock();
        let (read, pod) = recent.get(&(namespace.to_owned(), name.to_owned()))?;
        (read.elapsed() < LIFETIME).then(|| pod.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &[u8] = br#"{"metadata": {"namespace": "a", "name": "p", "uid": "1"}}"#;

    #[test]
    fn another_kind_of_object_cannot_pose_as_a_pod() {
        let recent = RecentPods::default();
        recent.remember(
            "/apis/example.com/v1/namespaces/a/pods/p",
            POD,
            Instant::now(),
        );
        recent.remember("/api/v1/namespaces/a/pods/p/log", POD, Instant::now());
        assert!(recent.0.lock().is_empty());
        recent.remember("/api/v1/namespaces/a/pods/p", POD, Instant::now());
        assert_eq!(recent.0.lock().len(), 1);
    }

    #[test]
    fn old_reading_is_not_trusted() {
        let recent = RecentPods::default();
        recent.remember(
            "/api/v1/namespaces/a/pods/p",
            POD,
            Instant::now() - LIFETIME,
        );
        assert!(recent.get("a", "p").is_none());
    }
}
