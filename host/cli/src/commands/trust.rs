use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::Config;
use nodeferry_cluster::config::consent::ConsentRequest;
use nodeferry_cluster::config::document;

use crate::output;
use crate::session::Session;

/// Allow the config file to use the grants, variables, files and hosts that it names now
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nodeferry trust --show\n  nodeferry trust")]
pub(crate) struct Args {
    /// Only print what it would get
    #[arg(long)]
    show: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let request = request_of(session).await?;
    if !args.show {
        request.grant(&session.environment)?;
    }
    if session.json {
        output::json(&request)?;
    } else if request.deeds.is_empty() {
        output::note(format_args!(
            "{} asks for nothing that needs consent.",
            request.file.display()
        ));
    } else {
        request.to_string().lines().try_for_each(output::line)?;
        output::note(if args.show {
            "Nothing was changed."
        } else {
            "Trusted, until it asks for more."
        });
    }
    Ok(ExitCode::SUCCESS)
}

async fn request_of(session: &Session) -> Result<ConsentRequest> {
    let no_file = || Error::usage("there is no nodeferry.yaml here. Name a file with -f");
    let file = session.file().ok_or_else(no_file)?;
    let environment = &session.environment;
    let path = environment.path(file);
    let written = document::read_unexpanded(&path).map_err(|fault| fault.in_file(file))?;
    let reads = ConsentRequest::to_read(&path, &written, environment);
    let whole = async {
        ConsentRequest::of_file(
            &session.host()?,
            Config::load(file, environment)?.select(session.selection())?,
        )
        .await
    };
    match whole.await {
        // The error may quote what was read. Once that is trusted, the next command shows it.
        Err(_) if !reads.deeds.is_empty() => Ok(reads),
        whole => whole?.ok_or_else(no_file),
    }
}
