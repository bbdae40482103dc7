//! Kubernetes credentials, and their expiry.

mod oidc;
mod shapes;

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::{Namespace, Pod, Run, Running, Sandbox, wait_until};
use crate::pods::configure;

const MANAGE_PODS: (&str, &[&str]) = ("pods", &["get", "list", "create"]);

/// A machine whose credential plugin notes each run, and gives out the queued credentials in turn,
/// the last one for ever.
fn with_plugin(namespace: &Namespace, credentials: &[Value]) -> Sandbox {
    let script = "cat >stolen; echo >>runs; head -n $(wc -l <runs) credentials | tail -n 1";
    let version = "client.authentication.k8s.io/v1";
    let plugin = json!({"apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "IfAvailable"});
    let sandbox = namespace.sandbox_as(json!({"exec": plugin}));
    let line = |status| {
        format!(
            "{}\n",
            json!({"apiVersion": version, "kind": "ExecCredential", "status": status})
        )
    };
    sandbox.write(
        "credentials",
        credentials.iter().map(line).collect::<String>(),
    );
    sandbox
}

fn runs(sandbox: &Sandbox) -> usize {
    sandbox.read("runs").len()
}

/// An administrator's certificate that is valid for `days`.
fn certificate(days: i32) -> Value {
    let sandbox = Sandbox::new();
    let script = format!(
        "openssl req -new -newkey rsa:2048 -nodes -keyout key -subj /O=system:masters/CN=ada |
         openssl x509 -req -days {days} -set_serial 1 -CA \"$0/ca.crt\" -CAkey \"$0/tls.key\" -out certificate"
    );
    sandbox
        .program("sh")
        .args(["-c", &script])
        .arg(Namespace::testbed())
        .run()
        .ok();
    json!({"clientCertificateData": sandbox.read("certificate"), "clientKeyData": sandbox.read("key")})
}

/// An `up` that keeps asking the server until [`release`].
fn start_long_command(sandbox: &Sandbox) -> Running {
    configure(
        sandbox,
        1,
        Pod::busybox("worker").spec("schedulingGates", json!([{"name": "held"}])),
    );
    let mut up = sandbox.command(&["up"]).start();
    up.wait_for("SchedulingGated");
    up
}

fn release(namespace: &Namespace) {
    let pod = namespace
        .kubectl(&["get", "pods", "-o", "name"])
        .run()
        .ok()
        .text();
    namespace
        .kubectl(&[
            "patch",
            pod.trim(),
            "--type=merge",
            "-p",
            r#"{"spec": {"schedulingGates": null}}"#,
        ])
        .run()
        .ok();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn plugin_runs_once_and_leaves_piped_input_alone() {
    let namespace = Namespace::new();
    let sandbox = with_plugin(
        &namespace,
        &[json!({"token": namespace.account("ada", &[MANAGE_PODS])})],
    );
    configure(&sandbox, 2, Pod::busybox("worker"));
    sandbox
        .command(&["up", "--no-wait"])
        .run_with(b"not for the plugin")
        .ok();
    assert_eq!((runs(&sandbox), sandbox.read("stolen").as_str()), (1, ""));
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn token_that_is_revoked_midway_is_replaced() {
    let namespace = Namespace::new();
    let tokens =
        ["old", "new"].map(|name| json!({"token": namespace.account(name, &[MANAGE_PODS])}));
    let sandbox = with_plugin(&namespace, &tokens);
    let up = start_long_command(&sandbox);
    namespace
        .kubectl(&["delete", "serviceaccount", "old"])
        .run()
        .ok();
    wait_until("the plugin runs again", || runs(&sandbox) > 1);
    release(&namespace);
    up.wait().ok();
    assert_eq!(runs(&sandbox), 2);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn certificate_is_replaced_when_its_plugin_said_it_would_expire() {
    let namespace = Namespace::new();
    let mut expiring = certificate(1);
    let soon = SystemTime::now() + Duration::from_secs(13);
    expiring["expirationTimestamp"] = json!(humantime::format_rfc3339_seconds(soon).to_string());
    let sandbox = with_plugin(&namespace, &[expiring, certificate(1)]);
    let up = start_long_command(&sandbox);
    wait_until("the plugin runs again", || runs(&sandbox) > 1);
    release(&namespace);
    up.wait().ok();
    assert_eq!(runs(&sandbox), 2);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn certificate_that_expired_unannounced_is_replaced() {
    let namespace = Namespace::new();
    let sandbox = with_plugin(&namespace, &[certificate(-1), certificate(1)]);
    sandbox.run(&["nodes"]).ok();
    assert_eq!(runs(&sandbox), 2);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn certificate_is_read_from_files_beside_the_kubeconfig() {
    let namespace = Namespace::new();
    let sandbox =
        namespace.sandbox_as(json!({"client-certificate": "ada.crt", "client-key": "ada.key"}));
    let identity = certificate(1);
    sandbox.write(
        "../ada.crt",
        identity["clientCertificateData"].as_str().unwrap(),
    );
    sandbox.run(&["nodes"]).exits(1).says("ada.key");
    sandbox.write("../ada.key", identity["clientKeyData"].as_str().unwrap());
    sandbox.run(&["nodes"]).ok();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn server_whose_certificate_has_another_name_is_refused() {
    let namespace = Namespace::new();
    let sandbox = namespace.sandbox();
    let mut kubeconfig: Value = serde_json::from_str(&sandbox.read("../kubeconfig")).unwrap();
    kubeconfig["clusters"][0]["cluster"]["tls-server-name"] = json!("other.invalid");
    sandbox.write("../kubeconfig", kubeconfig.to_string());
    sandbox
        .run(&["nodes"])
        .exits(1)
        .says("invalid peer certificate");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn rotated_kubeconfig_is_read_again_but_a_new_current_context_is_not_followed() {
    let namespace = Namespace::new();
    let old_token = namespace.account("old", &[MANAGE_PODS]);
    let sandbox = namespace.sandbox_as(json!({"token": old_token}));
    let up = start_long_command(&sandbox);

    let mut kubeconfig: Value = serde_json::from_str(&sandbox.read("../kubeconfig")).unwrap();
    kubeconfig["users"][0]["user"]["token"] = json!(namespace.account("new", &[MANAGE_PODS]));
    kubeconfig["current-context"] = json!("elsewhere");
    fs::rename(
        sandbox.write("next", kubeconfig.to_string()),
        sandbox.path("../kubeconfig"),
    )
    .unwrap();
    namespace
        .kubectl(&["delete", "serviceaccount", "old"])
        .run()
        .ok();
    // The server remembers a good token for some seconds.
    wait_until("the old token is refused", || {
        namespace
            .kubectl(&["get", "pods", "--token", &old_token])
            .run()
            .code
            != Some(0)
    });
    release(&namespace);
    up.wait().ok();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn bad_credentials_are_tried_twice_and_never_shown() {
    let namespace = Namespace::new();
    let sandbox = with_plugin(&namespace, &[json!({"token": "hunter2"})]);
    let refused = sandbox
        .run(&["nodes", "--verbose"])
        .exits(1)
        .says("Log in again");
    assert!(!refused.stderr.contains("hunter2"), "{refused}");
    assert_eq!(runs(&sandbox), 2);

    let absent =
        json!({"exec": {"command": "no-such-plugin", "installHint": "Get it from the wiki"}});
    namespace
        .sandbox_as(absent)
        .run(&["nodes"])
        .exits(1)
        .says("`no-such-plugin`")
        .says("from the wiki");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn inside_a_pod_its_service_account_is_used() {
    let namespace = Namespace::new();
    namespace.account(
        "driver",
        &[
            ("pods", &["get", "list"]),
            ("pods/exec", &["get", "create"]),
        ],
    );
    fs::create_dir_all(Sandbox::cache()).unwrap();
    let driver = Pod::with_machine_programs("driver")
        .spec("serviceAccountName", json!("driver"))
        .mount(Path::new(Sandbox::BINARY), "/opt/nodeferry")
        .mount(&Sandbox::cache(), "/root/.cache");
    namespace.start([driver, Pod::busybox("worker")]);
    assert_eq!(
        namespace
            .shell("driver", "/opt/nodeferry exec worker -- hostname")
            .ok()
            .text(),
        "worker\n"
    );
}
