//! Finds S3's credentials, region and endpoint the way that AWS's own tools do.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_http_client::tls::{self, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::http::{HttpClient, http_client_fn};
use aws_types::service_config::ServiceConfigKey;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AwsCredential};
use tokio::sync::Mutex;
use url::Url;

use super::http::{Http, Trust};
use super::{Store, retries};
use crate::bucket::BucketUrl;
use crate::bucket::error::{Error, Result, root_cause};

/// Credentials are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// Those with no expiry are read again this often, so that a long job follows a rotated key.
const REREAD: Duration = Duration::from_secs(900);

/// `region` overrides the configured one, once the server has named the right one.
pub(super) async fn connect(url: &BucketUrl, region: Option<&str>) -> Result<Store> {
    let settings = |cause: String| Error::Settings { url: url.clone(), cause };
    let config = load_config().await;
    let region = region.or(config.region().map(AsRef::as_ref)).unwrap_or_default().to_owned();
    if region.is_empty() || !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err(settings(format!("{region:?} is not a region: check AWS_REGION and the profile")));
    }

    let custom = setting(&config, "AWS_ENDPOINT_URL", "endpoint_url");
    // A dot in the bucket's name would not match the certificate of a host named after it.
    let named_host = custom.is_none() && url.bucket.chars().all(|c| !c.is_uppercase() && !"._".contains(c));
    let endpoint = match &custom {
        Some(custom) => parse_endpoint(custom).map_err(settings)?,
        None => {
            let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
            let bucket = if named_host { format!("{}.", url.bucket) } else { String::new() };
            format!("https://{bucket}s3.{region}.{domain}")
        }
    };
    let encrypted = endpoint.starts_with("https:");
    let trust = match setting(&config, "AWS_CA_BUNDLE", "ca_bundle") {
        _ if !encrypted => Trust::Only(Vec::new()),
        Some(path) => Trust::Only(read_certificates(&path).map_err(settings)?),
        None => Trust::System,
    };

    let credentials = Credentials { chain: config.credentials_provider(), current: Mutex::new(None) };
    let store = AmazonS3Builder::new()
        .with_bucket_name(&url.bucket)
        .with_region(&region)
        .with_endpoint(&endpoint)
        .with_virtual_hosted_style_request(named_host)
        .with_credentials(Arc::new(credentials))
        // TLS protects the bytes already. Without it, their signed hash does.
        .with_unsigned_payload(encrypted)
        .with_http_connector(Http::new(trust).map_err(|error| settings(root_cause(&error)))?)
        .with_retry(retries())
        .build()
        .map_err(|error| settings(root_cause(&error)))?;
    Ok(Store { backend: Box::new(store), url: url.clone(), endpoint, region: Some(region) })
}

async fn load_config() -> SdkConfig {
    // The default chain would wait on the instance's metadata for a region. A wrong guess costs
    // less: the server's first answer corrects it.
    let region = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new())
        .or_else("us-east-1");
    let client = aws_smithy_http_client::Builder::new()
        .tls_provider(tls::Provider::Rustls(CryptoMode::Ring))
        .build_https();
    // Wrapped, it reads the system's certificates only if a provider makes a request.
    let client = http_client_fn(move |settings, components| client.http_connector(settings, components));
    aws_config::defaults(BehaviorVersion::latest()).region(region).http_client(client).load().await
}

/// Looks in `VARIABLE_S3`, `VARIABLE`, the profile's S3 section, then the profile.
fn setting(config: &SdkConfig, variable: &str, key: &str) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3").env(variable).profile(key).build().ok()?;
    config.service_config()?.load_config(key).filter(|value| !value.is_empty())
}

fn parse_endpoint(text: &str) -> Result<String, String> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && (url.username(), url.password(), url.query(), url.fragment()) == ("", None, None, None)
            && url.as_str().parse::<http::Uri>().is_ok()
    };
    match Url::parse(text) {
        Ok(url) if is_plain(&url) => Ok(url.as_str().trim_end_matches('/').to_owned()),
        _ => {
            Err("the endpoint must look like https://HOST[:PORT]: check AWS_ENDPOINT_URL and the profile"
                .into())
        }
    }
}

fn read_certificates(path: &str) -> Result<Vec<reqwest::Certificate>, String> {
    let unreadable = |cause: String| format!("cannot read the CA bundle {path:?}: {cause}");
    let pem = std::fs::read(path).map_err(|error| unreadable(error.to_string()))?;
    reqwest::Certificate::from_pem_bundle(&pem).map_err(|error| unreadable(root_cause(&error)))
}

/// Why the chain gave no credentials.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NoCredentials(String);

/// aws-config's chain, which keeps nothing between calls, behind a cache.
#[derive(Debug)]
struct Credentials {
    chain: Option<SharedCredentialsProvider>,
    current: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

impl Credentials {
    /// Returns credentials, and when to ask again.
    async fn fetch(&self) -> Result<(Arc<AwsCredential>, SystemTime), NoCredentials> {
        let none_found = || match std::env::var("AWS_PROFILE") {
            Ok(profile) => NoCredentials(format!("the profile {profile:?} is missing, or has none")),
            Err(_) => NoCredentials("none were found".to_owned()),
        };
        let chain = self.chain.as_ref().ok_or_else(none_found)?;
        let found = chain.provide_credentials().await.map_err(|error| match error {
            CredentialsError::CredentialsNotLoaded(_) => none_found(),
            other => NoCredentials(root_cause(&other)),
        })?;
        // object_store would panic on these as it made headers of them.
        let sent = [found.access_key_id(), found.session_token().unwrap_or_default()];
        if !sent.iter().all(|text| text.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err(NoCredentials(
                "the key's id or token has a line break or other stray character".into(),
            ));
        }
        let now = SystemTime::now();
        let lifetime = found.expiry().map(|expiry| expiry.duration_since(now).unwrap_or_default());
        let keep = lifetime.map_or(REREAD, |lifetime| lifetime - RENEWAL_MARGIN.min(lifetime / 2));
        let credential = AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(str::to_owned),
        };
        Ok((Arc::new(credential), now + keep))
    }
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if let Some((credential, _)) = current.as_ref().filter(|(_, until)| SystemTime::now() < *until) {
            return Ok(credential.clone());
        }
        let fresh = self.fetch().await;
        let fresh =
            fresh.map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
        Ok(current.insert(fresh).0.clone())
    }
}
