use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};
use std::process::ExitCode;

use nodeferry_base::Result;
use nodeferry_jobs::Hint;

use crate::output;
use crate::session::Session;

/// Pass word from your application to the policies of the running watch
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  nodeferry hint finished trial_3/checkpoint_000012 --node worker-0"
)]
pub(crate) struct Args {
    /// `finished` says that the folder at PATH is complete. Other names are a policy's own
    name: String,
    /// A path inside the job's folder
    #[arg(required_if_eq("name", "finished"))]
    path: Option<PathBuf>,
    /// The node that it is about, by id or address [default: every node]
    #[arg(long)]
    node: Option<String>,
    /// The job to tell [default: every job]
    #[arg(long)]
    job: Option<String>,

    /// A value for the policy, in JSON
    #[arg(long, value_name = "JSON", allow_negative_numbers = true, value_parser = |text: &str| text.parse::<serde_json::Value>())]
    value: Option<serde_json::Value>,
}

pub(crate) async fn run(
    Args {
        name,
        path,
        node,
        job,
        value,
    }: Args,
    session: &Session,
) -> Result<ExitCode> {
    let site = session.site()?;
    let node = match node {
        Some(word) => Some(site.cluster().await?.resolve(&word).await?.id),
        None => None,
    };
    // As a shell completes it: `./checkpoint_1/`.
    let plain = |path: PathBuf| {
        path.components()
            .filter(|name| *name != Component::CurDir)
            .collect::<PathBuf>()
    };
    let path = path.map(|path| plain(path).as_os_str().as_bytes().to_vec());
    let heard = site
        .hint(Hint {
            name,
            path,
            node,
            job,
            value,
        })
        .await?;
    if session.json {
        output::json(&heard)?;
    }
    Ok(ExitCode::SUCCESS)
}
