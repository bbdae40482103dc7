use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::artifact::{self, Artifact};
use nodeferry_registry::Reference;
use nodeferry_runtime::PluginSource;
use serde_json::json;

use crate::output;
use crate::session::Session;

/// Publish a plugin in a registry, and print the name that pins it
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  nodeferry plugin push ./mine.wasm oci://registry.example/team/mine:1.0"
)]
pub(super) struct PushArgs {
    /// A .wasm file, a built-in's name, or an oci:// name to copy from
    plugin: String,
    /// oci://REGISTRY/NAME:TAG
    destination: String,
}

/// Fetch and check a plugin now, keep it for use offline, and print the name that pins it
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry plugin pull oci://registry.example/team/mine:1.0\n  \
                        nodeferry plugin pull oci://registry.example/team/mine:1.0 -o mine.wasm"
)]
pub(super) struct PullArgs {
    /// oci://REGISTRY/NAME:TAG, or with @sha256:DIGEST
    source: String,
    /// Also write the component to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(super) async fn push(args: PushArgs, session: &Session) -> Result<ExitCode> {
    let source = PluginSource::typed(&args.plugin, &session.environment);
    let destination = args.destination.parse()?;
    let pushed =
        artifact::push(&*session.host()?, &source, &destination, &session.config()?).await?;
    report(&pushed, session)?;
    output::note(format_args!(
        "To sign it, with a key from `cosign generate-key-pair`:\n{}",
        pushed.reference.signing_command()
    ));
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn pull(args: PullArgs, session: &Session) -> Result<ExitCode> {
    let source: Reference = args.source.parse()?;
    let pulled = artifact::pull(&*session.host()?, &source, &session.config()?).await?;
    if let Some(path) = args.output.map(|path| session.environment.path(&path)) {
        replace(&path, &pulled.component).map_err(|error| Error::io("write", &path, error))?;
    }
    report(&pulled, session)?;
    Ok(ExitCode::SUCCESS)
}

/// By a rename, since a running watch may be reading the file.
fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut file = tempfile::Builder::new()
        .permissions(readable)
        .tempfile_in(path.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

fn report(
    Artifact {
        reference, plugin, ..
    }: &Artifact,
    session: &Session,
) -> Result<()> {
    if !session.json {
        return output::line(reference);
    }
    output::json(&json!({
        "reference": reference.to_string(),
        "digest": reference.digest(),
        "component_digest": plugin.digest(),
        "name": plugin.name(),
        "version": plugin.description().version,
    }))
}
