mod settings;
mod yaml;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::config::Selection;

use self::settings::{Manifest, Mode, Settings};
use crate::output;
use crate::session::{Session, refuse};

/// Print the RayCluster or AppWrapper for a file of CodeFlare's settings
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nodeferry manifest cluster.yaml --offline -o raycluster.yaml
  nodeferry manifest cluster.yaml --apply")]
pub(crate) struct Args {
    /// The fields of a ClusterConfiguration, as YAML
    #[arg(value_name = "FILE")]
    settings: PathBuf,
    /// Write the YAML to this file
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Ask no cluster: `local_queue` goes unchecked, and no default queue is found
    #[arg(long)]
    offline: bool,
    /// Create the objects, or update those that it made before
    #[arg(long, conflicts_with = "offline")]
    apply: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let mode = match (args.offline, args.apply) {
        (true, _) => Mode::Offline,
        (_, true) => Mode::Apply,
        _ => Mode::Online,
    };
    let Selection {
        namespace,
        selector,
    } = session.selection();
    refuse(
        selector
            .map(|_| "-l")
            .or(session.names_file().then_some("-f")),
        "FILE alone describes the cluster",
    )?;
    let settings = Settings::read(session.host()?, &args.settings, namespace.as_deref()).await?;
    let named = args.output.map(|path| session.environment.path(&path));
    named
        .iter()
        .try_for_each(|file| refuse_source(file, &settings))?;
    let Manifest {
        objects,
        default_file,
    } = settings.manifest(mode).await?;

    let file = named.or(default_file);
    let text = yaml::documents(&objects);
    if let Some(file) = &file {
        refuse_source(file, &settings)?;
        let written = file
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(file, &text));
        written.map_err(|error| Error::io("write", file, error))?;
        output::note(format_args!("Wrote {}.", file.display()));
    }
    if session.json {
        output::json(&objects)?;
    } else if args.apply {
        // The plugin tells of the template's other objects, since it may have left one alone.
        if let Some(object) = objects.last() {
            let [kind, namespace, name] =
                ["/kind", "/metadata/namespace", "/metadata/name"].map(|part| {
                    object
                        .pointer(part)
                        .and_then(|text| text.as_str())
                        .unwrap_or_default()
                });
            output::line(format_args!("applied {kind} {namespace}/{name}"))?;
        }
    } else if file.is_none() {
        text.lines().try_for_each(output::line)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn refuse_source(file: &Path, settings: &Settings) -> Result<()> {
    let Ok(real) = file.canonicalize() else {
        return Ok(());
    };
    if settings
        .sources()
        .iter()
        .any(|source| source.canonicalize().is_ok_and(|source| source == real))
    {
        return Err(Error::usage(format!(
            "{} is an input, and would be lost. Pass another -o",
            file.display()
        )));
    }
    Ok(())
}
