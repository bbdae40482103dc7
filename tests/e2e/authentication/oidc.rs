//! `auth-provider: oidc`, against an issuer that accepts each refresh token once.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::{Arc, Mutex};

use super::*;
use crate::harness::{WebRequest, WebServer, web_response};

/// Its only claim is `"exp": 1`.
const EXPIRED: &str = "e30.eyJleHAiOjF9.c2ln";

/// The ID token that it gives is a service account's, which the API server accepts.
struct Issuer {
    server: WebServer,
    id_token: String,
    /// How many refresh tokens were spent. The valid one is `hunter2-` and this number.
    spent: Arc<Mutex<u32>>,
}

impl Issuer {
    /// Its certificate is the sandbox's file `certificate`.
    fn start(namespace: &Namespace, sandbox: &Sandbox) -> Self {
        let tls = sandbox.self_signed("certificate", "IP:127.0.0.1", "CA:FALSE");
        let id_token = namespace.account("ada", &[MANAGE_PODS]);
        let spent = Arc::new(Mutex::new(0));
        let answer = {
            let (id_token, spent) = (id_token.clone(), spent.clone());
            move |request: &WebRequest| answer(request, &id_token, &spent)
        };
        Self {
            server: WebServer::start_with("127.0.0.1:0", Some(tls), Arc::new(answer)),
            id_token,
            spent,
        }
    }

    fn spent(&self) -> u32 {
        *self.spent.lock().unwrap()
    }
}

fn answer(request: &WebRequest, id_token: &str, spent: &Mutex<u32>) -> Option<String> {
    let json = |status, body: Value| {
        web_response(
            status,
            "content-type: application/json\r\n",
            &body.to_string(),
        )
    };
    if request
        .head
        .starts_with("GET /realm/.well-known/openid-configuration ")
    {
        return json(
            200,
            json!({"token_endpoint": format!("https://{}/token", request.header("host")?)}),
        );
    }
    let mut spent = spent.lock().unwrap();
    let has = |field: &str| request.body.split('&').any(|sent| sent == field);
    if !has("client_id=lab") || !has(&format!("refresh_token=hunter2-{spent}")) {
        return json(
            400,
            json!({"error": "invalid_grant", "error_description": request.body}),
        );
    }
    *spent += 1;
    json(
        200,
        json!({"id_token": id_token, "refresh_token": format!("hunter2-{spent}"), "access_token": "unused"}),
    )
}

/// A machine whose second kubeconfig, `users`, holds a login that has expired.
fn logged_in(namespace: &Namespace) -> (Sandbox, Issuer) {
    let mut sandbox = namespace.sandbox();
    let issuer = Issuer::start(namespace, &sandbox);
    let mut first: Value = serde_json::from_str(&sandbox.read("../kubeconfig")).unwrap();
    first["contexts"][0]["context"]["user"] = json!("ada");
    first["users"] = json!([]);
    let first = sandbox.write("../kubeconfig", first.to_string());
    let users = format!(
        "# Ask the help desk before you edit this.
apiVersion: v1
kind: Config
users:
- name: bob
  user: {{client-key: relative/bob.key}}
- name: ada
  user:
    auth-provider:
      name: oidc
      config:
        client-id: lab
        client-secret: hunter2-secret
        id-token: {EXPIRED}
        idp-certificate-authority: {}
        idp-issuer-url: https://{}/realm
        refresh-token: hunter2-0
",
        sandbox.path("certificate").display(),
        issuer.server.address
    );
    let users = sandbox.write("login/users", users);
    sandbox.set("KUBECONFIG", std::env::join_paths([first, users]).unwrap());
    (sandbox, issuer)
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn renewed_tokens_are_saved_where_kubectl_finds_them_and_nothing_else_changes() {
    let namespace = Namespace::new();
    let (mut sandbox, issuer) = logged_in(&namespace);
    sandbox.set("SSL_CERT_FILE", sandbox.path("certificate"));
    let before = sandbox.read("login/users");
    let first = sandbox.read("../kubeconfig");
    fs::rename(sandbox.path("login/users"), sandbox.path("real")).unwrap();
    symlink("../real", sandbox.path("login/users")).unwrap();
    fs::set_permissions(sandbox.path("real"), fs::Permissions::from_mode(0o640)).unwrap();

    let output = sandbox.run(&["nodes", "--verbose"]).ok();
    assert!(
        !output.stderr.contains("hunter2") && !output.stderr.contains(&issuer.id_token),
        "{output}"
    );
    assert_eq!(
        sandbox.read("real"),
        before
            .replace("hunter2-0", "hunter2-1")
            .replace(EXPIRED, &issuer.id_token)
    );
    assert_eq!(
        fs::metadata(sandbox.path("real"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o640
    );
    assert!(sandbox.path("login/users").is_symlink());
    assert_eq!(sandbox.read("../kubeconfig"), first);

    // kubectl renews with what nodeferry saved, and nodeferry with what kubectl saved.
    let expire = || {
        sandbox.write(
            "real",
            sandbox.read("real").replace(&issuer.id_token, EXPIRED),
        )
    };
    expire();
    sandbox
        .program("kubectl")
        .env("PATH", std::env::var_os("PATH").unwrap())
        .args(["get", "pods"])
        .run()
        .ok();
    expire();
    sandbox.run(&["nodes"]).ok();
    sandbox.run(&["nodes"]).ok();
    assert_eq!(issuer.spent(), 3);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn processes_that_start_together_spend_one_token() {
    let namespace = Namespace::new();
    let (sandbox, issuer) = logged_in(&namespace);
    // The issuer holds back its answer until all of them have read the old token.
    let held = issuer.spent.lock().unwrap();
    let processes: Vec<_> = (0..3)
        .map(|_| sandbox.command(&["nodes"]).start())
        .collect();
    let is_renewing = |process: &Running| {
        let open = fs::read_dir(format!("/proc/{}/fd", process.id()))
            .unwrap()
            .flatten();
        open.filter_map(|file| fs::read_link(file.path()).ok())
            .any(|path| path.ends_with(".users.nodeferry-lock"))
    };
    wait_until("all of them are renewing", || {
        processes.iter().all(is_renewing)
    });
    drop(held);
    for process in processes {
        process.wait().ok();
    }
    let requests = issuer.server.take_requests();
    assert_eq!(
        requests
            .iter()
            .filter(|request| request.body.contains("client_id"))
            .count(),
        1
    );
    assert!(
        sandbox
            .read("login/users")
            .contains("refresh-token: hunter2-1\n")
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn a_token_is_not_spent_unless_the_next_can_be_saved() {
    let namespace = Namespace::new();
    let (sandbox, issuer) = logged_in(&namespace);
    let lock = sandbox.write("login/users.lock", "");
    sandbox.run(&["nodes"]).exits(1).says("users.lock exists");
    fs::remove_file(lock).unwrap();

    // Root can write a file of any mode, but not one on a read-only mount.
    let mounted = |options: &str, path: &str| {
        let script = format!("mount --bind -o {options} {path} {path} && exec \"$0\" nodes");
        sandbox
            .program("unshare")
            .args(["--mount", "sh", "-c", &script, Sandbox::BINARY])
            .run()
    };
    mounted("ro", "login").exits(1).says("left unused");
    mounted("ro", "login/users").exits(1).says("left unused");
    assert_eq!(issuer.spent(), 0);

    // A file that is mounted by itself, as into a container, can be written but not replaced.
    mounted("rw", "login/users").ok();
    assert!(
        sandbox
            .read("login/users")
            .ends_with("refresh-token: hunter2-1\n")
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn a_refused_token_is_neither_shown_nor_removed() {
    let namespace = Namespace::new();
    let (sandbox, issuer) = logged_in(&namespace);
    *issuer.spent.lock().unwrap() = 7;
    let before = sandbox.read("login/users");
    let refused = sandbox
        .run(&["nodes", "--verbose"])
        .exits(1)
        .says("refused the refresh token")
        .says("Log in again");
    assert!(!refused.stderr.contains("hunter2"), "{refused}");
    assert_eq!(sandbox.read("login/users"), before);
}
