//! Whose signatures count, and whether a cosign signature is one of theirs.
//!
//! A signature is a Sigstore bundle: a DSSE envelope around an in-toto statement that names a
//! manifest. Only what the key has signed is believed, and nothing that the registry says about it.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeferry_base::{Code, Environment, Error, Result};
use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::{self, PemObject};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The start of a bundle's media type, before its version.
pub(super) const BUNDLE: &str = "application/vnd.dev.sigstore.bundle";
const STATEMENT: &str = "application/vnd.in-toto+json";
/// What `cosign sign` states. The same key may attest other things, such as a failed scan.
const SIGNED: &str = "https://sigstore.dev/cosign/sign/v1";
/// The DER that comes before the point in a public key on the curve P-256.
const P256: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\
                      \x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";

/// The config's `trust` key.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trust {
    #[serde(deserialize_with = "some_keys")]
    keys: Vec<PathBuf>,
}

/// An empty list could as well mean "trust nobody" as "check nothing".
fn some_keys<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    let keys = Vec::<String>::deserialize(deserializer)?;
    if keys.is_empty() {
        return Err(D::Error::custom(
            "the list of keys is empty. Name a cosign.pub, or leave out `trust`",
        ));
    }
    Ok(keys.into_iter().map(PathBuf::from).collect())
}

/// A component that a tenant has uploaded.
#[derive(Clone)]
pub struct Upload {
    pub component: Vec<u8>,
    /// In base64, as `cosign sign-blob` makes it.
    pub signature: Option<String>,
}

impl Trust {
    #[must_use]
    pub fn anchored(self, environment: &Environment) -> Self {
        Self {
            keys: self
                .keys
                .iter()
                .map(|path| environment.path(path))
                .collect(),
        }
    }

    pub fn key_files(&self) -> &[PathBuf] {
        &self.keys
    }

    /// With only the keys whose files have the names that `wanted` lists. The error is one that none has.
    pub fn narrowed<'a>(&self, wanted: &'a Self) -> Result<Self, &'a Path> {
        let find = |name: &'a PathBuf| {
            let bare = name.strip_prefix(".").unwrap_or(name).as_os_str();
            self.keys
                .iter()
                .find(|key| key.file_name() == Some(bare))
                .cloned()
                .ok_or(name.as_path())
        };
        Ok(Self {
            keys: wanted.keys.iter().map(find).collect::<Result<_, _>>()?,
        })
    }

    /// Changes when a key does. Fails unless every key can be used.
    pub fn fingerprint(&self) -> Result<blake3::Hash> {
        Ok(blake3::hash(&self.read()?.0.concat()))
    }

    /// An upload's signature is over the component itself. Blocks.
    pub fn check_upload(
        &self,
        Upload {
            component,
            signature,
        }: &Upload,
    ) -> Result<()> {
        let fault = match signature.as_deref().map(|text| STANDARD.decode(text)) {
            None => "it is not signed",
            Some(Ok(signature)) if self.read()?.verify(component, &signature) => return Ok(()),
            Some(_) => "its signature is not that of a trusted key",
        };
        let remedy =
            "Sign it with `cosign sign-blob`, and upload it with the header Nodeferry-Signature";
        Err(Error::new(Code::Unsigned, format!("{fault}. {remedy}")))
    }

    pub(super) fn read(&self) -> Result<Keys> {
        self.keys
            .iter()
            .map(|path| read_key(path))
            .collect::<Result<_>>()
            .map(Keys)
    }
}

fn read_key(path: &Path) -> Result<Vec<u8>> {
    let fault = match SubjectPublicKeyInfoDer::from_pem_file(path) {
        Ok(key) => match key.strip_prefix(P256) {
            Some(point) => return Ok(point.to_vec()),
            None => "it is not an ECDSA P-256 key".to_owned(),
        },
        Err(pem::Error::Io(error)) => error.to_string(),
        Err(_) => "it holds no public key".to_owned(),
    };
    Err(Error::usage(format!(
        "cannot use {} in `trust.keys`: {fault}. Name the cosign.pub that `cosign generate-key-pair` wrote",
        path.display()
    )))
}

/// Points on P-256.
pub(super) struct Keys(Vec<Vec<u8>>);

impl Keys {
    /// Whether one of them has signed the manifest with this digest, by the evidence of `bundle`.
    pub(super) fn have_signed(&self, digest: &str, bundle: &[u8]) -> bool {
        self.statement(bundle).is_some_and(|statement| {
            let mut subjects = statement["subject"].as_array().into_iter().flatten();
            let is_this = |hex: &str| digest.strip_prefix("sha256:") == Some(hex);
            statement["predicateType"] == SIGNED
                && subjects.any(|subject| subject["digest"]["sha256"].as_str().is_some_and(is_this))
        })
    }

    fn statement(&self, bundle: &[u8]) -> Option<Value> {
        let decode = |text: &Value| STANDARD.decode(text.as_str()?).ok();
        let bundle: Value = serde_json::from_slice(bundle).ok()?;
        let envelope = &bundle["dsseEnvelope"];
        let payload = decode(&envelope["payload"])?;
        // cosign writes one signature. The type is signed too, so no other kind of payload verifies.
        let signature = decode(&envelope["signatures"][0]["sig"])?;
        let preamble = format!("DSSEv1 {} {STATEMENT} {} ", STATEMENT.len(), payload.len());
        let message = [preamble.as_bytes(), &payload].concat();
        self.verify(&message, &signature)
            .then(|| serde_json::from_slice(&payload).ok())?
    }

    fn verify(&self, message: &[u8], signature: &[u8]) -> bool {
        let verify =
            |key| UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key).verify(message, signature);
        self.0.iter().any(|key| verify(key).is_ok())
    }
}
