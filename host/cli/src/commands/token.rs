use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use nodeferry_base::Result;
use nodeferry_jobs::Time;
use nodeferry_server::token::{self, Role, Token};
use serde::Serialize;

use crate::output;
use crate::session::Session;

const LONGEST_LIFE: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// Create, list and revoke a server's tokens, on its own machine, while it runs or not
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  nodeferry token create --state /var/lib/nodeferry --tenant vision --role write"
)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a token and print its secret, which cannot be had again
    #[command(after_help = "Examples:
  nodeferry token create --state DIR --tenant vision --role write --expires 90d
  nodeferry token create --state DIR --tenant vision --role read --folder results
  nodeferry token create --state DIR --role operator --name prometheus")]
    Create(Create),
    /// List the tokens, without their secrets
    #[command(after_help = "Example:\n  nodeferry token list --state DIR --tenant vision")]
    List {
        #[command(flatten)]
        state: State,
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
    /// End a token and its open streams. Once this returns, the server refuses it
    #[command(after_help = "Example:\n  nodeferry token revoke --state DIR 3f9c1d0a7be24c58")]
    Revoke {
        #[command(flatten)]
        state: State,
        /// The token's id, or its secret
        token: String,
    },
    /// Let tokens work again after a backup was restored. First revoke those that were revoked since it was made
    #[command(after_help = "Example:\n  nodeferry token resume --state DIR --all")]
    Resume {
        #[command(flatten)]
        state: State,
        /// The tokens' ids
        #[arg(required_unless_present = "all")]
        ids: Vec<String>,
        /// Every token that is suspended
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
}

#[derive(clap::Args)]
struct State {
    /// The server's state folder
    #[arg(long = "state", value_name = "DIR")]
    path: PathBuf,
}

#[derive(clap::Args)]
struct Create {
    #[command(flatten)]
    state: State,
    /// The tenant that it acts for. An operator's token has none
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// read, write or operator
    #[arg(long, default_value_t = Role::Read)]
    role: Role,
    /// Hold it to this cluster
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Hold it to the files in this folder, inside the tenant's
    #[arg(long, value_name = "PATH")]
    folder: Option<String>,
    /// How long it lasts, as in 12h or 90d [default: until it is revoked]
    #[arg(long, value_name = "DURATION", value_parser = life)]
    expires: Option<Duration>,
    /// Whom or what it is for, to be shown in the list
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
}

fn life(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(life) if life <= LONGEST_LIFE => Ok(life),
        Ok(_) => Err("that is over 100 years. Leave out --expires".to_owned()),
        Err(error) => Err(format!("{error}. Write it as in 12h or 90d")),
    }
}

#[derive(Serialize)]
struct Created {
    #[serde(flatten)]
    token: Token,
    secret: String,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    match args.command {
        Command::Create(Create {
            state,
            tenant,
            role,
            cluster,
            folder,
            expires,
            name,
        }) => {
            let folder = folder.map(|path| path.trim_end_matches('/').to_owned());
            let expires = expires.map(|life| Time(SystemTime::now() + life));
            let token = Token {
                name,
                cluster,
                folder,
                expires,
                ..Token::new(tenant, role)?
            };
            let secret = token::create(&state.path, &token).await?;
            if session.json {
                output::json(&Created { token, secret })?;
            } else {
                output::line(secret)?;
                output::note(format_args!(
                    "Created token {}. Its secret is shown only now.",
                    token.id
                ));
            }
        }
        Command::List { state, tenant } => {
            let mut tokens = token::list(&state.path).await?;
            tokens.retain(|token| tenant.is_none() || token.tenant == tenant);
            if session.json {
                output::json(&tokens)?;
            } else if tokens.is_empty() {
                output::note("No tokens.");
            } else {
                let header = [
                    "ID", "TENANT", "ROLE", "CLUSTER", "FOLDER", "EXPIRES", "NAME",
                ];
                output::table(header, tokens.into_iter().map(row))?;
            }
        }
        Command::Resume { state, ids, .. } => {
            let tokens = token::resume(&state.path, &ids).await?;
            if session.json {
                output::json(&tokens)?;
            } else {
                output::note(format_args!(
                    "Resumed {}.",
                    output::count(tokens.len(), "token")
                ));
            }
        }
        Command::Revoke { state, token } => {
            let token = token::revoke(&state.path, &token).await?;
            if session.json {
                output::json(&token)?;
            } else {
                output::note(format_args!("Revoked token {}.", token.id));
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn row(token: Token) -> [String; 7] {
    let expires = match token.expires {
        _ if token.suspended => "suspended".to_owned(),
        None => "never".to_owned(),
        Some(_) if token.has_expired() => "expired".to_owned(),
        Some(Time(end)) => humantime::format_rfc3339_seconds(end).to_string(),
    };
    let Token {
        id,
        tenant,
        role,
        cluster,
        folder,
        name,
        ..
    } = token;
    let [tenant, cluster, folder, name] =
        [tenant, cluster, folder, name].map(Option::unwrap_or_default);
    [id, tenant, role.to_string(), cluster, folder, expires, name]
}
