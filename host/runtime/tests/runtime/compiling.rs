//! Compiling is bounded, and what goes wrong with it fails only that load.

use std::fs;

use nodeferry_runtime::ErrorKind::{Other, OverLimit, OverQuota, Unloadable};
use nodeferry_runtime::{
    Compiler, Error, Limits, Plugin, PluginSource, Runtime, Share, ShareLimits,
};
use serde_json::{Value, from_value, json};

use crate::rig::{RUNTIME, assert_fails, plugin, runtime};

fn number(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn section(id: u8, contents: &[u8]) -> Vec<u8> {
    [&[id], &*number(contents.len()), contents].concat()
}

/// A component that holds one core module with these sections.
fn component(sections: &[Vec<u8>]) -> Vec<u8> {
    let module = [&b"\0asm\x01\0\0\0"[..], &sections.concat()].concat();
    [&b"\0asm\x0d\0\x01\0"[..], &section(1, &module)].concat()
}

/// Valid, and slow to compile: each function is nothing but loops.
fn laborious(functions: usize, loops: usize) -> Vec<u8> {
    let body = [vec![0], [0x03, 0x40, 0x0b].repeat(loops), vec![0x0b]].concat();
    let list = |item: Vec<u8>| [number(functions), item.repeat(functions)].concat();
    let code = list([number(body.len()), body].concat());
    component(&[
        section(1, &[1, 0x60, 0, 0]),
        section(3, &list(vec![0])),
        section(10, &code),
    ])
}

async fn load(runtime: &Runtime, bytes: Vec<u8>, limits: Value) -> Result<Plugin, Error> {
    runtime
        .load_bytes(
            &PluginSource::File("made.wasm".into()),
            bytes,
            &from_value(limits).unwrap(),
        )
        .await
}

#[tokio::test]
async fn compiling_stops_at_each_limit_and_leaves_nothing_behind() {
    let cache = tempfile::tempdir().unwrap();
    let runtime = runtime(cache.path());
    for (bytes, limits, cause) in [
        (
            laborious(5000, 1000),
            json!({"compile_cpu_time": "1s"}),
            "1s of CPU time",
        ),
        (
            laborious(5000, 1000),
            json!({"compile_wall_time": "100ms"}),
            "100ms",
        ),
        (
            laborious(1, 1_000_000),
            json!({"compile_memory": "64MiB"}),
            "64 MiB of memory",
        ),
    ] {
        let key = format!(
            "limits.{}",
            limits.as_object().unwrap().keys().next().unwrap()
        );
        assert_fails(
            load(&runtime, bytes, limits).await,
            OverLimit,
            &["made.wasm", cause, &key],
        );
    }
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);

    // Within the same limits, a small one is compiled, and only then found to be no plugin.
    let limits = json!({"compile_cpu_time": "1s", "compile_memory": "64MiB"});
    assert_fails(
        load(&runtime, laborious(2, 2), limits).await,
        Unloadable,
        &["another world"],
    );
}

#[tokio::test]
async fn a_built_in_is_compiled_under_the_same_limits() {
    let cache = tempfile::tempdir().unwrap();
    let limits = Limits {
        compile_memory: 1,
        ..Limits::default()
    };
    let outcome = runtime(cache.path())
        .load(&PluginSource::BuiltIn("live".into()), &limits)
        .await;
    assert_fails(
        outcome,
        OverLimit,
        &["plugin live", "limits.compile_memory"],
    );
}

#[tokio::test]
async fn features_that_no_guest_needs_are_refused() {
    for (module, cause) in [
        (section(5, &[1, 0x01, 1, 1]), "another world"),
        (section(5, &[1, 0x03, 1, 1]), "threads must be enabled"),
        (section(5, &[1, 0x05, 1, 1]), "memory64 must be enabled"),
        (section(1, &[1, 0x5f, 0]), "gc feature"),
    ] {
        assert_fails(
            load(&RUNTIME, component(&[module]), json!({})).await,
            Unloadable,
            &[cause],
        );
    }
}

#[tokio::test]
async fn output_of_a_compiler_that_fails_is_neither_run_nor_kept() {
    let real = env!("CARGO_BIN_EXE_nodeferry-compiler");
    for (program, script, kind, cause) in [
        (
            "/bin/sh",
            r#""$0"; printf '\033[2J' >&2; exit 9"#,
            Other,
            "exit status: 9. \\u{1b}[2J",
        ),
        ("/bin/sh", r#""$0"; kill -9 $$"#, Other, "SIGKILL"),
        (
            "/bin/sh",
            "echo not code",
            Unloadable,
            "does not fit the sandbox",
        ),
        (
            "/bin/sh",
            "exec /bin/cat /dev/zero",
            OverLimit,
            "limit of 256 MiB",
        ),
        ("/absent", "", Other, "cannot run /absent"),
    ] {
        let cache = tempfile::tempdir().unwrap();
        let compiler = Compiler::new(program, ["-c", script, real]);
        let runtime = Runtime::new(Some(cache.path().to_owned()), compiler).unwrap();
        assert_fails(
            load(&runtime, laborious(1, 1), json!({})).await,
            kind,
            &[cause],
        );
        assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0, "{script}");
    }
}

#[tokio::test]
async fn compiled_code_is_charged_once_and_only_while_it_is_in_use() {
    let limits = ShareLimits {
        cores: 1.0,
        memory: 1 << 30,
        calls: 1,
        nodes: 0,
    };
    let share = Share::new(limits, |_| {});
    let tenant = RUNTIME.clone().sharing(share.clone());
    // Someone else has compiled them, which spares this tenant the compiler and not the charge.
    let (large, small) = (plugin("rogue-provider").await, plugin("rogue-policy").await);
    let load = async |plugin: &Plugin| tenant.load(plugin.source(), &Limits::default()).await;

    let first = load(&large).await.unwrap();
    assert!(share.code.used() > 200_000);
    share.set_limits(ShareLimits {
        memory: share.code.used(),
        ..limits
    });
    let second = load(&large).await.unwrap();
    load(&plugin("live").await).await.unwrap();
    assert_fails(
        load(&small).await,
        OverQuota("plugin_memory"),
        &["compiled code"],
    );
    drop((first, second));
    assert_eq!(share.code.used(), 0);
    load(&small).await.unwrap();
}
