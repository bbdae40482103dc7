//! Pushes a plugin: each blob in one request, since several large registries take no chunks.

use bytes::Bytes;
use http::Method;
use http::header::LOCATION;
use nodeferry_base::{Environment, Result};
use nodeferry_runtime::digest;
use reqwest::Response;
use url::Url;

use super::access::Access;
use super::connection::{Body, REQUEST_DEADLINE, TRANSFER_DEADLINE};
use super::{Reference, failure};
use crate::auth::RegistryAuth;
use crate::layout::OCI_IMAGE_MEDIA_TYPE;

const ACTIONS: &str = "pull,push";
const BLOB: &str = "application/octet-stream";

pub(super) async fn upload(
    environment: &Environment,
    destination: &Reference,
    [component, description]: [Bytes; 2],
    manifest: String,
) -> Result<()> {
    let access = Access::open(environment, destination).await?;
    let url = |path: &str| {
        access
            .connection
            .url(&format!("{}/{path}", destination.repository()))
    };
    let uploads = url("blobs/uploads/")?;
    let auth = access.log_in(ACTIONS).await?;
    tokio::try_join!(
        push_blob(&access, &uploads, component, &auth),
        push_blob(&access, &uploads, description, &auth)
    )?;
    let tag = url(&format!(
        "manifests/{}",
        destination.tag().unwrap_or_default()
    ))?;
    let body = Body {
        method: Method::PUT,
        kind: OCI_IMAGE_MEDIA_TYPE,
        bytes: manifest.into(),
        deadline: REQUEST_DEADLINE,
    };
    // The blobs may have outlasted the token.
    send(&access, tag, &body, &access.log_in(ACTIONS).await?)
        .await
        .map(drop)
}

async fn push_blob(
    access: &Access,
    uploads: &Url,
    bytes: Bytes,
    auth: &RegistryAuth,
) -> Result<()> {
    let empty = Body {
        method: Method::POST,
        kind: BLOB,
        bytes: Bytes::new(),
        deadline: REQUEST_DEADLINE,
    };
    let begun = send(access, uploads.clone(), &empty, auth).await?;
    let location = begun
        .headers()
        .get(LOCATION)
        .and_then(|to| begun.url().join(to.to_str().ok()?).ok());
    let mut location = location.ok_or_else(|| failure::malformed("place for an upload"))?;
    location
        .query_pairs_mut()
        .append_pair("digest", &digest(&bytes));
    let auth = if location.origin() == uploads.origin() {
        auth
    } else {
        &RegistryAuth::Anonymous
    };
    let body = Body {
        method: Method::PUT,
        kind: BLOB,
        bytes,
        deadline: TRANSFER_DEADLINE,
    };
    send(access, location, &body, auth).await.map(drop)
}

async fn send(access: &Access, url: Url, body: &Body, auth: &RegistryAuth) -> Result<Response> {
    let response = access.connection.send(url, "*/*", Some(body), auth).await?;
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(access.refusal_in(response).await)
    }
}
