//! Pushes through oci-client, which is handed a finished login and so never asks a token server.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::HeaderValue;
use nodeferry_runtime::digest;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError as Fault;
use oci_client::manifest::OCI_IMAGE_MEDIA_TYPE;
use oci_client::secrets::RegistryAuth;
use oci_client::token_cache::RegistryTokenType;
use oci_client::{Client, RegistryOperation};

use super::access::Access;
use super::connection::{CONNECT_DEADLINE, Connection, REQUEST_DEADLINE, TRANSFER_DEADLINE};
use super::{Reference, failure};
use crate::web::USER_AGENT;
use crate::{Environment, Error, Result};

pub(super) async fn upload(
    environment: &Environment,
    destination: &Reference,
    [component, description]: [Bytes; 2],
    manifest: String,
) -> Result<()> {
    let (access, image) = (Access::open(environment, destination).await?, destination.for_client());
    let client = logged_in(&access).await?;
    let digests = (digest(&component), digest(&description));
    tokio::try_join!(
        ask(&access, TRANSFER_DEADLINE, client.push_blob(&image, component, &digests.0)),
        ask(&access, TRANSFER_DEADLINE, client.push_blob(&image, description, &digests.1)),
    )?;
    // The blobs may have outlasted the token.
    let client = logged_in(&access).await?;
    let kind = HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE);
    ask(&access, REQUEST_DEADLINE, client.push_manifest_raw(&image, manifest, kind)).await
}

async fn logged_in(access: &Access) -> Result<Client> {
    let auth = access.log_in("pull,push").await?;
    let (config, image) = (client_config(&access.connection), access.connection.reference.for_client());
    let client = tokio::task::spawn_blocking(move || Client::try_from(config)).await?;
    let client = client.map_err(|fault| failure::no_client(&fault))?;
    match auth {
        RegistryAuth::Anonymous => {}
        RegistryAuth::Bearer(_) => client.store_auth_if_needed(image.resolve_registry(), &auth).await,
        // Stored as a login, the password would go to whatever realm the registry names next.
        RegistryAuth::Basic(user, password) => {
            client.store_auth_if_needed(image.resolve_registry(), &RegistryAuth::Anonymous).await;
            client
                .tokens
                .insert(&image, RegistryOperation::Push, RegistryTokenType::Basic(user, password))
                .await;
        }
    }
    Ok(client)
}

fn client_config(connection: &Connection) -> ClientConfig {
    let proxies = connection.proxies.clone();
    ClientConfig {
        protocol: if connection.reference.is_loopback() {
            ClientProtocol::Http
        } else {
            ClientProtocol::Https
        },
        // Several large registries take no chunks.
        use_monolithic_push: true,
        connect_timeout: Some(CONNECT_DEADLINE),
        user_agent: USER_AGENT,
        https_proxy: proxies.https,
        http_proxy: proxies.http,
        no_proxy: Some(proxies.except),
        ..ClientConfig::default()
    }
}

async fn ask(
    access: &Access,
    deadline: Duration,
    request: impl Future<Output = Result<String, Fault>>,
) -> Result<()> {
    let reference = &access.connection.reference;
    // oci-client panics at a location that it cannot parse.
    let answer = tokio::time::timeout(deadline, AssertUnwindSafe(request).catch_unwind()).await;
    let answer = answer.map_err(|_| failure::late(reference, deadline))?;
    answer.map_err(|_| failure::malformed("answer"))?.map(drop).map_err(|fault| match fault {
        Fault::RequestError(error) => failure::broken(reference, error),
        Fault::ServerError { code, message, .. } => access.refusal(code, message.as_bytes()),
        other => Error::failure(format!("the registry's answer is malformed: {:.300}", other.to_string())),
    })
}
