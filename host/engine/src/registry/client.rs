//! One repository of a registry, with a deadline on every request and a digest on every answer.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, TryStreamExt};
use http::HeaderValue;
use nodeferry_runtime::digest;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Fault, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, RegistryOperation};

use super::layout::Blob;
use super::login;
use super::reference::{Reference, is_digest};
use crate::{Environment, Error, ErrorKind, Result};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const REQUEST_DEADLINE: Duration = Duration::from_secs(20);
/// For a whole blob.
const TRANSFER_DEADLINE: Duration = Duration::from_secs(600);
const MOST_MANIFEST_BYTES: usize = 1 << 20;
/// All kinds, so that an image is refused for what it is, and not reported as missing.
const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_MEDIA_TYPE,
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
];

pub(super) struct Repository {
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
}

impl Repository {
    pub(super) async fn open(
        environment: &Environment,
        reference: &Reference,
        operation: RegistryOperation,
    ) -> Result<Self> {
        let image = reference.for_client();
        let auth = login::find(environment, [image.registry(), image.resolve_registry()]).await?;
        let config = client_config(environment, reference);
        let client = tokio::task::spawn_blocking(|| {
            // Fails only if a provider is installed already.
            #[allow(deprecated, reason = "ring is the one provider of the workspace")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            // Where this fails, as with no root certificates, oci-client would panic.
            reqwest::Client::builder().build()?;
            Client::try_from(config)
        });
        let client = client.await?.map_err(|fault| {
            Error::failure(format!(
                "cannot set up a connection: {}. Check the system's certificates and HTTPS_PROXY",
                root_cause(&fault)
            ))
        })?;
        let this = Self { client, reference: reference.clone(), auth };
        // Later requests would log in unasked, but hide why that failed.
        this.ask(REQUEST_DEADLINE, this.client.auth(&image, &this.auth, operation)).await?;
        Ok(this)
    }

    /// The manifest with this digest, or else the one that the reference names.
    pub(super) async fn manifest(&self, pinned: Option<&str>) -> Result<Vec<u8>> {
        let reference = pinned.map_or_else(|| self.reference.clone(), |pin| self.reference.pinned(pin));
        let image = reference.for_client();
        let request = self.client.pull_manifest_raw(&image, &self.auth, &MANIFESTS);
        let (manifest, _) = self.ask(REQUEST_DEADLINE, request).await?;
        if manifest.len() > MOST_MANIFEST_BYTES {
            return Err(Error::usage(format!(
                "its manifest is over the limit of {} MiB",
                MOST_MANIFEST_BYTES >> 20
            )));
        }
        if reference.digest().is_some_and(|wanted| wanted != digest(&manifest)) {
            return Err(changed());
        }
        Ok(manifest.into())
    }

    /// Reads no more than the blob's stated size, which the caller has checked.
    pub(super) async fn blob(&self, blob: &Blob) -> Result<Vec<u8>> {
        let image = self.reference.for_client();
        let request = self.client.pull_blob_stream(&image, blob.digest.as_str());
        let mut pieces = self.ask(REQUEST_DEADLINE, request).await?;
        let mut bytes = Vec::new();
        let read = async {
            while bytes.len() as u64 <= blob.size
                && let Some(piece) = pieces.try_next().await?
            {
                bytes.extend_from_slice(&piece);
            }
            Ok(())
        };
        self.ask(TRANSFER_DEADLINE, read).await?;
        if bytes.len() as u64 == blob.size && digest(&bytes) == blob.digest {
            Ok(bytes)
        } else {
            Err(changed())
        }
    }

    /// The digests of the manifests that refer to this one, by the referrers API or the fallback tag.
    ///
    /// They are not filtered by type: under the fallback tag, cosign files its own as empty.
    pub(super) async fn referrers(&self, digest: &str) -> Result<Vec<String>> {
        let image = self.reference.pinned(digest).for_client();
        let index = self.ask(REQUEST_DEADLINE, self.client.pull_referrers(&image, None)).await?;
        Ok(index.manifests.into_iter().map(|entry| entry.digest).filter(|digest| is_digest(digest)).collect())
    }

    pub(super) async fn put_blob(&self, bytes: Bytes) -> Result<()> {
        let (image, digest) = (self.reference.for_client(), digest(&bytes));
        self.ask(TRANSFER_DEADLINE, self.client.push_blob(&image, bytes, &digest)).await.map(drop)
    }

    pub(super) async fn put_manifest(&self, manifest: String) -> Result<()> {
        let (image, kind) = (self.reference.for_client(), HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE));
        self.ask(REQUEST_DEADLINE, self.client.push_manifest_raw(&image, manifest, kind)).await.map(drop)
    }

    async fn ask<T>(&self, deadline: Duration, request: impl Future<Output = Result<T, Fault>>) -> Result<T> {
        // oci-client panics at a token or a location that it cannot parse.
        match tokio::time::timeout(deadline, AssertUnwindSafe(request).catch_unwind()).await {
            Ok(Ok(answer)) => answer.map_err(|fault| self.explain(&fault)),
            Ok(Err(_)) => Err(Error::failure("the registry's answer is malformed")),
            Err(_) => {
                Err(self.unreachable(&format!("no answer in {}", humantime::format_duration(deadline))))
            }
        }
    }

    fn unreachable(&self, cause: &str) -> Error {
        let how = if self.reference.is_loopback() { "HTTP" } else { "HTTPS" };
        let registry = self.reference.registry();
        let message = format!("cannot reach {registry} over {how}: {cause}. Check the name and the network");
        Error::new(ErrorKind::Unavailable, message)
    }

    /// Shows no URL, which may be a signed one, and nothing that a login was answered with.
    fn explain(&self, fault: &Fault) -> Error {
        let (status, said) = match fault {
            Fault::RequestError(error) => return self.unreachable(&root_cause(error)),
            Fault::IoError(error) if error.get_ref().is_some_and(|inner| inner.is::<reqwest::Error>()) => {
                return self.unreachable(&root_cause(error));
            }
            // The only other way for a blob's stream to fail.
            Fault::IoError(_) | Fault::DigestError(_) => return changed(),
            Fault::UnauthorizedError { .. } | Fault::AuthenticationFailure(_) => (401, String::new()),
            Fault::RegistryTokenDecodeError(_) => return Error::failure("the registry's token is malformed"),
            Fault::ServerError { code, message, .. } => (*code, message.clone()),
            Fault::RegistryError { envelope, .. } => match envelope.errors.first() {
                Some(error) => (status_of(&error.code), error.message.clone()),
                None => (400, String::new()),
            },
            other => {
                return Error::failure(format!(
                    "the registry's answer is malformed: {:.300}",
                    other.to_string()
                ));
            }
        };
        let registry = self.reference.registry();
        match status {
            401 | 403 => {
                let what =
                    if self.auth == RegistryAuth::Anonymous { "wants a login" } else { "refuses your login" };
                let remedy = format!("Check the name, and run `docker login {registry}`");
                Error::new(ErrorKind::Denied, format!("the registry {what} for this. {remedy}"))
            }
            404 => {
                Error::new(ErrorKind::NotFound, "the registry does not have it. Check the name and the tag")
            }
            408 | 429 | 500.. => self.unreachable(&format!("it answers with status {status}")),
            _ => Error::failure(format!("the registry refuses: {:.300}", said.trim())),
        }
    }
}

fn client_config(environment: &Environment, reference: &Reference) -> ClientConfig {
    let variable = |name: &str| {
        let value = environment.variable(name).or_else(|| environment.variable(&name.to_lowercase()))?;
        value.to_str().filter(|value| !value.is_empty()).map(str::to_owned)
    };
    let any_proxy = || variable("ALL_PROXY");
    ClientConfig {
        protocol: if reference.is_loopback() { ClientProtocol::Http } else { ClientProtocol::Https },
        // Several large registries take no chunks.
        use_monolithic_push: true,
        connect_timeout: Some(CONNECT_DEADLINE),
        user_agent: concat!("nodeferry/", env!("CARGO_PKG_VERSION")),
        https_proxy: variable("HTTPS_PROXY").or_else(any_proxy),
        http_proxy: variable("HTTP_PROXY").or_else(any_proxy),
        // A login for this machine travels in the clear, so no proxy may see it.
        no_proxy: Some(format!("localhost,127.0.0.0/8,::1,{}", variable("NO_PROXY").unwrap_or_default())),
        ..ClientConfig::default()
    }
}

/// oci-client keeps only the code from an error's body.
fn status_of(code: &OciErrorCode) -> u16 {
    use OciErrorCode::*;
    match code {
        Unauthorized | Denied => 403,
        BlobUnknown | ManifestUnknown | NameUnknown | NotFound => 404,
        Toomanyrequests => 429,
        _ => 400,
    }
}

fn changed() -> Error {
    let message = "what the registry sent does not match its digest, so it has been changed or damaged. Ask its \
                   author to push it again";
    Error::new(ErrorKind::Denied, message)
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
