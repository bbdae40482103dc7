//! A tenant's config may ask for less than its terms, and never for more.

use super::*;

fn with(path: &str, value: Value) -> Value {
    let mut config = local_cluster(0);
    *path
        .split('.')
        .fold(&mut config, |config, key| &mut config[key]) = value;
    config
}

#[test]
fn each_way_of_widening_is_refused_by_name_and_changes_nothing() {
    let (sandbox, [granted, other]) = (Sandbox::new(), [greeter(), greeter()]);
    let key = sandbox.write(
        "keys/team.pub",
        component("tests/fixtures/0.1/tenants/cosign.pub"),
    );
    let rule = |resource: &str, verb: &str, namespace: &str, selector: Option<&str>| json!([{"resources": [resource], "verbs": [verb], "namespaces": [namespace], "selector": selector}]);
    let ssh = |host: &str, user: &str, keys: &[&str]| json!({"hosts": [host], "users": [user], "keys": keys});
    let connect = json!({"pods": ["red"], "ssh": ssh("127.0.0.2", "worker", &[])});
    let terms = json!({
        "kubernetes": {"impersonate": {"user": "red"}},
        "grants": {"kubernetes": rule("pods", "list", "red", None), "http": [granted.url()], "connect": connect},
        "buckets": [{"prefix": "s3://b/red", "endpoint": granted.url()}],
        "aws": {"access_key_id": "a", "secret_access_key": "b"},
        "registries": [format!("{}/red", granted.address)],
        "trust": {"keys": [key]},
        "limits": {"memory": "64MiB", "max_nodes": 2},
    });
    let server = serve(sandbox, &json!({"tenants": {"red": terms}}));
    let red = server.writer("red");
    red.put(C, local_cluster(0)).ok();
    let before = red.get(C).ok().json();

    let plugin = repository("providers/components/local.wasm");
    for (key, value, cause) in [
        (
            "provider.grants.kubernetes",
            rule("pods", "delete", "red", None),
            "delete on `pods`",
        ),
        (
            "provider.grants.kubernetes",
            rule("secrets", "list", "red", None),
            "`secrets`",
        ),
        (
            "provider.grants.kubernetes",
            rule("pods", "list", "blue", None),
            "namespace `blue`",
        ),
        (
            "provider.grants.kubernetes",
            rule("pods", "list", "*", None),
            "namespace `*`",
        ),
        (
            "provider.grants.kubernetes",
            rule("pods", "list", "red", Some("")),
            "selector",
        ),
        ("provider.grants.http", json!([other.url()]), &other.url()),
        (
            "provider.grants.http",
            json!([{"url": granted.url(), "credentials": ["a"]}]),
            "credentials",
        ),
        ("provider.grants.connect.pods", json!(["blue"]), "`blue`"),
        ("provider.grants.connect.local", json!(true), "local nodes"),
        (
            "provider.grants.connect.ssh",
            ssh("127.0.0.0/8", "worker", &[]),
            "host 127.0.0.0/8",
        ),
        (
            "provider.grants.connect.ssh",
            ssh("127.0.0.2", "*", &[]),
            "user `*`",
        ),
        (
            "provider.grants.connect.ssh",
            ssh("127.0.0.2", "worker", &["a"]),
            "key `a`",
        ),
        (
            "credentials.a",
            json!({"env": "HOME", "hosts": ["127.0.0.1"]}),
            "only the operator",
        ),
        (
            "credentials.a",
            json!({"ssh_key": key, "hosts": ["127.0.0.2"]}),
            "only the operator",
        ),
        ("provider.plugin", json!(plugin), "is a file"),
        ("provider.plugin", json!("./local.wasm"), "is a file"),
        (
            "provider.plugin",
            json!(format!("oci://{}/redder/a:1", granted.address)),
            "none of the tenant's registries",
        ),
        (
            "provider.config.$file",
            json!("tenants.yaml"),
            "reads no file or variable",
        ),
        (
            "node_types.worker.config.$env",
            json!("HOME"),
            "reads no file or variable",
        ),
        ("trust.keys", json!(["other.pub"]), "Choose from: team.pub"),
        ("trust.keys", json!([key]), "not one of the tenant's keys"),
        ("limits.memory", json!("65MiB"), "64 MiB"),
        ("limits.max_nodes", json!(3), "is 2"),
        ("limits.compile_cpu_time", json!("1h"), "5m"),
    ] {
        red.put(C, with(key, value))
            .is(403)
            .says(&format!("{key}: "))
            .says(cause);
    }
    for key in [
        "kubernetes",
        "buckets",
        "folder",
        "quotas",
        "registries",
        "provider.kubeconfig",
    ] {
        red.put(C, with(key, json!({}))).is(400).says("unknown key");
    }
    for (key, value, cause) in [
        (
            "to",
            json!(server.sandbox.path("out")),
            "not inside the tenant's folder",
        ),
        ("to", json!("../blue"), "not inside the tenant's folder"),
        (
            "from",
            json!("~/a/../../blue"),
            "not inside the tenant's folder",
        ),
        ("to", json!("s3://b/redder"), "none of the tenant's buckets"),
        ("to", json!("s3://b/{node}"), "none of the tenant's buckets"),
        ("upload", json!("s3://b"), "Use a place in s3://b/red"),
        ("policy", json!({"plugin": plugin}), "is a file"),
        (
            "exclude",
            json!([{"$env": "HOME"}]),
            "reads no file or variable",
        ),
    ] {
        let mut job = json!({"from": "*:out", "to": "out"});
        job[key] = value;
        red.put(&format!("{C}/jobs/j"), job.clone())
            .is(403)
            .says(key)
            .says(cause);
        red.put(C, with("sync.j", job))
            .is(403)
            .says(key)
            .says(cause);
    }
    sync(&red, server.sandbox.path("keys").to_str().unwrap(), "keys").is(403);
    sync(&red, ".", "..").is(403);
    assert_eq!(red.get(C).ok().json(), before);
    assert_eq!(granted.connections() + other.connections(), 0);
}

#[test]
fn built_in_gets_only_what_the_operator_granted() {
    let server = Server::start("tenants: {red: {}}");
    let red = server.writer("red");
    red.put(C, local_cluster(1)).ok();
    let remedy = "the tenant's grants (and `provider.grants`, if set) need: connect: {local: true}";
    red.post(&format!("{C}/up"), json!({})).is(403).says(remedy);
    let (key, machine) = (server.sandbox.write("key", ""), greeter());
    let pool = json!({"hosts": ["127.0.0.1"], "port": machine.address.port(), "user": "worker", "key_file": key});
    nodes_of(&red, json!({"provider": {"plugin": "ssh", "config": pool}}))
        .is(403)
        .says("has no grant to connect");
    let pods = json!({"provider": {"plugin": "kubernetes", "config": {"namespace": "red"}}});
    nodes_of(&red, pods)
        .is(403)
        .says("has no grant to list pods");
    assert_eq!(machine.connections(), 0);
}

#[test]
fn what_a_config_narrows_stays_narrow() {
    let [first, second] = [greeter(), greeter()];
    let grants = json!({"http": [first.url(), second.url()], "connect": {"local": true}});
    let server = serve(
        Sandbox::new(),
        &json!({"tenants": {"red": {"grants": grants, "limits": {"max_nodes": 2}}}}),
    );
    let red = server.writer("red");
    upload_rogue(&red);
    let mut config = rogue(json!({"http": [{"url": first.url()}, {"url": second.url()}]}));
    assert_eq!(result(nodes_of(&red, config.clone()))["body"], "hello");
    config["provider"]["grants"] = json!({"http": [first.url()]});
    nodes_of(&red, config).is(403).says(&second.url());
    // Deleting the first cluster listed it once more.
    assert_eq!(
        [first.take_requests().len(), second.take_requests().len()],
        [3, 2]
    );

    for (limits, most) in [
        (json!({}), 2),
        (json!({"max_nodes": null}), 2),
        (json!({"max_nodes": 1}), 1),
    ] {
        red.put(C, with("limits", limits)).ok();
        red.post(&format!("{C}/up"), json!({"counts": {"worker": 3}}))
            .says(&format!("`limits.max_nodes` is {most}"));
    }
}

#[test]
fn what_the_operator_takes_back_is_gone_from_a_config_that_was_stored() {
    let vendor = greeter();
    let file =
        |grants: Value| json!({"tenants": {"red": {"grants": grants}, "blue": {"grants": grants}}});
    let server = serve(Sandbox::new(), &file(json!({"http": [vendor.url()]})));
    let clients = [
        ("red", Value::Null),
        ("blue", json!({"http": [vendor.url()]})),
    ]
    .map(|(tenant, grants)| {
        let (client, mut config) = (
            server.writer(tenant),
            rogue(json!({"http": [{"url": vendor.url()}]})),
        );
        config["provider"]["grants"] = grants;
        upload_rogue(&client);
        result(nodes_of(&client, config));
        client
    });
    server
        .sandbox
        .write("tenants.yaml", file(json!({})).to_string());
    server.operator().post("/v1/reload", json!({})).ok();
    for client in clients {
        client
            .get(&format!("{C}/nodes"))
            .is(403)
            .says("has no grant");
    }
    assert_eq!(vendor.take_requests().len(), 2);
}
