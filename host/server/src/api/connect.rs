//! Lends a client the server's way to a node, so that the client's own engine can work there with
//! the client's files and terminal. The tenant's credentials stay here.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, Request};
use axum::response::IntoResponse;
use http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use http::{HeaderMap, StatusCode};
use hyper_util::rt::TokioIo;
use nodeferry_transport::Transport;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::nodes::NodePath;
use super::{Caller, Problem, Reply, Route};
use crate::token::Role;
use crate::tunnel::Relay;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/clusters/{cluster}/nodes/{node}/identity",
            Role::Write,
            identify,
        )
        .about("identifyNode", "Learn what `connect` would reach")
        .query::<Container>()
        .reply::<NodeIdentity>(),
        Route::get(
            "/v1/clusters/{cluster}/nodes/{node}/connect",
            Role::Write,
            connect,
        )
        .about(
            "connect",
            "Open a WebSocket that carries one program on the node, for `nodeferry --server`",
        )
        .query::<Target>()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .audited(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Container {
    /// The container, if not the pod's default one.
    container: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct NodeIdentity {
    pub(crate) id: String,
    /// Differs between two nodes that had the same id.
    pub(crate) instance: String,
    /// Where the direct route may dial it.
    pub(crate) direct_addresses: Vec<IpAddr>,
}

async fn identify(
    caller: Caller,
    Path(path): Path<NodePath>,
    Query(Container { container }): Query<Container>,
) -> Reply<Json<NodeIdentity>> {
    let transport = transport(&caller, &path.node, container.as_deref()).await?;
    let identity = transport.identity().clone();
    let direct_addresses = transport.direct_addresses().to_vec();
    Ok(Json(NodeIdentity {
        id: identity.name,
        instance: identity.instance,
        direct_addresses,
    }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Target {
    /// The container, if not the pod's default one.
    container: Option<String>,
    /// Refuse a node of any other instance, such as a new pod with the old one's name.
    instance: Option<String>,
    /// For the audit log: the program that the client says it will have the node's agent run.
    program: Option<String>,
}

async fn connect(
    caller: Caller,
    Path(path): Path<NodePath>,
    Query(target): Query<Target>,
    request: Request,
) -> Reply<impl IntoResponse> {
    let accept = accept_key(request.headers()).ok_or_else(|| {
        Problem::usage(
            "this route takes only a WebSocket handshake. To run a command without one, POST to exec",
        )
    })?;
    if let Some(program) = &target.program {
        caller.note(format!("ran {program:.200}"));
    }
    let transfer = caller.tenant()?.quota().transfer("tunnel")?;
    let transport = transport(&caller, &path.node, target.container.as_deref()).await?;
    if target
        .instance
        .is_some_and(|instance| instance != transport.identity().instance)
    {
        return Err(Problem::not_found(format!(
            "node {} is gone, and a new node has its name. Run the command again to reach the new one",
            path.node
        )));
    }
    let upgrade = hyper::upgrade::on(request);
    caller.server().tasks.clone().spawn(async move {
        let relaying = async {
            if let Ok(connection) = upgrade.await {
                Relay {
                    transport: &*transport,
                    caller: &caller,
                    transfer,
                }
                .run(TokioIo::new(connection))
                .await;
            }
        };
        tokio::select! {
            () = relaying => {}
            () = caller.ended() => {}
        }
    });
    let headers = [
        (CONNECTION, "upgrade".into()),
        (UPGRADE, "websocket".into()),
        (SEC_WEBSOCKET_ACCEPT, accept),
    ];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers))
}

async fn transport(
    caller: &Caller,
    word: &str,
    container: Option<&str>,
) -> Reply<Arc<dyn Transport>> {
    let cluster = caller.cluster().await?;
    Ok(cluster
        .transport(&cluster.resolve(word).await?, container)
        .await?)
}

fn accept_key(headers: &HeaderMap) -> Option<String> {
    let is_handshake = headers
        .get(UPGRADE)?
        .as_bytes()
        .eq_ignore_ascii_case(b"websocket")
        && headers.get(SEC_WEBSOCKET_VERSION)? == "13";
    let key = headers.get(SEC_WEBSOCKET_KEY).filter(|_| is_handshake)?;
    Some(derive_accept_key(key.as_bytes()))
}
