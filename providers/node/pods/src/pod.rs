//! Reads a pod as a node.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use nodeferry_sdk::Instant;
use nodeferry_sdk::provider::{Connection, Node, NodeState, PodConnection};
use serde::Deserialize;

use crate::tags;

/// Reasons for which a pending pod will wait until someone mends its config.
const STUCK: [&str; 7] = [
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "OOMKilled",
    "RunContainerError",
];

/// All that the types below read. The host drops the rest before it enters the sandbox.
pub const FIELDS: [&str; 28] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "metadata.creationTimestamp",
    "metadata.deletionTimestamp",
    "metadata.labels",
    r"metadata.annotations.tag\.nodeferry\.dev/*",
    r"metadata.annotations.kubectl\.kubernetes\.io/default-container",
    "spec.hostNetwork",
    "spec.containers.name",
    "status.phase",
    "status.reason",
    "status.podIP",
    "status.podIPs",
    "status.hostIP",
    "status.hostIPs",
    "status.conditions.reason",
    "status.containerStatuses.name",
    "status.containerStatuses.restartCount",
    "status.containerStatuses.state.running",
    "status.containerStatuses.state.waiting.reason",
    "status.containerStatuses.state.terminated.reason",
    "status.containerStatuses.lastState.terminated.reason",
    "status.initContainerStatuses.name",
    "status.initContainerStatuses.restartCount",
    "status.initContainerStatuses.state.waiting.reason",
    "status.initContainerStatuses.state.terminated.reason",
    "status.initContainerStatuses.lastState.terminated.reason",
];

/// Enough for a pod that has `LAUNCH_LABEL`.
pub fn launched_fields() -> [&'static str; FIELDS.len()] {
    FIELDS.map(|path| {
        if path == "metadata.labels" {
            r"metadata.labels.nodeferry\.dev/*"
        } else {
            path
        }
    })
}

#[derive(Deserialize)]
pub struct Pod {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    labels: BTreeMap<String, String>,
    annotations: tags::Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    host_network: bool,
    containers: Vec<Named>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    reason: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<Address>,
    #[serde(rename = "hostIP")]
    host_ip: String,
    #[serde(rename = "hostIPs")]
    host_ips: Vec<Address>,
    conditions: Vec<Explained>,
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    ip: String,
}

#[derive(Deserialize)]
struct Explained {
    reason: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    restart_count: u32,
    state: ContainerState,
    last_state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    running: Option<Explained>,
    waiting: Option<Explained>,
    terminated: Option<Explained>,
}

fn reason_of(state: &Option<Explained>) -> Option<&str> {
    state.as_ref()?.reason.as_deref()
}

/// A pod has many reasons at once. The lowest rank says the most about what went wrong.
fn rank(reason: &str) -> u8 {
    match reason {
        "OOMKilled" => 0,
        "ContainerCreating" | "PodInitializing" => 2,
        "Completed" => 3,
        _ => 1,
    }
}

impl Container {
    /// A container also waits between two runs, and then has a count or a last state.
    fn never_ran(&self) -> bool {
        self.state.waiting.is_some()
            && self.restart_count == 0
            && self.last_state.terminated.is_none()
    }
}

impl Status {
    fn of_container(&self, name: &str) -> Option<&Container> {
        self.container_statuses
            .iter()
            .chain(&self.init_container_statuses)
            .find(|each| each.name == name)
    }

    fn reason<'a>(&'a self, containers: &[&'a Container]) -> Option<&'a str> {
        let is_scheduling = |reason: &&str| matches!(*reason, "Unschedulable" | "SchedulingGated");
        let scheduling = self
            .conditions
            .iter()
            .filter_map(|condition| condition.reason.as_deref());
        let of_container = |container: &'a Container| {
            // A restart hides the kill, which is what the user needs to know.
            let killed =
                reason_of(&container.last_state.terminated).filter(|reason| *reason == "OOMKilled");
            killed
                .or(reason_of(&container.state.terminated))
                .or(reason_of(&container.state.waiting))
        };
        // An init container that runs again, or has completed, is past its kill.
        let holds_up = |container: &&Container| {
            container.state.waiting.is_some()
                || reason_of(&container.state.terminated)
                    .is_some_and(|reason| reason != "Completed")
        };
        let starting = self.init_container_statuses.iter().filter(holds_up);
        let of_containers = starting
            .chain(containers.iter().copied())
            .filter_map(of_container)
            .min_by_key(|reason| rank(reason));
        self.reason
            .as_deref()
            .or(scheduling.into_iter().find(is_scheduling))
            .or(of_containers)
    }
}

impl Pod {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn label(&self, key: &str) -> Option<&String> {
        self.metadata.labels.get(key)
    }

    /// Whether it was asked to end, and lingers.
    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether `container` has never started. With none named, whether no container has.
    pub fn never_ran(&self, container: Option<&str>) -> bool {
        let status = &self.status;
        // No kubelet has reported on a pod that is pending. One that has ended may have lost the report.
        if status.container_statuses.is_empty() {
            return status.phase == "Pending";
        }
        match container {
            Some(name) => status.of_container(name).is_some_and(Container::never_ran),
            None => status.container_statuses.iter().all(Container::never_ran),
        }
    }

    /// The restarts of the container that the host runs commands in. Statuses are sorted by name, so
    /// only the spec says which container is the first.
    fn restarts(&self, container: Option<&str>) -> Option<u32> {
        let annotated = self.metadata.annotations.default_container.as_deref();
        let annotated = annotated.filter(|name| self.status.of_container(name).is_some());
        let first = self
            .spec
            .containers
            .first()
            .map(|first| first.name.as_str());
        let name = container.or(annotated).or(first)?;
        Some(self.status.of_container(name)?.restart_count)
    }

    /// With `container`, that one alone decides whether the node runs. Otherwise any one does.
    pub fn into_node(self, container: Option<&str>) -> Node {
        let never_ran = self.never_ran(container);
        let is_deleted = self.is_deleted();
        let restarts = self.restarts(container).or(never_ran.then_some(0));
        let Self {
            metadata,
            spec,
            status,
        } = self;
        let all = status.container_statuses.iter();
        let containers: Vec<_> = all
            .filter(|status| container.is_none_or(|name| status.name == name))
            .collect();
        let runs = containers.is_empty()
            || containers
                .iter()
                .any(|status| status.state.running.is_some());
        let state = match status.phase.as_str() {
            "Succeeded" | "Failed" => NodeState::Terminated,
            _ if is_deleted => NodeState::Terminated,
            "Running" if runs => NodeState::Running,
            _ => NodeState::Pending,
        };
        let reason = match status.reason(&containers) {
            Some("OOMKilled") => Some("OOMKilled"),
            _ if is_deleted => status.reason.as_deref().or(Some("Deleted")),
            _ if state == NodeState::Running => None,
            reason => reason,
        }
        .map(str::to_owned);

        let is_stuck = reason
            .as_ref()
            .is_some_and(|reason| STUCK.iter().any(|stuck| reason.starts_with(stuck)));

        let mut own = addresses(status.pod_ip, status.pod_ips);
        let mut host = addresses(status.host_ip, status.host_ips);
        if spec.host_network {
            own.retain(|address| !host.contains(address));
            host.append(&mut own);
        }
        let connection = PodConnection {
            namespace: metadata.namespace,
            name: metadata.name.clone(),
            uid: metadata.uid,
            container: container.map(str::to_owned),
            extra: Vec::new(),
        };
        Node {
            reason,
            created: metadata.creation_timestamp.as_deref().and_then(instant),
            tags: metadata.annotations.over(metadata.labels),
            internal_addresses: own,
            host_addresses: host,
            // Also for a pod that has ended, whose logs can still be read.
            connection: Some(Connection::Pod(connection)),
            ..Node::new(metadata.name, state)
                .never_ran(never_ran)
                .restarts(restarts)
                .stuck(is_stuck)
        }
    }
}

/// Older servers fill in only the single field; newer ones repeat it first in the list.
fn addresses(first: String, all: Vec<Address>) -> Vec<String> {
    let others: Vec<_> = all
        .into_iter()
        .map(|address| address.ip)
        .filter(|ip| *ip != first)
        .collect();
    [first]
        .into_iter()
        .chain(others)
        .filter(|ip| !ip.is_empty())
        .collect()
}

fn instant(timestamp: &str) -> Option<Instant> {
    humantime::parse_rfc3339(timestamp)
        .ok()?
        .duration_since(UNIX_EPOCH)
        .ok()?
        .as_millis()
        .try_into()
        .ok()
}

#[cfg(test)]
mod tests {
    use nodeferry_sdk::provider::NodeState::{Pending, Running, Terminated};
    use nodeferry_sdk::{Value, json};

    use super::*;

    fn node(pod: Value, container: Option<&str>) -> Node {
        serde_json::from_value::<Pod>(pod)
            .unwrap()
            .into_node(container)
    }

    #[test]
    fn state_and_reason_follow_the_status() {
        let running = json!({"state": {"running": {}}});
        let waiting = |reason| json!({"state": {"waiting": {"reason": reason}}});
        let ended = |reason| json!({"state": {"terminated": {"reason": reason}}});
        let mut looping = waiting("CrashLoopBackOff");
        looping["lastState"] = ended("OOMKilled")["state"].clone();
        let status = |phase, containers| json!({"phase": phase, "containerStatuses": containers});
        let mut initializing = status("Pending", json!([waiting("PodInitializing")]));
        initializing["initContainerStatuses"] =
            json!([ended("Completed"), waiting("ErrImagePull")]);
        for (status, state, reason) in [
            (json!({}), Pending, None),
            (
                json!({"conditions": [{"reason": "Unschedulable"}]}),
                Pending,
                Some("Unschedulable"),
            ),
            (
                status("Pending", json!([waiting("ImagePullBackOff")])),
                Pending,
                Some("ImagePullBackOff"),
            ),
            (initializing, Pending, Some("ErrImagePull")),
            (
                status("Running", json!([running, ended("Completed")])),
                Running,
                None,
            ),
            (
                status("Running", json!([looping])),
                Pending,
                Some("OOMKilled"),
            ),
            (
                status("Failed", json!([ended("Error"), ended("OOMKilled")])),
                Terminated,
                Some("OOMKilled"),
            ),
            (
                status("Succeeded", json!([ended("Completed")])),
                Terminated,
                Some("Completed"),
            ),
            (
                json!({"phase": "Failed", "reason": "Evicted"}),
                Terminated,
                Some("Evicted"),
            ),
        ] {
            let node = node(json!({"metadata": {}, "status": status}), None);
            assert_eq!(
                (node.state, node.reason.as_deref()),
                (state, reason),
                "{status}"
            );
        }
    }

    #[test]
    fn an_init_containers_kill_is_the_reason_only_until_it_runs_again() {
        for (state, reason) in [
            (
                json!({"waiting": {"reason": "CrashLoopBackOff"}}),
                Some("OOMKilled"),
            ),
            (json!({"running": {}}), None),
            (json!({"terminated": {"reason": "Completed"}}), None),
        ] {
            let init =
                json!({"state": state, "lastState": {"terminated": {"reason": "OOMKilled"}}});
            let pod = json!({"metadata": {}, "status": {"phase": "Pending", "initContainerStatuses": [init]}});
            assert_eq!(node(pod, None).reason.as_deref(), reason, "{state}");
        }
    }

    fn extra(node: Node, name: &str) -> Option<String> {
        node.extra
            .into_iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| value)
    }

    #[test]
    fn only_a_pod_whose_container_has_never_started_is_vouched_for() {
        let waiting = |reason| json!({"name": "a", "state": {"waiting": {"reason": reason}}});
        let mut counted = waiting("ImagePullBackOff");
        counted["restartCount"] = json!(1);
        let mut ended_once = waiting("ImagePullBackOff");
        ended_once["lastState"] = json!({"terminated": {}});
        for (phase, containers, never_ran) in [
            ("Pending", json!([]), true),
            ("Pending", json!([waiting("PodInitializing")]), true),
            ("Pending", json!([waiting("ImagePullBackOff")]), true),
            ("Failed", json!([waiting("PodInitializing")]), true),
            ("Pending", json!([counted]), false),
            ("Running", json!([ended_once]), false),
            (
                "Running",
                json!([{"name": "a", "state": {"running": {}}}]),
                false,
            ),
            (
                "Failed",
                json!([{"name": "a", "state": {"terminated": {}}}]),
                false,
            ),
            ("Failed", json!([]), false),
            ("Unknown", json!([]), false),
        ] {
            let pod = json!({"metadata": {}, "status": {"phase": phase, "containerStatuses": containers}});
            for container in [None, Some("a")] {
                assert_eq!(
                    extra(node(pod.clone(), container), "never-ran").is_some(),
                    never_ran,
                    "{pod}"
                );
            }
        }
    }

    #[test]
    fn restarts_are_those_of_the_container_that_commands_run_in() {
        let restarts = |annotated: &str, container| {
            let pod = json!({
                "metadata": {"annotations": {"kubectl.kubernetes.io/default-container": annotated}},
                "spec": {"containers": [{"name": "main"}, {"name": "helper"}]},
                "status": {
                    "containerStatuses": [{"name": "helper", "restartCount": 1}, {"name": "main", "restartCount": 2}],
                    "initContainerStatuses": [{"name": "sidecar", "restartCount": 3}],
                },
            });
            extra(node(pod, container), "restarts")
        };
        assert_eq!(restarts("absent", None).unwrap(), "2");
        assert_eq!(restarts("helper", None).unwrap(), "1");
        assert_eq!(restarts("helper", Some("sidecar")).unwrap(), "3");
        assert_eq!(restarts("helper", Some("absent")), None);
    }

    #[test]
    fn a_deleted_pod_is_terminated_while_it_lingers() {
        let pod = json!({"metadata": {"deletionTimestamp": "x"}, "status": {"phase": "Running"}});
        assert_eq!(node(pod, None).state, Terminated);
    }

    #[test]
    fn the_configured_container_decides_whether_a_node_runs() {
        let containers = json!([{"name": "a", "state": {"running": {}}}, {"name": "b", "state": {"waiting": {}}}]);
        let pod = json!({"metadata": {}, "status": {"phase": "Running", "containerStatuses": containers}});
        assert_eq!(
            (
                node(pod.clone(), Some("a")).state,
                node(pod, Some("b")).state
            ),
            (Running, Pending)
        );
    }

    #[test]
    fn a_pod_on_the_host_network_has_no_address_of_its_own() {
        let ips = json!([{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]);
        let mut pod = json!({"metadata": {}, "status": {"podIP": "10.0.0.1", "podIPs": ips, "hostIP": "10.0.0.1"}});
        assert_eq!(
            node(pod.clone(), None).internal_addresses,
            ["10.0.0.1", "fd00::1"]
        );
        pod["spec"] = json!({"hostNetwork": true});
        let node = node(pod, None);
        assert!(node.internal_addresses.is_empty());
        assert_eq!(node.host_addresses, ["10.0.0.1", "fd00::1"]);
    }
}
