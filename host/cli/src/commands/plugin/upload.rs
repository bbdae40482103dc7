//! Puts plugins on a server, and chooses which version of one is in force.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::config::document::read_text;
use nodeferry_registry::Upload;
use nodeferry_runtime::PluginSource;
use nodeferry_server::client::{Activation, Client};
use serde_json::json;

use crate::commands::reload::describe;
use crate::output;
use crate::session::Session;

/// Send a plugin to the server, where a config names it as uploaded:NAME, and print its digest
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry plugin upload ./plugin.wasm mine\n  \
                        nodeferry plugin upload ./plugin.wasm mine --signature plugin.sig"
)]
pub(super) struct UploadArgs {
    /// A .wasm file, or a built-in's name
    plugin: String,
    /// A new name is in force at once. A new version of one waits for `plugin activate`
    name: String,
    /// What `cosign sign-blob` printed for it, if the server takes only signed plugins
    #[arg(long, value_name = "FILE")]
    signature: Option<PathBuf>,
}

/// Swap a version of an uploaded plugin into every job and provider that uses it
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  nodeferry plugin upload ./plugin.wasm mine && nodeferry plugin activate mine"
)]
pub(super) struct ActivateArgs {
    /// As it was uploaded
    name: String,
    /// The version, as `plugin upload` printed it [default: the last upload]
    digest: Option<String>,
}

pub(super) async fn upload(args: UploadArgs, session: &Session) -> Result<ExitCode> {
    let server = server(session)?;
    let source = PluginSource::typed(&args.plugin, &session.environment);
    if matches!(
        source,
        PluginSource::Registry(_) | PluginSource::Uploaded(_)
    ) {
        return Err(Error::usage(format!(
            "{source} is no file. `nodeferry plugin pull -o FILE` fetches one"
        )));
    }
    let component = source
        .read()
        .map_err(|failure| Error::from(failure).context(format_args!("plugin {source}")))?;
    let signature = args
        .signature
        .map(|file| signature(&session.environment.path(&file)))
        .transpose()?;
    let name = &args.name;
    let digest = nodeferry_runtime::digest(&component);
    let is_active = server
        .upload(
            name,
            Upload {
                component: component.into(),
                signature,
            },
        )
        .await?
        .active
        == digest;
    if session.json {
        output::json(&json!({"name": name, "digest": digest, "active": is_active}))?;
    } else {
        output::line(digest)?;
        output::note(match is_active {
            true => format!("It is in force. A config names it as uploaded:{name}"),
            false => format!("`nodeferry plugin activate {name}` puts it in force"),
        });
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn activate(args: ActivateArgs, session: &Session) -> Result<ExitCode> {
    report(
        &server(session)?.activate(&args.name, args.digest).await?,
        session,
    )
}

pub(super) async fn roll_back(name: &str, session: &Session) -> Result<ExitCode> {
    report(&server(session)?.roll_back(name).await?, session)
}

fn server(session: &Session) -> Result<Client> {
    let server = session.server()?.ok_or_else(|| {
        Error::usage(
            "only a server keeps uploads. Name one with --server, or give the config the plugin's path",
        )
    })?;
    session.refuse_choice_of_cluster("all of a tenant's clusters share its uploads")?;
    Ok(server)
}

fn signature(file: &Path) -> Result<String> {
    let fault = |why: &str| Error::usage(format!("{}: {why}. Check --signature", file.display()));
    let text = read_text(file, 1 << 20).map_err(|why| fault(&why))?;
    let is_base64 = text
        .trim()
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    if is_base64 {
        Ok(text.trim().to_owned())
    } else {
        Err(fault("it must hold only a signature, in base64"))
    }
}

fn report(Activation { plugin, swaps }: &Activation, session: &Session) -> Result<ExitCode> {
    if session.json {
        output::json(&json!({"name": plugin.name, "digest": plugin.active, "swaps": swaps}))?;
    } else {
        output::line(format_args!(
            "uploaded:{} is {}",
            plugin.name, plugin.active
        ))?;
        swaps.iter().try_for_each(|one| {
            output::line(format_args!("{}: {}", one.cluster, describe(&one.swap)))
        })?;
    }
    Ok(ExitCode::SUCCESS)
}
