//! Plugins in a real registry, with oras and cosign as peers.

mod access;
mod artifacts;
mod faults;
mod gateway;
mod offline;
mod signatures;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nodeferry_runtime::digest;
use serde_json::{Value, json};

use crate::harness::{Output, Registry, Run, Sandbox, repository};

fn component(name: &str) -> Vec<u8> {
    let folder = repository("providers/components");
    fs::read(folder.join(format!("{name}.wasm"))).unwrap()
}

/// Someone who has fetched nothing yet, but shares the other tests' compiled code.
fn user() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.set("XDG_CACHE_HOME", sandbox.path("cache"));
    let compiled = Sandbox::cache().join("nodeferry/plugins");
    for folder in [&compiled, &sandbox.path("cache/nodeferry")] {
        fs::create_dir_all(folder).unwrap();
    }
    symlink(compiled, sandbox.path("cache/nodeferry/plugins")).unwrap();
    sandbox
}

/// The files of one kind in a user's offline cache.
fn cached(user: &Sandbox, kind: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(user.path("cache/nodeferry/registry-v1")).unwrap();
    entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().unwrap() == kind)
        .collect()
}

/// Returns the pinned name.
#[track_caller]
fn push(user: &Sandbox, plugin: &str, name: &str) -> String {
    user.run(&["plugin", "push", plugin, name])
        .ok()
        .text()
        .trim()
        .to_owned()
}

fn pull(user: &Sandbox, name: &str) -> Output {
    user.run(&["plugin", "pull", name, "--json"])
}

fn digest_in(pinned: &str) -> &str {
    pinned.split_once('@').unwrap().1
}

/// A config whose provider is a copy of `local`.
fn config(name: &str) -> Value {
    let provider = json!({"plugin": name, "grants": {"connect": {"local": true}}});
    json!({"cluster": "test", "provider": provider, "node_types": {"worker": {}}})
}

fn nodes(user: &Sandbox, config: &Value) -> Output {
    user.write("nodeferry.yaml", config.to_string());
    user.run(&["nodes", "--json"])
}

/// `arguments` are split at spaces, and an `oci://` is dropped.
#[track_caller]
fn oras(user: &Sandbox, arguments: &str) -> Output {
    Registry::client(user, "oras")
        .args(arguments.replace("oci://", "").split(' '))
        .arg("--plain-http")
        .run()
        .ok()
}

fn flip_last_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
}
