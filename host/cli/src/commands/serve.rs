use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use nodeferry_base::{Error, Result};
use nodeferry_runtime::Runtime;
use nodeferry_server::{Address, Protection, Server, Settings};
use serde_json::json;
use tokio::signal::unix::SignalKind;
use tokio_util::sync::CancellationToken;

use crate::interrupt::{Interrupt, listen};
use crate::output;
use crate::session::{Session, compiler};

const EXAMPLES: &str = "\
Examples:
  nodeferry serve --tenants tenants.yaml --state ./state
  nodeferry serve --tenants tenants.yaml --check
  nodeferry serve --state ./state --backup today.db";

/// Serve the HTTP API to many tenants until SIGTERM, then flush their jobs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Who may do what. It is read again when it changes, and on SIGHUP
    #[arg(long, value_name = "FILE", required_unless_present_any = ["owner", "backup"])]
    tenants: Option<PathBuf>,
    /// Where tokens, clusters, plugins and the tenants' files are kept
    #[arg(long, value_name = "FOLDER", required_unless_present_any = ["owner", "check"])]
    state: Option<PathBuf>,
    /// unix:PATH, or an address and port. Any but loopback needs TLS or --behind-proxy
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8470")]
    listen: Address,
    /// The certificate and its chain, as PEM. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Speak plain HTTP on any address, since something in front speaks TLS
    #[arg(long, conflicts_with = "tls_cert")]
    behind_proxy: bool,
    /// Check the flags and the files that they name, and exit
    #[arg(long)]
    check: bool,
    /// Copy the state's database to this new file, and exit. A server may be running
    #[arg(long, value_name = "FILE", conflicts_with = "check")]
    backup: Option<PathBuf>,
    /// Serve only this user, with the rights of their command line and no token, until stdin closes
    #[arg(long, conflicts_with_all = ["tenants", "state", "tls_cert", "behind_proxy", "check", "backup"])]
    owner: bool,
}

impl Args {
    /// Whether it starts a server, whose log is for programs.
    pub(crate) fn serves(&self) -> bool {
        !self.check && self.backup.is_none()
    }

    fn settings(self, session: &Session) -> Settings {
        let path = |path: Option<PathBuf>| session.environment.path(&path.unwrap_or_default());
        let protection = match (self.tls_cert, self.behind_proxy) {
            (None, false) => Protection::Local,
            (None, true) => Protection::Proxy,
            (certificate, _) => Protection::Tls {
                certificate: path(certificate),
                key: path(self.tls_key),
            },
        };
        Settings {
            tenants: path(self.tenants),
            // Only a check may have none. It needs a place that is apart from the tenants' own folders.
            state: path(self.state.or_else(|| Some("/var/lib/nodeferry".into()))),
            address: self.listen,
            protection,
            environment: session.environment.clone(),
        }
    }
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    if args.owner {
        return for_owner(args.listen, session).await;
    }
    if let Some(flag) = session
        .kubernetes_flag()
        .or(session.names_file().then_some("-f"))
    {
        return Err(Error::usage(format!(
            "{flag} is only for --owner. Each tenant's is set in the tenants file"
        )));
    }
    if let (Some(state), Some(file)) = (&args.state, &args.backup) {
        nodeferry_server::back_up(state, file).await?;
        output::note(format_args!(
            "Wrote {}. The tenants' files are not in it.",
            file.display()
        ));
        return Ok(ExitCode::SUCCESS);
    }
    if args.check {
        return check(&args.settings(session), session);
    }
    for_tenants(args.settings(session), session).await
}

fn check(settings: &Settings, session: &Session) -> Result<ExitCode> {
    let tenants = settings.check()?;
    if session.json {
        output::json(&json!({"tenants": tenants}))?;
    } else {
        output::line(format_args!(
            "ok: {}",
            output::count(tenants.len(), "tenant")
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn for_tenants(settings: Settings, session: &Session) -> Result<ExitCode> {
    let stop = CancellationToken::new();
    let signalled = stop.clone();
    let mut hangup = listen(SignalKind::hangup())?;
    Interrupt::on_signal_but_hangup(move || signalled.cancel())?;
    let cache = session
        .environment
        .cache_home()
        .unwrap_or_else(|| settings.state.join("cache"));
    let runtime = Runtime::for_tenants(Some(cache.join("plugins")), compiler())?;
    let server = Server::for_tenants(settings, runtime).await?;
    let reloading = Arc::clone(&server);
    tokio::spawn(async move { reloading.keep_reloading(&mut hangup).await });
    serve(&server, stop).await
}

async fn for_owner(address: Address, session: &Session) -> Result<ExitCode> {
    let Address::Unix(socket) = address else {
        return Err(Error::usage(
            "--owner asks for no token, so it listens only on a private socket. Pass --listen unix:PATH",
        ));
    };
    let stop = CancellationToken::new();
    let signalled = stop.clone();
    let orphaned = stop.clone();
    Interrupt::on_signal(move || signalled.cancel())?;
    // However the parent ends, its end of the pipe closes.
    tokio::task::spawn_blocking(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        orphaned.cancel();
    });
    // A file that only happens to lie here must not stop a client that brings its own config.
    let config = if session.names_file() {
        Ok(session.config()?)
    } else {
        session.config()
    };
    serve(
        &*Server::for_owner(session.host()?, config, &socket).await?,
        stop,
    )
    .await
}

async fn serve(server: &Server, stop: CancellationToken) -> Result<ExitCode> {
    let mut greeting = json!({"listening": server.url()});
    if let Some(cluster) = server.default_cluster() {
        greeting["cluster"] = cluster.into();
    } else {
        tracing::info!(
            url = server.url(),
            version = env!("CARGO_PKG_VERSION"),
            "listening"
        );
    }
    // Jobs are running by now, and a reader that has gone is no reason to drop them.
    _ = output::line(output::printable_json(&greeting.to_string()));
    stop.cancelled().await;
    let all_flushed = server.stop().await.iter().all(|hop| hop.error.is_none());
    Ok(if all_flushed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
