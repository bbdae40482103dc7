//! Builds a Python module with componentize-py, which packs an interpreter with it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use nodeferry_base::{Error, Result};

use super::{Tools, ask, attend};
use crate::commands::plugin::Kind;
use crate::output;

const TOOL: &str = "componentize-py";
/// The names in the bindings, which the SDK relies on, change between series.
const SERIES: &str = "0.25";

/// The module is named after the kind.
pub(super) fn kind_in(folder: &Path) -> Option<Kind> {
    [Kind::Provider, Kind::Policy]
        .into_iter()
        .find(|kind| folder.join(kind.name()).with_extension("py").is_file())
}

pub(super) fn build(folder: &Path, kind: Kind, tools: &Tools, component: &Path) -> Result<()> {
    if !folder.join("sdk/wit").is_dir() {
        return Err(Error::usage(format!(
            "{} has no sdk/wit. Copy sdk/ from a folder that `nodeferry plugin new --lang python` made",
            folder.display()
        )));
    }
    let world = match kind {
        Kind::Provider => "node-provider",
        Kind::Policy if judges_checkpoints(folder) => "checkpoint-policy",
        Kind::Policy => "sync-policy",
    };
    let mut tool = Command::new(tool(tools)?);
    tool.current_dir(folder).stdout(io::stderr());
    tool.args([
        "--quiet",
        "--wit-path",
        "sdk/wit",
        "--world",
        world,
        "componentize",
        kind.name(),
    ]);
    tool.args(["--python-path", ".", "--python-path", "sdk", "--output"])
        .arg(component);
    output::note(format_args!("Building {}.py with {TOOL}.", kind.name()));
    attend(&mut tool).map(drop)
}

/// Whether policy.py defines the name that the tool takes for that export.
fn judges_checkpoints(folder: &Path) -> bool {
    let source = std::fs::read_to_string(folder.join("policy.py")).unwrap_or_default();
    source
        .lines()
        .any(|line| !line.starts_with([' ', '#']) && line.contains("Checkpoints ="))
}

fn tool(tools: &Tools) -> Result<PathBuf> {
    let version = ask(Command::new(TOOL).arg("--version"));
    if version.is_some_and(|version| version.starts_with(&format!("{TOOL} {SERIES}."))) {
        return Ok(TOOL.into());
    }
    let package = format!("{TOOL}=={SERIES}.*");
    let install = |folder: &Path| {
        attend(
            Command::new("python3")
                .args(["-m", "venv"])
                .arg(folder)
                .stdout(io::stderr()),
        )?;
        output::note(format_args!(
            "Fetching {TOOL} {SERIES} from PyPI into {}, once.",
            folder.display()
        ));
        let mut pip = Command::new(folder.join("bin/pip"));
        pip.args([
            "install",
            "--quiet",
            "--disable-pip-version-check",
            &package,
        ]);
        attend(pip.stdout(io::stderr())).map(drop)
    };
    let folder = tools.provide(&format!("{TOOL}-{SERIES}"), install).map_err(|error| {
        Error::failure(format!(
            "{TOOL} {SERIES} is not on PATH, and cannot be fetched: {error}\nTo get it, run: pip install '{package}'"
        ))
    })?;
    Ok(folder.join("bin").join(TOOL))
}
