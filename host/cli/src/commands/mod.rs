//! One file a command.

mod copy;
mod demo;
mod down;
mod exec;
mod find;
mod flush;
mod hint;
mod logs;
mod nodes;
mod plugin;
mod reload;
mod status;
mod tag;
mod up;
mod watch;

use std::process::ExitCode;

use nodeferry_engine::{Error, ErrorKind, Result};

use crate::session::Session;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Demo(demo::Args),
    Up(up::Args),
    Down(down::Args),
    Nodes(nodes::Args),
    Tag(tag::Args),
    Logs(logs::Args),
    Find(find::Args),
    Exec(exec::Args),
    /// Copy files, as `cp -a` does, among this machine, nodes and buckets
    #[command(after_help = copy::CP_EXAMPLES)]
    Cp(copy::Args),
    /// Make DST hold what SRC holds, sending only what differs
    #[command(after_help = copy::SYNC_EXAMPLES)]
    Sync(copy::SyncArgs),
    Watch(watch::Args),
    Status(status::Args),
    Flush(flush::Args),
    Reload(reload::Args),
    Hint(hint::Args),
    Plugin(plugin::Args),
}

impl Command {
    pub(crate) async fn run(self, session: &Session) -> Result<ExitCode> {
        match self {
            Self::Demo(args) => demo::run(args, session).await,
            Self::Up(args) => up::run(args, session).await,
            Self::Down(args) => down::run(args, session).await,
            Self::Nodes(args) => nodes::run(args, session).await,
            Self::Tag(args) => tag::run(args, session).await,
            Self::Logs(args) => logs::run(args, session).await,
            Self::Find(args) => find::run(args, session).await,
            Self::Exec(args) => exec::run(args, session).await,
            Self::Cp(args) => copy::cp(args, session).await,
            Self::Sync(args) => copy::sync(args, session).await,
            Self::Watch(args) => watch::run(args, session).await,
            Self::Status(args) => status::run(args, session).await,
            Self::Flush(args) => flush::run(args, session).await,
            Self::Reload(args) => reload::run(args, session).await,
            Self::Hint(args) => hint::run(args, session).await,
            Self::Plugin(args) => plugin::run(args, session).await,
        }
    }

    /// How this command exits when it fails.
    pub(crate) fn failure_code(&self) -> fn(&Error) -> ExitCode {
        match self {
            Self::Exec(_) => |_| exec::OWN_FAILURE.into(),
            _ => |error| ExitCode::from(if error.kind() == ErrorKind::Usage { 2 } else { 1 }),
        }
    }
}
