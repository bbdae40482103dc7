//! Builds a crate with cargo. Every Rust toolchain has the linker that makes a component.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use nodeferry_base::{Error, Result};
use serde_json::Value;

use super::{Tools, ask, attend};
use crate::output;

/// Preferred: its components import no WASI, so they are smaller and load sooner.
const BARE: &str = "wasm32-unknown-unknown";
const WASI: &str = "wasm32-wasip2";
const FETCHED_RUST: &str = "1.96.0";

pub(super) fn build(folder: &Path, tools: &Tools, component: &Path) -> Result<()> {
    let (mut cargo, target) = match own_target(folder) {
        Some(target) => (Command::new("cargo"), target),
        None => {
            let programs = fetched(tools)?.join("bin");
            let mut cargo = Command::new(programs.join("cargo"));
            cargo.env("RUSTC", programs.join("rustc"));
            (cargo, BARE)
        }
    };
    cargo.current_dir(folder).stdout(Stdio::piped());
    cargo.args([
        "rustc",
        "--lib",
        "--release",
        "--target",
        target,
        "--message-format=json-render-diagnostics",
    ]);
    hide_own_folders(&mut cargo, folder, target);
    if target == BARE {
        cargo.args([
            "--",
            "-Clinker=wasm-component-ld",
            "-Clink-arg=--wasi-adapter=none",
        ]);
    }
    let built = artifact(&attend(&mut cargo)?).ok_or_else(|| {
        Error::usage(
            "cargo made no .wasm file. Under [lib] in Cargo.toml, set `crate-type = [\"cdylib\"]`",
        )
    })?;
    fs::copy(&built, component)
        .map(drop)
        .map_err(|error| Error::io("copy", &built, error))
}

/// A component names each source file in which it can panic, and is meant to be handed to others.
fn hide_own_folders(cargo: &mut Command, folder: &Path, target: &str) {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    // The last that fits a path applies.
    let folders = [
        (variable("HOME"), "~"),
        (variable("CARGO_HOME"), "~/.cargo"),
        (folder.to_str().map(str::to_owned), "."),
    ];
    let flags = folders
        .into_iter()
        .filter_map(|(own, shown)| Some(format!("--remap-path-prefix={}={shown}", own?)));
    // Cargo takes its flags from the first of these that is set, and merges only those of its config.
    let encoded = variable("CARGO_ENCODED_RUSTFLAGS")
        .map(|flags| flags.split('\x1f').map(str::to_owned).collect());
    let given: Option<Vec<_>> = encoded.or_else(|| {
        Some(
            variable("RUSTFLAGS")?
                .split_whitespace()
                .map(str::to_owned)
                .collect(),
        )
    });
    match given {
        Some(given) => cargo.env(
            "CARGO_ENCODED_RUSTFLAGS",
            Vec::from_iter(given.into_iter().chain(flags)).join("\x1f"),
        ),
        None => cargo.arg("--config").arg(format!(
            "target.{target}.rustflags={}",
            Value::from_iter(flags)
        )),
    };
}

/// Asked in the plugin's folder, where a rust-toolchain.toml may choose the toolchain.
fn own_target(folder: &Path) -> Option<&'static str> {
    let sysroot = PathBuf::from(ask(Command::new("rustc")
        .args(["--print", "sysroot"])
        .current_dir(folder))?);
    [BARE, WASI]
        .into_iter()
        .find(|target| sysroot.join("lib/rustlib").join(target).is_dir())
}

fn fetched(tools: &Tools) -> Result<PathBuf> {
    let install = |folder: &Path| {
        if ask(Command::new("micromamba").arg("--version")).is_none() {
            return Err(Error::failure("there is no micromamba to fetch one with"));
        }
        output::note(format_args!(
            "No Rust on PATH has the target {BARE}. Fetching Rust {FETCHED_RUST} from conda-forge into {}, once.",
            folder.display()
        ));
        let mut micromamba = Command::new("micromamba");
        micromamba
            .args([
                "create",
                "-q",
                "-y",
                "--override-channels",
                "-c",
                "conda-forge",
                "-p",
            ])
            .arg(folder);
        micromamba.args([
            format!("rust={FETCHED_RUST}"),
            format!("rust-std-{BARE}={FETCHED_RUST}"),
        ]);
        attend(micromamba.stdout(io::stderr())).map(drop)
    };
    tools
        .provide(&format!("rust-{FETCHED_RUST}"), install)
        .map_err(|error| {
            Error::failure(format!(
                "no Rust on PATH can build for WebAssembly, and {error}\n\
             With rustup (https://rustup.rs), run: rustup target add {BARE}\n\
             Or install micromamba (https://mamba.readthedocs.io), and build again"
            ))
        })
}

/// The last is the crate's own: those that it depends on come first.
fn artifact(messages: &[u8]) -> Option<PathBuf> {
    let messages = messages
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Value>(line).ok());
    let files = messages
        .filter_map(|message| message["filenames"].as_array().cloned())
        .flatten();
    files
        .filter_map(|file| {
            file.as_str()
                .filter(|file| file.ends_with(".wasm"))
                .map(PathBuf::from)
        })
        .next_back()
}
