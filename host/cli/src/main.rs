//! The command line: parses, calls the engine, prints.

mod commands;
mod habits;
mod interrupt;
mod logging;
mod output;
mod session;
mod site;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use nodeferry_base::Error;
use nodeferry_runtime::Compiler;
use nodeferry_transport::open_files;

use crate::commands::Command;
use crate::session::{COMPILE_PLUGIN, Globals, Session};

/// Runs commands on, and moves files between, the nodes of a Ray or Dask cluster.
#[derive(Parser)]
#[command(version, max_term_width = 110, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

const EXAMPLES: &str = "\
Examples:
  nodeferry demo                      see it all work, with no cluster
  nodeferry cp my-pod:/data ./data    copy from a pod, with no config file
  nodeferry up && nodeferry watch     start the nodes of nodeferry.yaml, and run its sync jobs";

fn main() -> ExitCode {
    if std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == COMPILE_PLUGIN)
    {
        return Compiler::serve();
    }
    let words = habits::translate(Cli::command, std::env::args_os().collect());
    let Cli { command, globals } = Cli::parse_from(words);
    let is_server = matches!(&command, Command::Serve(args) if args.serves());
    logging::start(globals.verbose, is_server);
    if let Err(error) = open_files::raise_limit() {
        tracing::warn!(
            "cannot raise the limit on open files: {error}. With many nodes, raise it with `ulimit -n`"
        );
    }
    let failure_code = command.failure_code();
    run(command, globals).unwrap_or_else(|error| {
        tracing::error!("{error}");
        failure_code(&error)
    })
}

fn run(command: Command, globals: Globals) -> Result<ExitCode, Error> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        // Each tenant's quota bounds its own. A bound on them all would let some tenants stall the rest.
        .max_blocking_threads(16_384)
        .build()
        .map_err(|error| Error::failure(format!("cannot start worker threads: {error}")))?;
    let result = runtime.block_on(async { command.run(&Session::new(globals)?).await });
    nodeferry_transport::kubernetes::finish_renewals();
    // A thread that is still reading stdin must not keep the process alive.
    runtime.shutdown_background();
    result
}
