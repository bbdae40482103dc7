//! A running server: what its requests share, and how it stops.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use nodeferry_jobs::Flushed;
use tokio::signal::unix::Signal;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::problem::{Problem, Reply};
use crate::listen::Listener;
use crate::metrics::requests::Metrics;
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
    pub(crate) listeners: TaskTracker,
    /// Comes after the flush, so that health is answered until then.
    pub(crate) closing: CancellationToken,
    pub(crate) url: String,
}

pub(crate) enum Mode {
    Owner(Arc<Tenant>),
    Tenants(Box<Tenancy>),
}

impl Server {
    pub(crate) fn listen(&self, listener: Listener, router: Router) {
        self.listeners
            .spawn(listener.serve(router, self.closing.clone()));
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
            Mode::Owner(_) => Err(Problem::not_found(
                "`serve --owner` has no tenants, and keeps no audit log",
            )),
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
            return Err(Problem::not_ready(
                "the server is stopping. Try again once it is back",
            ));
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
        if timeout(GRACE, async {
            tokio::join!(self.tasks.wait(), self.listeners.wait())
        })
        .await
        .is_err()
        {
            tracing::warn!("some requests did not end in time, and are cut off");
        }
        flushed
    }
}
