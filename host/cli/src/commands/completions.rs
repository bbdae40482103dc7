use std::io::{self, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;
use nodeferry_base::Result;

use crate::output;

const EXAMPLES: &str = "\
Examples:
  nodeferry completions bash > ~/.local/share/bash-completion/completions/nodeferry
  nodeferry completions fish > ~/.config/fish/completions/nodeferry.fish";

/// Print a script that makes a shell complete commands and flags
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The shell that will read it
    shell: Shell,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut crate::Cli::command(),
        "nodeferry",
        &mut script,
    );
    output::written(io::stdout().write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}
