//! A fresh namespace of the test cluster. kubectl sets it up, and is the tests' independent witness.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::{Output, Run, Sandbox, Tree, wait_until};

pub(crate) struct Namespace {
    pub(crate) name: String,
}

impl Namespace {
    pub(crate) fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "e2e-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        );
        let namespace = Self { name };
        namespace
            .kubectl(&["create", "namespace", &namespace.name])
            .run()
            .ok();
        // No pod can be made before this account, and the controller may have made it already.
        namespace
            .kubectl(&["create", "serviceaccount", "default"])
            .run();
        namespace
    }

    /// The test cluster's state folder. It is never the cluster of the developer's own kubeconfig.
    pub(crate) fn testbed() -> PathBuf {
        let state = std::env::var_os("TESTBED_STATE").map(PathBuf::from);
        state.expect(
            "this test needs the test cluster: use tests/run, or `tests/kube-testbed run cargo test ...`",
        )
    }

    /// A machine whose kubeconfig leads to this namespace, as the cluster's administrator.
    pub(crate) fn sandbox(&self) -> Sandbox {
        self.sandbox_as(self.view()["users"][0]["user"].clone())
    }

    /// The same, with `user` as the kubeconfig's credentials.
    pub(crate) fn sandbox_as(&self, user: Value) -> Sandbox {
        let mut config = self.view();
        config["users"][0]["user"] = user;
        config["contexts"][0]["context"]["namespace"] = json!(self.name);
        let mut sandbox = Sandbox::new();
        sandbox.set(
            "KUBECONFIG",
            sandbox.write("../kubeconfig", config.to_string()),
        );
        sandbox
    }

    fn view(&self) -> Value {
        self.kubectl(&["config", "view", "--raw", "-o", "json"])
            .run()
            .ok()
            .json()
    }

    pub(crate) fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command
            .env("KUBECONFIG", Self::testbed().join("admin.conf"))
            .args(["-n", &self.name])
            .args(arguments);
        command
    }

    #[track_caller]
    pub(crate) fn create(&self, object: &Value) {
        self.kubectl(&["create", "-f", "-"])
            .run_with(object.to_string().as_bytes())
            .ok();
    }

    #[track_caller]
    pub(crate) fn get(&self, pod: &str) -> Value {
        self.kubectl(&["get", "pod", pod, "-o", "json"])
            .run()
            .ok()
            .json()
    }

    /// Creates pods, and waits until they run.
    #[track_caller]
    pub(crate) fn start(&self, pods: impl IntoIterator<Item = Pod>) {
        let pods: Vec<Value> = pods.into_iter().map(|pod| pod.0).collect();
        self.create(&json!({"apiVersion": "v1", "kind": "List", "items": pods}));
        for pod in &pods {
            self.wait_for_phase(pod["metadata"]["name"].as_str().unwrap(), "Running");
        }
    }

    #[track_caller]
    pub(crate) fn wait_for_phase(&self, pod: &str, phase: &str) {
        wait_until(&format!("pod {pod} is {phase}"), || {
            self.get(pod)["status"]["phase"] == phase
        });
    }

    /// Runs a script in a pod, through kubectl.
    #[track_caller]
    pub(crate) fn shell(&self, pod: &str, script: &str) -> Output {
        self.kubectl(&["exec", pod, "--", "sh", "-c", script]).run()
    }

    /// A pod's folder, fetched without nodeferry.
    #[track_caller]
    pub(crate) fn tree(&self, pod: &str, folder: &str) -> Tree {
        let archive = self
            .kubectl(&["exec", pod, "--", "tar", "-c", "-C", folder, "."])
            .run()
            .ok();
        let copy = tempfile::tempdir().unwrap();
        Command::new("tar")
            .args(["-xp", "-C"])
            .arg(copy.path())
            .run_with(&archive.stdout)
            .ok();
        Tree::read(copy.path())
    }

    /// Makes a service account with these verbs on each resource, and returns a token for it.
    #[track_caller]
    pub(crate) fn account(&self, name: &str, rules: &[(&str, &[&str])]) -> String {
        let rule = |(resource, verbs): &(&str, &[&str])| json!({"apiGroups": [""], "resources": [resource], "verbs": verbs});
        let (rbac, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": name}));
        self.create(&json!({"apiVersion": "v1", "kind": "List", "items": [
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
            {"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": Vec::from_iter(rules.iter().map(rule))},
            {"apiVersion": rbac, "kind": "RoleBinding", "metadata": metadata,
             "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
             "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.name}]},
        ]}));
        self.kubectl(&["create", "token", name])
            .run()
            .ok()
            .text()
            .trim()
            .to_owned()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self
            .kubectl(&["delete", "namespace", &self.name, "--wait=false"])
            .output();
    }
}

/// A pod's manifest. Its one container is `main`.
pub(crate) struct Pod(pub(crate) Value);

impl Pod {
    pub(crate) const IMAGE: &str = "testbed.local/busybox:1";

    /// Static BusyBox, and nothing else.
    pub(crate) fn busybox(name: &str) -> Self {
        Self(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": "test"}},
            "spec": {
                "terminationGracePeriodSeconds": 0,
                "containers": [{"name": "main", "image": Self::IMAGE, "imagePullPolicy": "Never"}],
            },
        }))
    }

    /// With this machine's programs and libraries, such as GNU tar and Python.
    pub(crate) fn with_machine_programs(name: &str) -> Self {
        let folders = ["/usr", "/lib", "/lib64"]
            .into_iter()
            .filter(|folder| Path::new(folder).exists());
        folders.fold(Self::busybox(name), |pod, folder| {
            pod.mount(Path::new(folder), folder)
        })
    }

    /// Sets a field of the pod's spec.
    pub(crate) fn spec(mut self, key: &str, value: Value) -> Self {
        self.0["spec"][key] = value;
        self
    }

    /// Sets a field of its container.
    pub(crate) fn container(mut self, key: &str, value: Value) -> Self {
        self.0["spec"]["containers"][0][key] = value;
        self
    }

    /// Makes a script its command.
    pub(crate) fn running(self, script: &str) -> Self {
        self.container("command", json!(["sh", "-c", script]))
    }

    /// Shows it a file or folder of this machine.
    pub(crate) fn mount(self, source: &Path, at: &str) -> Self {
        self.volume(
            json!({"hostPath": {"path": source.canonicalize().unwrap()}}),
            at,
        )
    }

    pub(crate) fn volume(mut self, mut volume: Value, at: &str) -> Self {
        let push = |list: &mut Value, item| {
            *list = list
                .as_array()
                .into_iter()
                .flatten()
                .cloned()
                .chain([item])
                .collect()
        };
        let spec = &mut self.0["spec"];
        volume["name"] = json!(format!(
            "volume-{}",
            spec["volumes"].as_array().map_or(0, Vec::len)
        ));
        let read_only = ["/usr", "/lib", "/lib64"].contains(&at);
        let mount = json!({"name": volume["name"], "mountPath": at, "readOnly": read_only});
        push(&mut spec["containers"][0]["volumeMounts"], mount);
        push(&mut spec["volumes"], volume);
        self
    }
}
