//! Trusts the certificates that a user names, as kubectl and the AWS CLI do.
//!
//! rustls takes them only as authorities. Those tools also accept a server whose own certificate is among them, which is
//! how a self-signed one from `openssl req -x509` is used.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::web::cryptography;

/// The only certificates to trust.
#[derive(Debug)]
pub struct Pinned {
    certificates: Vec<CertificateDer<'static>>,
    as_authorities: Arc<WebPkiServerVerifier>,
}

impl Pinned {
    /// Returns None if `pem` holds no certificate that can be read.
    pub fn from_pem(pem: &[u8]) -> Option<Self> {
        Self::new(CertificateDer::pem_slice_iter(pem).flatten().collect())
    }

    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Option<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Some(Self {
            certificates,
            as_authorities: WebPkiServerVerifier::builder_with_provider(
                roots.into(),
                cryptography().into(),
            )
            .build()
            .ok()?,
        })
    }

    pub fn client_config(self) -> ClientConfig {
        #[expect(
            clippy::expect_used,
            reason = "ring has cipher suites for the default versions"
        )]
        let builder = ClientConfig::builder_with_provider(cryptography().into())
            .with_safe_default_protocol_versions()
            .expect("ring speaks TLS");
        builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_no_client_auth()
    }
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verifier = &self.as_authorities;
        match verifier.verify_server_cert(own, intermediates, name, ocsp, now) {
            // Its dates are checked before either of these is found. `Other` is for one that is marked as an authority.
            Err(Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::Other(_),
            )) if self.certificates.iter().any(|pinned| pinned[..] == own[..]) => {
                verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.as_authorities
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.as_authorities
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.as_authorities.supported_verify_schemes()
    }
}
