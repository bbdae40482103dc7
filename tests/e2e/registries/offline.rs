//! When the registry is asked, and what happens without it.

use super::*;

/// Stands in for ten minutes' wait.
pub(super) fn expire_tag(user: &Sandbox) {
    let [path] = &cached(user, "tag")[..] else {
        panic!("there is not exactly one tag")
    };
    let mut tag: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    tag["expires"] = json!(tag["expires"].as_u64().unwrap() - 600);
    fs::write(path, tag.to_string()).unwrap();
}

#[track_caller]
fn assert_quiet(output: Output) {
    assert_eq!(output.ok().stderr, "");
}

#[test]
#[ignore = "needs docker-registry"]
fn cache_stands_in_for_a_registry_that_is_down() {
    let (mut registry, user) = (Registry::start(), user());
    let name = registry.name("mine:1");
    let pinned = push(&user, "local", &name);
    assert_eq!(pull(&user, &name).ok().json()["reference"], pinned);
    registry.stop();

    assert_quiet(nodes(&user, &config(&name)));
    expire_tag(&user);
    assert_quiet(nodes(&user, &config(&pinned)));
    nodes(&user, &config(&name))
        .ok()
        .says("warning: ")
        .says("cannot reach")
        .says(digest_in(&pinned));
    assert_quiet(nodes(&user, &config(&name)));
    pull(&user, &name).exits(1).says("cannot reach");
    nodes(&user, &config(&registry.name("mine:2")))
        .exits(1)
        .says("cannot reach");
}

#[test]
#[ignore = "needs docker-registry"]
fn damaged_cache_entry_is_fetched_again_and_never_used() {
    let (mut registry, user) = (Registry::start(), user());
    let config = config(&push(&user, "local", &registry.name("mine:1")));
    nodes(&user, &config).ok();
    let blobs = cached(&user, "blob");
    assert_eq!(blobs.len(), 2);
    for blob in blobs {
        let whole = fs::read(&blob).unwrap();
        flip_last_bit(&blob);
        registry.stop();
        nodes(&user, &config).exits(1).says("cannot reach");
        registry.restart();
        assert_quiet(nodes(&user, &config));
        assert!(fs::read(&blob).unwrap() == whole);
    }
}

#[test]
#[ignore = "needs docker-registry"]
fn moved_tag_is_followed_once_it_expires_or_is_pulled_and_a_pin_never_moves() {
    let (registry, author, user) = (Registry::start(), user(), user());
    let name = registry.name("mine:1");
    let pinned = push(&author, "local", &name);
    nodes(&user, &config(&name)).ok();

    push(&author, "periodic", &name);
    nodes(&user, &config(&name)).ok();
    expire_tag(&user);
    nodes(&user, &config(&name))
        .exits(2)
        .says("is a sync policy");
    nodes(&author, &config(&pinned)).ok();

    push(&author, "local", &name);
    pull(&user, &name).ok();
    nodes(&user, &config(&name)).ok();

    // A registry that has withdrawn it is not an outage.
    fs::remove_file(registry.file(digest_in(&pinned))).unwrap();
    expire_tag(&user);
    nodes(&user, &config(&name))
        .exits(1)
        .says("does not have it");
}

#[test]
#[ignore = "needs docker-registry"]
fn cache_that_cannot_be_written_breaks_nothing() {
    let (registry, user) = (Registry::start(), user());
    let name = registry.name("mine:1");
    user.write("cache/nodeferry/registry-v1", "not a folder");
    push(&user, "local", &name);
    nodes(&user, &config(&name)).ok();
}
