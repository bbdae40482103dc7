//! A running server: how it starts, and how it stops.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use nodeferry_engine::job::Flushed;
use nodeferry_engine::{Config, Host, Result};
use nodeferry_runtime::Runtime;
use tokio::signal::unix::Signal;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::{self, Gate, Names, Problem, Reply};
use crate::listen::{Address, Listener};
use crate::metrics::Metrics;
use crate::settings::{Protection, Settings};
use crate::tenancy::Tenancy;
use crate::tenant::Tenant;

/// How long a stopping server waits for the requests under way: before its flush, and again after.
const GRACE: Duration = Duration::from_secs(5);

pub struct Server {
    pub(crate) mode: Mode,
    pub(crate) metrics: Metrics,
    /// Work that outlives its connection, and that stopping waits for.
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
    listeners: TaskTracker,
    /// Comes after the flush, so that health is answered until then.
    closing: CancellationToken,
    url: String,
}

pub(crate) enum Mode {
    Owner(Arc<Tenant>),
    Tenants(Box<Tenancy>),
}

impl Server {
    /// One user's rights, for that user alone. A bad `config` fails only the requests for its cluster.
    pub async fn for_owner(host: Arc<Host>, config: Result<Config>, socket: &Path) -> Result<Arc<Self>> {
        let listener = Listener::unix(socket, true).await?;
        Ok(Self::start(Mode::Owner(Tenant::owner(host, config)), listener, Names::Any))
    }

    pub async fn for_tenants(settings: Settings, runtime: Runtime) -> Result<Arc<Self>> {
        let reading = settings.read()?;
        let listener = match &settings.address {
            Address::Unix(path) => Listener::unix(path, false).await?,
            Address::Tcp(address) => Listener::tcp(*address, reading.tls.clone())?,
        };
        let names = match (&settings.address, &settings.protection) {
            (Address::Tcp(_), Protection::Local) => Names::Loopback,
            _ => Names::Any,
        };
        let tenancy = Tenancy::start(settings, reading, runtime).await?;
        Ok(Self::start(Mode::Tenants(Box::new(tenancy)), listener, names))
    }

    fn start(mode: Mode, listener: Listener, names: Names) -> Arc<Self> {
        let server = Arc::new(Self {
            mode,
            metrics: Metrics::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            listeners: TaskTracker::new(),
            closing: CancellationToken::new(),
            url: listener.url(),
        });
        server
            .listen(listener, api::router(Gate { server: server.clone(), share: None, names }, api::table()));
        server
    }

    pub(crate) fn listen(&self, listener: Listener, router: Router) {
        self.listeners.spawn(listener.serve(router, self.closing.clone()));
    }

    /// What a client passes to `--server`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The cluster that the owner's command line stands for.
    pub fn default_cluster(&self) -> Option<&str> {
        match &self.mode {
            Mode::Owner(owner) => owner.default_cluster(),
            Mode::Tenants(_) => None,
        }
    }

    pub(crate) fn tenancy(&self) -> Reply<&Tenancy> {
        match &self.mode {
            Mode::Owner(_) => {
                Err(Problem::not_found("`serve --owner` has no tenants, and keeps no audit log"))
            }
            Mode::Tenants(tenancy) => Ok(tenancy),
        }
    }

    pub(crate) fn tenants(&self) -> Vec<Arc<Tenant>> {
        match &self.mode {
            Mode::Owner(owner) => vec![owner.clone()],
            Mode::Tenants(tenancy) => tenancy.tenants.all(),
        }
    }

    /// Reloads whenever one of the operator's files has changed, or `signal` comes, until the server stops.
    pub async fn keep_reloading(&self, signal: &mut Signal) {
        if let Mode::Tenants(tenancy) = &self.mode {
            tenancy.keep_reloading(signal, &self.stopping).await;
        }
    }

    pub(crate) fn check_not_stopping(&self) -> Reply<()> {
        if self.stopping.is_cancelled() {
            return Err(Problem::not_ready("the server is stopping. Try again once it is back"));
        }
        Ok(())
    }

    /// Takes no more requests, flushes every job, and closes its sockets.
    pub async fn stop(&self) -> Vec<Flushed> {
        if matches!(self.mode, Mode::Tenants(_)) {
            tracing::info!("flushing. A second signal stops at once");
        }
        self.stopping.cancel();
        self.tasks.close();
        _ = timeout(GRACE, self.tasks.wait()).await;
        let flushed = match &self.mode {
            Mode::Owner(owner) => owner.finish().await,
            Mode::Tenants(tenancy) => tenancy.tenants.finish().await,
        };
        self.closing.cancel();
        self.listeners.close();
        if timeout(GRACE, async { tokio::join!(self.tasks.wait(), self.listeners.wait()) }).await.is_err() {
            tracing::warn!("some requests did not end in time, and are cut off");
        }
        flushed
    }
}
