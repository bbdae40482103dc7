//! Reads one repository of a registry, and checks each answer against its digest.

use nodeferry_base::{Environment, ErrorKind, Result};
use nodeferry_runtime::digest;
use parking_lot::Mutex;
use reqwest::Response;
use serde::Deserialize;

use super::access::Access;
use super::connection::TRANSFER_DEADLINE;
use super::failure;
use super::layout::Blob;
use super::reference::{Reference, is_digest};
use crate::auth::RegistryAuth;
use crate::layout::OCI_IMAGE_MEDIA_TYPE;

/// All kinds, so that an image is refused for what it is, and not reported as missing.
const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_MEDIA_TYPE,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];

/// A list of manifests.
#[derive(Deserialize)]
struct Index {
    manifests: Vec<IndexEntry>,
}

#[derive(Deserialize)]
struct IndexEntry {
    digest: String,
}

pub(super) struct Repository {
    access: Access,
    reference: Reference,
    auth: Mutex<RegistryAuth>,
}

impl Repository {
    pub(super) async fn open(environment: &Environment, reference: &Reference) -> Result<Self> {
        let access = Access::open(environment, reference).await?;
        let auth = Mutex::new(access.log_in("pull").await?);
        Ok(Self {
            access,
            reference: reference.clone(),
            auth,
        })
    }

    /// The manifest with this digest, or else the one that the reference names.
    pub(super) async fn manifest(&self, pinned: Option<&str>) -> Result<Vec<u8>> {
        let pinned = pinned.or(self.reference.digest());
        let name = pinned.or(self.reference.tag()).unwrap_or_default();
        let response = self
            .get(&format!("manifests/{name}"), &MANIFESTS.join(", "))
            .await?;
        let stated = response
            .headers()
            .get("docker-content-digest")
            .and_then(|value| value.to_str().ok());
        let wanted = pinned
            .or(stated.filter(|stated| is_digest(stated)))
            .map(str::to_owned);
        let manifest = self
            .access
            .connection
            .document(response, "manifest")
            .await?;
        if wanted.is_some_and(|wanted| wanted != digest(&manifest)) {
            return Err(failure::changed());
        }
        Ok(manifest)
    }

    /// Reads no more than the blob's stated size, which the caller has checked.
    pub(super) async fn blob(&self, blob: &Blob) -> Result<Vec<u8>> {
        let response = self.get(&format!("blobs/{}", blob.digest), "*/*").await?;
        let bytes = self
            .access
            .connection
            .read(response, blob.size, TRANSFER_DEADLINE)
            .await?;
        if bytes.len() as u64 == blob.size && digest(&bytes) == blob.digest {
            Ok(bytes)
        } else {
            Err(failure::changed())
        }
    }

    /// The digests of the manifests that refer to this one, by the referrers API or the fallback tag.
    ///
    /// They are not filtered by type: under the fallback tag, cosign files its own as empty.
    pub(super) async fn referrers(&self, digest: &str) -> Result<Vec<String>> {
        const WHAT: &str = "list of referrers";
        for path in [
            format!("referrers/{digest}"),
            format!("manifests/{}", digest.replace(':', "-")),
        ] {
            let response = match self.get(&path, &MANIFESTS.join(", ")).await {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                response => response?,
            };
            let index = self.access.connection.document(response, WHAT).await?;
            let index: Index =
                serde_json::from_slice(&index).map_err(|_| failure::malformed(WHAT))?;
            let digests = index.manifests.into_iter().map(|entry| entry.digest);
            return Ok(digests.filter(|digest| is_digest(digest)).collect());
        }
        Ok(Vec::new())
    }

    /// An answer with status 200.
    async fn get(&self, path: &str, accept: &str) -> Result<Response> {
        let connection = &self.access.connection;
        let url = connection.url(&format!("{}/{path}", self.reference.repository()))?;
        let auth = self.auth.lock().clone();
        let mut response = connection.get(url.clone(), accept, &auth).await?;
        // A token may last only a minute.
        if response.status().as_u16() == 401 && matches!(auth, RegistryAuth::Bearer(_)) {
            let auth = self.access.log_in("pull").await?;
            response = connection.get(url, accept, &auth).await?;
            *self.auth.lock() = auth;
        }
        if response.status().as_u16() == 200 {
            Ok(response)
        } else {
            Err(self.access.refusal_in(response).await)
        }
    }
}
