//! Builds the agent as a static program, for this crate to embed.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=NODEFERRY_AGENT");
    let agent = match env::var_os("NODEFERRY_AGENT") {
        Some(prebuilt) => {
            println!("cargo::rerun-if-changed={}", prebuilt.display());
            PathBuf::from(prebuilt)
        }
        None => build_agent()?,
    };
    let program = std::fs::read(&agent)
        .map_err(|error| format!("cannot read the agent at {}: {error}", agent.display()))?;
    println!(
        "cargo::rustc-env=NODEFERRY_AGENT_DIGEST={}",
        blake3::hash(&program)
    );
    // Its own copy, since builds of other profiles overwrite the nested build's output.
    std::fs::write(Path::new(&env::var("OUT_DIR")?).join("agent"), program)?;
    Ok(())
}

fn build_agent() -> Result<PathBuf, Box<dyn Error>> {
    for source in [
        "../agent",
        "../base/src",
        "../sync/src",
        "../sync/Cargo.toml",
    ] {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = env::var("TARGET")?;
    // OUT_DIR is TARGET_DIR/PROFILE/build/PACKAGE/out. Every profile shares one nested folder.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let folder = out.ancestors().nth(4).unwrap_or(&out).join("agent-build");

    let mut cargo = Command::new(env::var("CARGO")?);
    // These describe this script's own run. Build scripts that saw them change would run again.
    let own = [
        "CARGO_CFG_",
        "CARGO_MANIFEST_",
        "CARGO_PKG_",
        "DEBUG",
        "OPT_LEVEL",
        "OUT_DIR",
        "PROFILE",
    ];
    for (name, _) in env::vars_os() {
        if own
            .iter()
            .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        {
            cargo.env_remove(name);
        }
    }
    let status = cargo
        .args([
            "build",
            "--package",
            "nodeferry-agent",
            "--profile",
            "agent",
            "--target",
            &target,
        ])
        .arg("--target-dir")
        .arg(&folder)
        // Cargo ignores RUSTFLAGS here, because the outer build has set this variable.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env(
            "CARGO_PROFILE_AGENT_INCREMENTAL",
            (env::var("PROFILE")? == "debug").to_string(),
        )
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(
            "the agent did not build; to embed a prebuilt one, set NODEFERRY_AGENT to its path"
                .into(),
        );
    }
    Ok(folder.join(target).join("agent/nodeferry-agent"))
}
