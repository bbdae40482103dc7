//! TLS to the API server.
//!
//! kube's own set-up has rustls parse the client's certificate, which fails for X.509 version 1. That
//! is what `openssl x509 -req` long made by default, and what the API server and kubectl accept.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use kube::Config;
use kube::client::ConfigExt;
use nodeferry_base::trust::Pinned;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use secrecy::ExposeSecret;
use tower::BoxError;

pub(super) fn settings(config: &Config) -> Result<ClientConfig, BoxError> {
    let mut anonymous = config.clone();
    let user = std::mem::take(&mut anonymous.auth_info);
    // kube reads a pod's own authority again as it is rotated.
    let is_pinned = !config.accept_invalid_certs && config.root_cert_file.is_none();
    let mut tls = match config.root_cert.clone().filter(|_| is_pinned) {
        Some(roots) => Pinned::new(roots.into_iter().map(CertificateDer::from).collect())
            .ok_or("the certificate authority is not a certificate in PEM")?
            .client_config(),
        None => anonymous.rustls_client_config()?,
    };

    let certificate = read(
        user.client_certificate_data.as_deref(),
        user.client_certificate.as_deref(),
    )?;
    let key = read(
        user.client_key_data
            .as_ref()
            .map(ExposeSecret::expose_secret),
        user.client_key.as_deref(),
    )?;
    if let Some(certificate) = certificate {
        let chain = CertificateDer::pem_slice_iter(&certificate).collect::<Result<Vec<_>, _>>();
        let chain = chain
            .ok()
            .filter(|chain| !chain.is_empty())
            .ok_or("the client certificate is not PEM")?;
        let key = key.ok_or("the client certificate has no key")?;
        // The parser's own message may quote the key.
        let key = PrivateKeyDer::from_pem_slice(&key)
            .map_err(|_| "the client key is not unencrypted PEM")?;
        let key = tls.crypto_provider().key_provider.load_private_key(key)?;
        tls.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
    }
    Ok(tls)
}

/// Adds TLS to the connections of `dialler` that are for an `https` URL. `name` replaces the URL's.
pub(super) fn over<Dialler>(
    dialler: Dialler,
    tls: ClientConfig,
    name: Option<String>,
) -> Result<HttpsConnector<Dialler>, BoxError> {
    let mut builder = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http();
    if let Some(name) = name {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    Ok(builder.enable_http1().wrap_connector(dialler))
}

/// What a kubeconfig gives either in place or as the name of a file.
pub(super) fn read(base64: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>, BoxError> {
    Ok(match (base64, file) {
        (Some(text), _) => Some(STANDARD.decode(text.split_whitespace().collect::<String>())?),
        (None, Some(file)) => {
            Some(std::fs::read(file).map_err(|error| format!("cannot read {file}: {error}"))?)
        }
        (None, None) => None,
    })
}
