//! TLS 1.3 between two one-time keys, each end accepting only the other's (RFC 7250).

use std::io;
use std::sync::Arc;

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::{cipher_suite, kx_group};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, ServerConfig,
    SignatureScheme,
};

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it keeps the agent small"
)]
pub(crate) fn ring_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// A one-time Ed25519 key.
pub(super) struct Identity {
    key: Arc<CertifiedKey>,
    public: Vec<u8>,
    provider: Arc<CryptoProvider>,
}

impl Identity {
    pub(super) fn generate() -> io::Result<Self> {
        Self::of(&Self::new_private_key()?)
    }

    pub(super) fn new_private_key() -> io::Result<Vec<u8>> {
        let pkcs8 =
            ring::signature::Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new());
        Ok(pkcs8
            .map_err(|_| io::Error::other("cannot generate a key"))?
            .as_ref()
            .to_vec())
    }

    pub(super) fn of(private_key: &[u8]) -> io::Result<Self> {
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![kx_group::X25519],
            ..ring_provider()
        });

        let private = PrivatePkcs8KeyDer::from(private_key.to_vec());
        let signer = provider
            .key_provider
            .load_private_key(private.into())
            .map_err(io::Error::other)?;
        let public = signer
            .public_key()
            .ok_or_else(|| io::Error::other("the key has no public half"))?
            .to_vec();
        Ok(Self {
            key: Arc::new(CertifiedKey::new(vec![public.clone().into()], signer)),
            public,
            provider,
        })
    }

    pub(super) fn public_key(&self) -> Vec<u8> {
        self.public.clone()
    }

    pub(super) fn client(self, server_key: Vec<u8>) -> io::Result<Arc<ClientConfig>> {
        let config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Pinned {
                key: server_key,
                provider: self.provider,
            }))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.key)));
        Ok(Arc::new(config))
    }

    pub(super) fn server(self, client_key: Vec<u8>) -> io::Result<Arc<ServerConfig>> {
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(Arc::new(Pinned {
                key: client_key,
                provider: self.provider,
            }))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.key)));
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

#[derive(Debug)]
struct Pinned {
    key: Vec<u8>,
    provider: Arc<CryptoProvider>,
}

type Verified<T> = Result<T, rustls::Error>;

impl Pinned {
    fn check_key(&self, presented: &[u8]) -> Verified<()> {
        if presented == self.key {
            Ok(())
        } else {
            Err(CertificateError::UnknownIssuer.into())
        }
    }

    fn check_signature(
        &self,
        message: &[u8],
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &self.key[..].into(), signature, algorithms)
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Verified<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Verified<HandshakeSignatureValid> {
            self.check_signature(message, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        self.check_key(key)
            .map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Pinned {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Verified<ClientCertVerified> {
        self.check_key(key)
            .map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
