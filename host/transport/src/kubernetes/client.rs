//! Makes an HTTP client for a server that a kubeconfig describes.

use super::tls;
use crate::Result;
use futures::FutureExt;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use std::time::Duration;
use tower::{BoxError, ServiceBuilder, ServiceExt};

/// For the name lookup, TCP and TLS together.
const CONNECT_DEADLINE: Duration = Duration::from_secs(8);

const KEEPALIVE: Duration = Duration::from_secs(15);

pub(super) fn client(mut config: Config) -> Result<Client, BoxError> {
    // kube would retry fifteen times with long waits, and time out an exec whose input is blocked.
    config.default_retry = false;
    config.write_timeout = None;
    config.connect_timeout = Some(CONNECT_DEADLINE);
    if config.proxy_url.is_some() {
        return Ok(Client::try_from(config)?);
    }

    // kube's own connector leaves Nagle's algorithm on, which adds 40 ms to every exec.
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    let tls = tls::connector(&config, tcp)?;
    let connector = tower::service_fn(move |uri: http::Uri| {
        tokio::time::timeout(CONNECT_DEADLINE, tls.clone().oneshot(uri))
            .map(|connected| {
                connected.unwrap_or_else(|_| Err(BoxError::from("the connection timed out")))
            })
            .boxed()
    });
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}
