//! A listener's certificate, which can be replaced while it listens.

use std::path::Path;
use std::sync::Arc;

use nodeferry_base::{Error, Result};
use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

#[derive(Clone)]
pub(crate) struct Tls(Arc<RwLock<TlsAcceptor>>);

impl Tls {
    /// A chain of certificates, the server's own first, and its key: both as PEM.
    pub(crate) fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>();
        let chain = chain.ok().filter(|chain| !chain.is_empty());
        let chain = chain.ok_or_else(|| Error::usage("there is no certificate in PEM form"))?;
        // The parser's own message may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| Error::usage("there is no unencrypted private key in PEM form"))?;
        #[allow(deprecated, reason = "ring is the one provider of the workspace")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| {
                Error::usage(format!(
                    "the certificate cannot be used with this key: {error}"
                ))
            })?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Self(Arc::new(RwLock::new(Arc::new(config).into()))))
    }

    pub(crate) fn read(chain: &Path, key: &Path) -> Result<Self> {
        let read = |path: &Path| {
            std::fs::read(path)
                .map_err(|error| Error::usage(format!("cannot read {}: {error}", path.display())))
        };
        Self::from_pem(&read(chain)?, &read(key)?).map_err(|error| {
            error.context(format_args!("{} and {}", chain.display(), key.display()))
        })
    }

    /// Connections that are open keep the old one.
    pub(crate) fn replace(&self, other: &Self) {
        *self.0.write() = other.acceptor();
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.0.read().clone()
    }
}
