//! One file a command.

mod checkpoints;
mod completions;
mod copy;
mod demo;
mod doctor;
mod down;
mod exec;
mod find;
mod flush;
mod hint;
mod init;
mod logs;
mod ls;
mod manifest;
mod nodes;
mod plugin;
mod port_forward;
mod ray_config;
mod reload;
mod restore;
mod schema;
mod serve;
mod status;
mod tag;
mod token;
mod trust;
mod up;
mod watch;

use std::process::ExitCode;

use nodeferry_base::{Error, ErrorKind, Result};

use crate::session::{Session, refuse};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Demo(demo::Args),
    Init(init::Args),
    Up(up::Args),
    Down(down::Args),
    Nodes(nodes::Args),
    Tag(tag::Args),
    Logs(logs::Args),
    Find(find::Args),
    Exec(exec::Args),
    PortForward(port_forward::Args),
    Ls(ls::Args),
    /// Copy files, as `cp -a` does, among this machine, nodes and buckets
    #[command(after_help = copy::CP_EXAMPLES)]
    Cp(copy::Args),
    /// Make DST hold what SRC holds, sending only what differs
    #[command(after_help = copy::SYNC_EXAMPLES)]
    Sync(copy::SyncArgs),
    Watch(watch::Args),
    Status(status::Args),
    Flush(flush::Args),
    Checkpoints(checkpoints::Args),
    Restore(restore::Args),
    Reload(reload::Args),
    Hint(hint::Args),
    Manifest(manifest::Args),
    Doctor(doctor::Args),
    Trust(trust::Args),
    Plugin(plugin::Args),
    Token(token::Args),
    Schema(schema::Args),
    Serve(serve::Args),
    RayConfig(ray_config::Args),
    Completions(completions::Args),
}

impl Command {
    pub(crate) async fn run(self, session: &Session) -> Result<ExitCode> {
        self.refuse_idle_flags(session)?;
        match self {
            Self::Completions(args) => completions::run(args),
            Self::Demo(args) => demo::run(args, session).await,
            Self::Init(args) => init::run(args, session).await,
            Self::Up(args) => up::run(args, session).await,
            Self::Down(args) => down::run(args, session).await,
            Self::Nodes(args) => nodes::run(args, session).await,
            Self::Tag(args) => tag::run(args, session).await,
            Self::Logs(args) => logs::run(args, session).await,
            Self::Find(args) => find::run(args, session).await,
            Self::Exec(args) => exec::run(args, session).await,
            Self::PortForward(args) => port_forward::run(args, session).await,
            Self::Ls(args) => ls::run(args, session).await,
            Self::Cp(args) => copy::cp(args, session).await,
            Self::Sync(args) => copy::sync(args, session).await,
            Self::Watch(args) => watch::run(args, session).await,
            Self::Status(args) => status::run(args, session).await,
            Self::Flush(args) => flush::run(args, session).await,
            Self::Checkpoints(args) => checkpoints::run(args, session).await,
            Self::Restore(args) => restore::run(args, session).await,
            Self::Reload(args) => reload::run(args, session).await,
            Self::Hint(args) => hint::run(args, session).await,
            Self::Manifest(args) => manifest::run(args, session).await,
            Self::Doctor(args) => doctor::run(args, session).await,
            Self::Trust(args) => trust::run(args, session).await,
            Self::Plugin(args) => plugin::run(args, session).await,
            Self::Token(args) => token::run(args, session).await,
            Self::RayConfig(args) => ray_config::run(args, session).await,
            Self::Schema(args) => schema::run(args),
            Self::Serve(args) => serve::run(args, session).await,
        }
    }

    /// A command that works through [`Session::site`] is checked there.
    fn refuse_idle_flags(&self, session: &Session) -> Result<()> {
        const WHY: &str = "this command works only on this machine";
        match self {
            Self::Up(_)
            | Self::Down(_)
            | Self::Nodes(_)
            | Self::Tag(_)
            | Self::Logs(_)
            | Self::Find(_) => Ok(()),
            Self::Exec(_) | Self::Cp(_) | Self::Sync(_) | Self::Doctor(_) | Self::Trust(_) => {
                Ok(())
            }
            Self::Watch(_) | Self::Status(_) | Self::Flush(_) | Self::Reload(_) | Self::Hint(_) => {
                Ok(())
            }
            Self::Checkpoints(_) | Self::Restore(_) | Self::PortForward(_) | Self::Ls(_) => Ok(()),
            Self::Plugin(args) if args.can_use_server() => Ok(()),
            // `token create` has a `--cluster` of its own.
            Self::Token(_) => refuse(session.server_flag(), WHY),
            _ => session.refuse_server(WHY),
        }
    }

    /// How this command exits when it fails.
    pub(crate) fn failure_code(&self) -> fn(&Error) -> ExitCode {
        match self {
            Self::Exec(_) => |_| exec::OWN_FAILURE.into(),
            _ => |error| {
                ExitCode::from(if error.kind() == ErrorKind::Usage {
                    2
                } else {
                    1
                })
            },
        }
    }
}
