//! A node's transport, borrowed from the server: each program runs through a tunnel of its own.

use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use http::Method;
use http::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use nodeferry_base::Result;
use nodeferry_transport::{Command, Error, Identity, Process, Transport};
use tokio_tungstenite::tungstenite::handshake::client::generate_key;

use super::RemoteCluster;
use crate::api::connect::NodeIdentity;
use crate::tunnel::attach;

pub(super) struct RemoteTransport {
    cluster: RemoteCluster,
    identity: Identity,
    container: Option<String>,
    direct_addresses: Vec<IpAddr>,
}

impl RemoteTransport {
    pub(super) async fn open(
        cluster: &RemoteCluster,
        node: &str,
        container: Option<&str>,
    ) -> Result<Self> {
        let query = Vec::from_iter(container.map(|name| ("container", name)));
        let NodeIdentity {
            id,
            instance,
            mut direct_addresses,
        } = cluster.get(&["nodes", node, "identity"], &query).await?;
        // The server's loopback is not this machine's.
        direct_addresses
            .retain(|address| !address.is_loopback() || cluster.client.address.is_this_machine());
        Ok(Self {
            cluster: cluster.clone(),
            identity: Identity { name: id, instance },
            container: container.map(str::to_owned),
            direct_addresses,
        })
    }

    async fn tunnel(&self, command: &Command) -> Result<Process> {
        let client = &self.cluster.client;
        let Identity { name, instance } = &self.identity;
        let mut query = vec![("instance", instance.as_str())];
        query.extend(self.container.as_deref().map(|name| ("container", name)));
        query.extend(
            self.cluster
                .program
                .as_deref()
                .map(|name| ("program", name)),
        );
        let request = client
            .request(
                Method::GET,
                &self.cluster.path(&["nodes", name, "connect"]),
                &query,
            )
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, generate_key());
        let connection = client
            .send(request)
            .await?
            .upgrade()
            .await
            .map_err(|error| client.unreachable(&error))?;
        let open = Arc::clone(&client.tunnels);
        let process = attach(connection, command).await?;
        Ok(Process {
            outcome: process.outcome.inspect(move |_| drop(open)).boxed(),
            ..process
        })
    }
}

#[async_trait]
impl Transport for RemoteTransport {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn direct_addresses(&self) -> &[IpAddr] {
        &self.direct_addresses
    }

    async fn spawn(&self, command: &Command) -> Result<Process, Error> {
        self.tunnel(command)
            .await
            .map_err(|error| Error::Relayed(error.into()))
    }
}
