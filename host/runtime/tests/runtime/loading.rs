//! Refusals at load, and the cache of compiled code.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use nodeferry_runtime::ErrorKind::{InvalidConfig, Unloadable};
use nodeferry_runtime::{Error, Limits, Plugin, PluginSource, Policy, built_in_names};
use serde_json::{Value, json};

use crate::rig::{RUNTIME, Rig, assert_fails, fixture, plugin, runtime};

async fn load(bytes: &[u8]) -> Result<Plugin, Error> {
    let file = tempfile::NamedTempFile::with_suffix("-plugin.wasm").unwrap();
    fs::write(&file, bytes).unwrap();
    RUNTIME
        .load(
            &PluginSource::File(file.path().to_owned()),
            &Limits::default(),
        )
        .await
}

/// The smallest plugin with one name changed throughout, as if built against another contract.
fn renamed(from: &str, to: &str) -> Vec<u8> {
    let mut bytes = fs::read(fixture("rogue-wasi")).unwrap();
    while let Some(start) = bytes
        .windows(from.len())
        .position(|window| window == from.as_bytes())
    {
        bytes[start..start + from.len()].copy_from_slice(to.as_bytes());
    }
    bytes
}

#[tokio::test]
async fn every_built_in_loads_under_its_own_name() {
    assert!(built_in_names().any(|name| name == "kubernetes"));
    for name in built_in_names() {
        assert_eq!(plugin(name).await.name(), name);
    }
}

#[tokio::test]
async fn a_file_that_is_no_plugin_is_refused_for_what_it_is() {
    for (bytes, cause) in [
        (Vec::new(), "is not a WebAssembly component"),
        (b"#!/bin/sh\n".to_vec(), "is not a WebAssembly component"),
        (b"\0asm\x01\0\0\0".to_vec(), "is a core WebAssembly module"),
        (
            fs::read(fixture("rogue-policy")).unwrap()[..5000].to_vec(),
            "is damaged",
        ),
        (
            fs::read(fixture("other-world")).unwrap(),
            "another world: it exports `greet`",
        ),
        (
            renamed("@0.1.0", "@0.9.0"),
            "version `0.9.0` of the plugin contract",
        ),
        (
            renamed("launch-category", "lunch-category1"),
            "does not fit this nodeferry's plugin contract",
        ),
        (renamed("wasi:cli", "wasi:gui"), "wasi:gui/environment"),
    ] {
        assert_fails(load(&bytes).await, Unloadable, &["-plugin.wasm", cause]);
    }
}

#[tokio::test]
async fn a_source_that_cannot_be_read_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    fs::File::create(folder.path().join("huge.wasm"))
        .unwrap()
        .set_len(65 << 20)
        .unwrap();
    for (text, cause) in [
        ("kubernets", "kubernetes, "),
        ("absent.wasm", "No such file"),
        ("./", "not a file"),
        ("huge.wasm", "limit of 64 MiB"),
    ] {
        assert_fails(
            RUNTIME
                .load(
                    &PluginSource::parse(text, folder.path()),
                    &Limits::default(),
                )
                .await,
            Unloadable,
            &[cause],
        );
    }
}

#[tokio::test]
async fn a_plugin_is_refused_in_the_other_role() {
    assert_fails(
        Policy::new(plugin("local").await, Value::Null, Limits::default()),
        Unloadable,
        &["is a node provider"],
    );
    assert_fails(
        Rig::default()
            .configure(plugin("rogue-policy").await, Value::Null)
            .await,
        Unloadable,
        &["is a sync policy"],
    );
}

#[tokio::test]
async fn a_bad_config_is_refused_before_any_use() {
    for (name, config, cause) in [
        (
            "kubernetes",
            json!({"namespce": "a"}),
            "did you mean `namespace`?",
        ),
        ("kubernetes", json!({"manage": "perhaps"}), "config.manage"),
        (
            "kubernetes",
            json!({"selector": "a in (b"}),
            "is not a label selector",
        ),
        ("local", json!({"command": []}), "no key is allowed here"),
    ] {
        assert_fails(
            Rig::default().configure(plugin(name).await, config).await,
            InvalidConfig,
            &[name, cause],
        );
    }
}

#[tokio::test]
async fn a_file_is_read_afresh_at_each_load() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for name in ["rogue-policy", "rogue-wasi"] {
        fs::copy(fixture(name), &file).unwrap();
        let loaded = RUNTIME
            .load(
                &PluginSource::File(file.path().to_owned()),
                &Limits::default(),
            )
            .await
            .unwrap();
        assert_eq!(
            (loaded.name(), loaded.digest()),
            (name, plugin(name).await.digest())
        );
    }
}

/// As a new process would. The fixture is compiled and cached before it is found to be no plugin.
async fn compile_with(cache: &Path) {
    assert_fails(
        runtime(cache)
            .load(
                &PluginSource::File(fixture("other-world")),
                &Limits::default(),
            )
            .await,
        Unloadable,
        &["another world"],
    );
}

#[tokio::test]
async fn a_cache_entry_is_reused_only_while_it_is_whole_and_private() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path().join("cache");
    compile_with(&cache).await;
    let entry = fs::read_dir(&cache)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    assert_eq!(
        [&cache, &entry].map(|path| fs::metadata(path).unwrap().mode() & 0o777),
        [0o700, 0o600]
    );

    let is_replaced_after = async |spoil: &dyn Fn()| {
        spoil();
        let before = fs::File::open(&entry).unwrap();
        compile_with(&cache).await;
        before.metadata().unwrap().nlink() == 0
    };
    let flip_a_bit = || {
        let mut bytes = fs::read(&entry).unwrap();
        bytes[4200] ^= 1;
        fs::write(&entry, bytes).unwrap();
    };
    assert!(!is_replaced_after(&|| {}).await);
    assert!(is_replaced_after(&flip_a_bit).await);
    assert!(is_replaced_after(&|| fs::write(&entry, "").unwrap()).await);
    assert!(
        is_replaced_after(&|| fs::set_permissions(&entry, Permissions::from_mode(0o666)).unwrap())
            .await
    );
}

#[tokio::test]
async fn a_cache_that_cannot_be_written_breaks_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    compile_with(&file.path().join("cache")).await;
}
