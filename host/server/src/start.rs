//! Starts a server: for one user, or for tenants.

use std::path::Path;
use std::sync::Arc;

use nodeferry_base::{Remedy, Result};
use nodeferry_cluster::{Config, Host};
use nodeferry_runtime::Runtime;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::{Gate, Names, router::router};
use crate::listen::{Address, Listener};
use crate::metrics::requests::Metrics;
use crate::settings::{Protection, Settings};
use crate::tenancy::Tenancy;
use crate::tenant::Tenant;

use crate::routes::table;
use crate::server::{Mode, Server};

impl Server {
    /// One user's rights, for that user alone. A bad `config` fails only the requests for its cluster.
    pub async fn for_owner(
        host: Arc<Host>,
        config: Result<Config>,
        socket: &Path,
    ) -> Result<Arc<Self>> {
        let listener = Listener::unix(socket, true).await?;
        Ok(Self::start(
            Mode::Owner(Tenant::owner(host, config)),
            listener,
            Names::Any,
        ))
    }

    pub async fn for_tenants(settings: Settings, runtime: Runtime) -> Result<Arc<Self>> {
        Remedy::address_tenants();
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
        Ok(Self::start(
            Mode::Tenants(Box::new(tenancy)),
            listener,
            names,
        ))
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
        server.listen(
            listener,
            router(
                Gate {
                    server: server.clone(),
                    share: None,
                    names,
                },
                table(),
            ),
        );
        server
    }
}
