mod registry;

use std::process::ExitCode;

use nodeferry_engine::Result;
use nodeferry_engine::job::Rollback;

use super::reload;
use crate::session::Session;

/// Work with providers and policies
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Push(registry::PushArgs),
    Pull(registry::PullArgs),
    /// Return the running watch to the plugin that it had before a swap. The config file stays as it is
    #[command(after_help = "Examples:\n  nodeferry plugin rollback\n  nodeferry plugin rollback results")]
    Rollback {
        /// The job whose policy goes back [default: whatever was swapped last]
        job: Option<String>,
        /// The provider goes back
        #[arg(long, conflicts_with = "job")]
        provider: bool,
    },
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    match args.command {
        Command::Push(args) => registry::push(args, session).await,
        Command::Pull(args) => registry::pull(args, session).await,
        Command::Rollback { job, provider } => {
            let which =
                job.map_or(if provider { Rollback::Provider } else { Rollback::Latest }, Rollback::Job);
            reload::report(&session.control().await?.0.roll_back(which).await?, session)
        }
    }
}
