use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::LogOptions;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::output;
use crate::session::Session;

/// A longer line is passed on in pieces, so that a node cannot fill the host's memory.
const LONGEST_LINE: u64 = 1 << 20;

/// Print what a node's own command has printed
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry logs my-pod --follow\n  nodeferry logs my-pod --previous"
)]
pub(crate) struct Args {
    /// Its id or address
    node: String,
    /// The log from before the last restart
    #[arg(short, long)]
    previous: bool,
    /// Keep printing until the command ends
    #[arg(long)]
    follow: bool,
    /// The pod's container [default: its annotated default, or its first]
    #[arg(short, long)]
    container: Option<String>,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let cluster = session.site()?.cluster().await?;
    let node = cluster.resolve(&args.node).await?;
    let options = LogOptions {
        previous: args.previous,
        follow: args.follow,
    };
    let mut log = BufReader::new(
        cluster
            .logs(&node, args.container.as_deref(), options)
            .await?,
    );
    let broke = |error| {
        Error::failure(format!(
            "the log of {} broke off: {error}. Ask for it again",
            node.id
        ))
    };

    let on_terminal = io::stdout().is_terminal();
    let mut line = Vec::new();
    while (&mut log)
        .take(LONGEST_LINE)
        .read_until(b'\n', &mut line)
        .await
        .map_err(broke)?
        > 0
    {
        if session.json || on_terminal {
            let text = String::from_utf8_lossy(&line);
            let text = text.trim_end_matches(['\r', '\n']);
            line = if session.json {
                output::to_json(&json!({"node": node.id, "line": text}))?.into()
            } else {
                text.split('\t')
                    .map(nodeferry_base::text::printable)
                    .collect::<Vec<_>>()
                    .join("\t")
                    .into()
            };
            line.push(b'\n');
        }
        if let failed @ Err(_) = io::stdout().write_all(&line) {
            output::written(failed)?;
            break;
        }
        line.clear();
    }
    output::written(io::stdout().flush())?;
    Ok(ExitCode::SUCCESS)
}
