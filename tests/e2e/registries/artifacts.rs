//! What is pushed, what is accepted, and the places where an `oci://` name may stand.

use super::*;
use crate::harness::wait_until;

const WASM_CONFIG: &str = "--config config.json:application/vnd.wasm.config.v0+json";

#[test]
#[ignore = "needs docker-registry and oras"]
fn oras_reads_what_is_pushed() {
    let (registry, author) = (Registry::start(), user());
    let name = registry.name("team/mine:1");
    author.write("built.wasm", component("local"));
    let pinned = push(&author, "built.wasm", &name);
    assert_eq!(
        pinned,
        format!(
            "{name}@{}",
            oras(&author, &format!("resolve {name}")).text().trim()
        )
    );
    assert_eq!(
        push(&author, "built.wasm", &name),
        pinned,
        "a second push must keep the signatures"
    );
    assert_eq!(
        digest_in(&push(&author, &pinned, &registry.name("copy:1"))),
        digest_in(&pinned)
    );

    oras(&author, &format!("pull {name}"));
    assert!(fs::read(author.path("local.wasm")).unwrap() == component("local"));
    let manifest = oras(&author, &format!("manifest fetch {name}")).json();
    assert_eq!(
        manifest["config"]["mediaType"],
        "application/vnd.wasm.config.v0+json"
    );
    assert_eq!(manifest["layers"][0]["mediaType"], "application/wasm");
    let config = oras(&author, &format!("manifest fetch-config {name}")).json();
    assert_eq!(
        (&config["architecture"], &config["os"]),
        (&json!("wasm"), &json!("wasip2"))
    );
    assert_eq!(config["layerDigests"], json!([digest(&component("local"))]));
    assert!(
        config["component"]["exports"]
            .to_string()
            .contains("nodeferry:plugin/provider@"),
        "{config}"
    );
    assert!(
        config["component"]["imports"]
            .to_string()
            .contains("nodeferry:plugin/local-nodes@"),
        "{config}"
    );
}

#[test]
#[ignore = "needs docker-registry and oras"]
fn what_oras_pushes_runs_with_only_the_grants_that_are_written() {
    let (registry, user) = (Registry::start(), user());
    let name = registry.name("mine:1");
    user.write("built.wasm", component("local"));
    user.write("config.json", r#"{"architecture": "wasm", "os": "wasip2"}"#);
    oras(
        &user,
        &format!("push {name} {WASM_CONFIG} built.wasm:application/wasm"),
    );

    let mut ungranted = config(&name);
    ungranted["provider"]
        .as_object_mut()
        .unwrap()
        .remove("grants");
    nodes(&user, &ungranted)
        .exits(1)
        .says(&name)
        .says("connect: {local: true}");
    nodes(&user, &config(&name)).ok();
    user.run(&["up"]).ok();
    assert_eq!(user.node_ids().len(), 1);
    user.run(&["plugin", "pull", &name, "-o", "pulled.wasm"])
        .ok();
    assert!(fs::read(user.path("pulled.wasm")).unwrap() == component("local"));
}

#[test]
#[ignore = "needs docker-registry and oras"]
fn what_is_no_plugin_is_neither_pushed_nor_pulled() {
    let (registry, user) = (Registry::start(), user());
    let name = registry.name("mine:1");
    user.write("notes.txt", "words");
    user.write("config.json", "{}");
    user.run(&["plugin", "push", "notes.txt", &name])
        .exits(2)
        .says("not a WebAssembly component");
    user.run(&[
        "plugin",
        "push",
        "local",
        &format!("{name}@{}", digest(b"")),
    ])
    .exits(2)
    .says("only a tag");
    pull(&user, &name)
        .exits(1)
        .says(&name)
        .says("does not have it");
    nodes(&user, &config("oci://mine:1"))
        .exits(2)
        .says("nodeferry.yaml")
        .says("lacks a registry");
    fs::remove_file(user.path("nodeferry.yaml")).unwrap();

    for (contents, cause) in [
        ("notes.txt".to_owned(), "not a Wasm artifact"),
        (
            format!("{WASM_CONFIG} notes.txt:application/wasm"),
            "not a WebAssembly component",
        ),
    ] {
        oras(&user, &format!("push {name} {contents}"));
        pull(&user, &name).exits(2).says(&name).says(cause);
    }
}

#[test]
#[ignore = "needs docker-registry"]
fn artifact_that_was_changed_in_the_registry_is_refused() {
    let registry = Registry::start();
    let name = registry.name("mine:1");
    let pinned = push(&user(), "local", &name);
    let (manifest, layer) = (
        registry.file(digest_in(&pinned)),
        registry.file(&digest(&component("local"))),
    );
    let reworded = fs::read_to_string(&manifest)
        .unwrap()
        .replace("local.wasm", "focal.wasm")
        .into_bytes();
    let mut flipped = component("local");
    flipped[1000] ^= 1;
    let longer = [component("local"), vec![0; 1 << 20]].concat();
    for (file, changed) in [(&manifest, reworded), (&layer, flipped), (&layer, longer)] {
        let original = fs::read(file).unwrap();
        fs::write(file, changed).unwrap();
        for name in [&name, &pinned] {
            let user = user();
            nodes(&user, &config(name))
                .exits(1)
                .says("does not match its digest");
            assert_eq!(cached(&user, "blob"), Vec::<PathBuf>::new());
        }
        fs::write(file, original).unwrap();
    }
    nodes(&user(), &config(&pinned)).ok();
}

#[test]
#[ignore = "needs docker-registry"]
fn reload_follows_a_moved_tag_and_rollback_needs_no_registry() {
    let (mut registry, author, user) = (Registry::start(), user(), user());
    let (provider, policy) = (registry.name("provider:1"), registry.name("policy:1"));
    push(&author, "local", &provider);
    push(&author, "periodic", &policy);
    let mut config = config(&provider);
    config["sync"] =
        json!({"job": {"from": "*:out", "to": "./results", "policy": {"plugin": policy}}});
    nodes(&user, &config).ok();
    user.run(&["up"]).ok();
    let _watch = user.command(&["watch"]).start();
    wait_until("the watch answers", || {
        user.run(&["reload"]).code == Some(0)
    });

    push(&author, "live", &policy);
    let swaps = user.run(&["reload", "--json"]).ok().json();
    assert_eq!(
        (&swaps[0]["outcome"], &swaps[0]["digest"]),
        (&json!("swapped"), &json!(digest(&component("live"))))
    );
    registry.stop();
    let swaps = user.run(&["plugin", "rollback", "--json"]).ok().json();
    assert_eq!(
        (&swaps[0]["plugin"], &swaps[0]["digest"]),
        (&json!(policy), &json!(digest(&component("periodic"))))
    );
}

#[test]
#[ignore = "needs docker-registry"]
fn policy_on_the_command_line_comes_from_a_registry() {
    let (registry, user) = (Registry::start(), user());
    let policy = push(&user, "live", &registry.name("policy:1"));
    nodes(&user, &config("local")).ok();
    user.run(&["up"]).ok();
    let home = user.node_home(&user.node_ids()[0]);
    fs::create_dir(home.join("out")).unwrap();
    fs::write(home.join("out/log"), "line").unwrap();
    let _watch = user
        .command(&["sync", "*:out", "./results", "--watch", "--policy", &policy])
        .start();
    wait_until("the file has arrived", || user.path("results/log").exists());
    assert_eq!(cached(&user, "blob").len(), 2);
}
