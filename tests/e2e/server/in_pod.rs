//! The server as a pod, from the manifests in `examples/server`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Namespace, Output, Pod, Run, Running, Sandbox, repository, wait_until};

const TENANTS: [&str; 2] = ["red", "blue"];

fn example(name: &str) -> String {
    fs::read_to_string(repository("examples/server").join(name)).unwrap()
}

/// All that the manifests make. Dropping it deletes them.
struct Installation {
    namespace: Namespace,
    operator: Sandbox,
}

impl Installation {
    /// Follows docs/server.md. The manifests get only another image, and a claim that brings the binary.
    fn new() -> Self {
        let this = Self {
            namespace: Namespace {
                name: "nodeferry".to_owned(),
            },
            operator: Sandbox::new(),
        };
        this.delete("--wait=true").run().ok();
        this.offer_volumes();
        for name in ["kustomization.yaml", "server.yaml", "tenants.yaml"] {
            this.operator
                .write(format!("example/{name}"), example(name));
        }
        let mount = |folder| json!({"name": "image", "mountPath": format!("/{folder}"), "subPath": folder, "readOnly": true});
        let folders = ["usr/local/bin", "lib", "lib64"].into_iter();
        let mounts = Vec::from_iter(
            folders
                .filter(|folder| this.operator.path("image").join(folder).exists())
                .map(mount),
        );
        let patch = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "nodeferry"}, "spec": {"template": {"spec": {
            "containers": [{"name": "server", "image": Pod::IMAGE, "volumeMounts": mounts}],
            "volumes": [{"name": "image", "persistentVolumeClaim": {"claimName": "image"}}],
        }}}});
        let overlay = json!({"resources": ["example"], "patches": [{"patch": patch.to_string()}]});
        this.operator
            .write("kustomization.yaml", overlay.to_string());

        this.kubectl("apply -k .").run().ok();
        this.namespace.create(
            &json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "image"},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}),
        );
        let certify = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=nodeferry -keyout tls.key \
                       -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -out tls.crt";
        this.operator
            .program("openssl")
            .args(certify.split(' '))
            .run()
            .ok();
        this.kubectl("create secret tls tls --cert tls.crt --key tls.key")
            .run()
            .ok();
        for tenant in TENANTS {
            this.anywhere("apply -f -")
                .run_with(example("tenant.yaml").replace("TENANT", tenant).as_bytes())
                .ok();
        }
        this
    }

    /// Pod Security forbids a hostPath, but not a claim on a volume that is one.
    fn offer_volumes(&self) {
        let place = |source: &str, path: &str| {
            let path = self.operator.path(format!("image{path}"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::copy(source, path).unwrap();
        };
        place(Sandbox::BINARY, "/usr/local/bin/nodeferry");
        let libraries = Command::new("ldd").arg(Sandbox::BINARY).run().ok().text();
        libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .for_each(|path| place(path, path));
        // The kubelet applies no fsGroup to a hostPath.
        fs::create_dir(self.operator.path("state")).unwrap();
        fs::set_permissions(self.operator.path("state"), Permissions::from_mode(0o777)).unwrap();
        for name in ["image", "state"] {
            self.namespace.create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("nodeferry-{name}")}, "spec": {
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "1Ti"},
                "claimRef": {"namespace": "nodeferry", "name": name},
                "hostPath": {"path": self.operator.path(name)},
            }}));
        }
    }

    /// In the server's namespace.
    fn kubectl(&self, words: &str) -> Command {
        self.anywhere(&format!("-n nodeferry {words}"))
    }

    fn anywhere(&self, words: &str) -> Command {
        let mut command = Command::new("kubectl");
        command
            .env("KUBECONFIG", Namespace::testbed().join("admin.conf"))
            .current_dir(self.operator.path(""));
        command.args(words.split(' '));
        command
    }

    fn delete(&self, wait: &str) -> Command {
        let mut objects = "ns/nodeferry pv/nodeferry-image pv/nodeferry-state".to_owned();
        for tenant in TENANTS {
            let role = format!("nodeferry:act-as:{tenant}");
            objects +=
                &format!(" ns/nodeferry-{tenant} clusterrole/{role} clusterrolebinding/{role}");
        }
        self.anywhere(&format!("delete --ignore-not-found {wait} {objects}"))
    }

    /// Waits until the server is ready. Returns a tunnel to its Service, and the URL of that.
    fn forward(&self) -> (Running, String) {
        self.kubectl("rollout status deployment/nodeferry --timeout=150s")
            .run()
            .ok();
        let mut tunnel = self
            .kubectl("port-forward --address 127.0.0.1 service/nodeferry :8470")
            .start();
        tunnel.wait_for(" -> ");
        let url = format!(
            "https://{}",
            tunnel.output().text().split(' ').nth(2).unwrap()
        );
        (tunnel, url)
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}\n{}",
                self.kubectl("get events").run(),
                self.kubectl("logs deployment/nodeferry --tail=30").run()
            );
        }
        _ = self.delete("--wait=false").output();
    }
}

/// Someone with a token, and no access to Kubernetes.
struct User(Sandbox);

impl User {
    fn of(tenant: &str, installation: &Installation, url: &str) -> Self {
        let create =
            "exec deployment/nodeferry -- nodeferry token create --state /var/lib/nodeferry/state";
        let token = installation
            .kubectl(&format!("{create} --tenant {tenant} --role write"))
            .run()
            .ok()
            .text();
        let mut machine = Sandbox::new();
        machine.set("NODEFERRY_SERVER", url);
        machine.set("NODEFERRY_TOKEN", token.trim());
        machine.set("NODEFERRY_SERVER_CA", installation.operator.path("tls.crt"));
        Self(machine)
    }

    fn run(&self, words: &str) -> Output {
        self.0.run(&Vec::from_iter(words.split(' ')))
    }

    /// `rest` is more of curl's command line.
    fn curl(&self, method: &str, path: &str, rest: &str) -> Output {
        let access = r#"--cacert "$NODEFERRY_SERVER_CA" --oauth2-bearer "$NODEFERRY_TOKEN""#;
        let script = format!(
            r#"curl -sS --fail-with-body {access} -X {method} "$NODEFERRY_SERVER{path}" {rest}"#
        );
        self.0.program("sh").args(["-c", &script]).run()
    }

    /// Returns the digest of the new version.
    fn upload(&self, name: &str, component: &str) -> Value {
        fs::copy(
            repository(&format!("providers/components/{component}.wasm")),
            self.0.path("plugin.wasm"),
        )
        .unwrap();
        let plugin = self
            .curl("PUT", &format!("/v1/plugins/{name}"), "-T plugin.wasm")
            .ok()
            .json();
        plugin["versions"].as_array().unwrap().last().unwrap()["digest"].clone()
    }

    fn policy_digest(&self) -> Value {
        self.curl("GET", "/v1/clusters/training/jobs", "")
            .ok()
            .json()[0]["policy_digest"]
            .clone()
    }

    fn write_on(&self, node: &str, file: &str, text: &str) {
        let script = format!("mkdir -p /tmp/results && printf {text} > /tmp/results/{file}");
        self.0.run(&["exec", node, "--", "sh", "-c", &script]).ok();
    }

    fn synced(&self, node: &str, file: &str) -> String {
        self.curl("GET", &format!("/v1/files?path=results/{node}/{file}"), "")
            .text()
    }
}

fn config() -> String {
    example("nodeferry.yaml").replace("python:3.12", Pod::IMAGE)
}

/// Returns the tenant's nodes.
fn bring_up_sync_and_swap(tenant: &str, user: &User, installation: &Installation) -> Vec<String> {
    user.0.write("nodeferry.yaml", config());
    user.run("up").ok();
    let mut nodes = user.0.node_ids();
    nodes.sort();
    let pods = installation
        .anywhere(&format!(
            "get pods -n nodeferry-{tenant} -o jsonpath={{.items[*].metadata.name}}"
        ))
        .run();
    assert_eq!((nodes.len(), nodes.join(" ")), (2, pods.ok().text()));
    user.run(&format!("tag {} owner={tenant}", nodes[0])).ok();
    user.run(&format!("logs {}", nodes[0])).ok();
    nodes
        .iter()
        .for_each(|node| user.write_on(node, "flushed", tenant));
    user.run("flush").ok();
    assert_eq!(
        Vec::from_iter(nodes.iter().map(|node| user.synced(node, "flushed"))),
        [tenant; 2]
    );

    // The provider and the policy become the tenant's own uploads, and the pods stay.
    let (provider, slow) = (
        user.upload("pods", "kubernetes"),
        user.upload("pace", "periodic"),
    );
    let swapped = config().replace("plugin: kubernetes", "plugin: 'uploaded:pods'");
    user.0.write(
        "nodeferry.yaml",
        swapped.replace(
            "plugin: periodic, config: {every: 1h}",
            "plugin: 'uploaded:pace'",
        ),
    );
    user.run("reload").ok();
    assert_eq!(
        user.curl("GET", "/v1/clusters/training/provider", "")
            .ok()
            .json()["digest"],
        provider
    );
    assert_eq!(user.policy_digest(), slow);
    let live = user.upload("pace", "live");
    user.curl("POST", "/v1/plugins/pace/activate", "").ok();
    assert_eq!(user.policy_digest(), live);
    user.write_on(&nodes[1], "live", tenant);
    wait_until("the new policy copies with no flush", || {
        user.synced(&nodes[1], "live") == tenant
    });
    user.curl("POST", "/v1/plugins/pace/rollback", "").ok();
    assert_eq!(user.policy_digest(), slow);
    nodes
}

#[test]
#[ignore = "needs the test cluster, openssl and curl"]
fn server_in_a_pod_lets_two_tenants_bring_up_pods_sync_and_swap_plugins() {
    let installation = Installation::new();
    let (_tunnel, url) = installation.forward();
    let [mut red, blue] = TENANTS.map(|tenant| User::of(tenant, &installation, &url));
    let (reds, blues) = std::thread::scope(|scope| {
        let reds = scope.spawn(|| bring_up_sync_and_swap("red", &red, &installation));
        let blues = bring_up_sync_and_swap("blue", &blue, &installation);
        (reds.join().unwrap(), blues)
    });
    red.run(&format!("exec {} -- true", blues[0])).exits(125);
    assert!(red.synced(&blues[0], "flushed").contains("not-found"));

    // Kubernetes itself holds the server and each tenant to their rights, and pods to Pod Security.
    let server = "system:serviceaccount:nodeferry:nodeferry";
    for (user, question, answer) in [
        ("nodeferry:red", "list pods -n nodeferry-red", "yes"),
        ("nodeferry:red", "list pods -n nodeferry-blue", "no"),
        (
            "nodeferry:red",
            "create pods --subresource exec -n nodeferry",
            "no",
        ),
        (server, "list pods -n nodeferry-red", "no"),
        (server, "impersonate users/nodeferry:red", "yes"),
        (server, "impersonate users/admin", "no"),
        (server, "impersonate groups/system:masters", "no"),
    ] {
        let asked = installation
            .anywhere(&format!("auth can-i {question} --as {user}"))
            .run();
        assert_eq!(asked.text().trim(), answer, "{asked}");
    }
    let privileged = config().replace("allowPrivilegeEscalation: false", "privileged: true");
    blue.0.write(
        "privileged.yaml",
        privileged
            .replace("cluster: training", "cluster: privileged")
            .replace("to: results", "to: other"),
    );
    blue.run("up -f privileged.yaml")
        .exits(1)
        .says("violates PodSecurity")
        .says("privileged=true");
    blue.run("down --yes").ok();

    // The old pod flushes, and the new one has the tokens, the plugins and the jobs.
    red.write_on(&reds[0], "last", "words");
    installation
        .kubectl("scale deployment/nodeferry --replicas 0")
        .run()
        .ok();
    wait_until("the server has gone", || {
        installation
            .kubectl("get pods -o name")
            .run()
            .ok()
            .text()
            .is_empty()
    });
    let flushed = installation
        .operator
        .read(format!("state/state/files/red/results/{}/last", reds[0]));
    assert_eq!(flushed, "words");
    installation
        .kubectl("scale deployment/nodeferry --replicas 1")
        .run()
        .ok();
    let (_tunnel, url) = installation.forward();
    red.0.set("NODEFERRY_SERVER", url);
    red.write_on(&reds[1], "after", "restart");
    red.run("down --yes").ok();
    assert_eq!(red.synced(&reds[1], "after"), "restart");
    wait_until("no tenant has a pod", || {
        let pods = |tenant| {
            installation
                .anywhere(&format!("get pods -n nodeferry-{tenant} -o name"))
                .run()
                .ok()
                .text()
        };
        TENANTS.map(pods) == ["", ""]
    });
}
