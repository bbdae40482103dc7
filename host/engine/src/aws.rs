//! Finds AWS's keys and region the way that AWS's own tools do, for buckets and for signed requests.
//!
//! aws-config reads the process's own variables and files, and takes no others.

use std::time::{Duration, SystemTime};

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_http_client::tls::{self, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::http::{HttpClient, http_client_fn};
use tokio::sync::Mutex;

use crate::web::root_cause;

/// Keys are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// Those with no expiry are read again this often, so that a long job follows a rotated key.
const REREAD: Duration = Duration::from_secs(900);

/// A named profile is the only source of keys: neither a variable nor the instance's role stands in for it.
pub(crate) async fn load_config(profile: Option<&str>) -> SdkConfig {
    let of_profile = profile
        .iter()
        .fold(ProfileFileRegionProvider::builder(), |builder, name| builder.profile_name(*name));
    // The default chain would wait on the instance's metadata for a region. A wrong guess costs
    // less: the server's first answer corrects it.
    let regions = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(of_profile.build())
        .or_else("us-east-1");
    let region = regions.region().await;
    let client = aws_smithy_http_client::Builder::new()
        .tls_provider(tls::Provider::Rustls(CryptoMode::Ring))
        .build_https();
    // Wrapped, it reads the system's certificates only if a provider makes a request.
    let client = http_client_fn(move |settings, components| client.http_connector(settings, components));
    let loader =
        aws_config::defaults(BehaviorVersion::latest()).region(region.clone()).http_client(client.clone());
    let Some(profile) = profile else { return loader.load().await };
    let settings = ProviderConfig::without_region()
        .with_region(region)
        .with_http_client(client)
        .with_behavior_version(Some(BehaviorVersion::latest()));
    let keys = ProfileFileCredentialsProvider::builder().configure(&settings).profile_name(profile).build();
    loader.profile_name(profile).credentials_provider(keys).load().await
}

/// Why the chain gave no keys.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NoCredentials(String);

/// aws-config's chain, which keeps nothing between calls, behind a cache.
pub(crate) struct Keys {
    chain: Option<SharedCredentialsProvider>,
    profile: Option<String>,
    current: Mutex<Option<(Credentials, SystemTime)>>,
}

impl Keys {
    /// `profile` is the one that `config` was loaded with.
    pub(crate) fn new(config: &SdkConfig, profile: Option<&str>) -> Self {
        let profile = profile.map(str::to_owned).or_else(|| std::env::var("AWS_PROFILE").ok());
        Self { chain: config.credentials_provider(), profile, current: Mutex::new(None) }
    }

    /// The id and the token are fit for a header.
    pub(crate) async fn current(&self) -> Result<Credentials, NoCredentials> {
        let mut current = self.current.lock().await;
        if let Some((keys, _)) = current.as_ref().filter(|(_, until)| SystemTime::now() < *until) {
            return Ok(keys.clone());
        }
        let fresh = self.fetch().await?;
        Ok(current.insert(fresh).0.clone())
    }

    /// Returns keys, and when to ask again.
    async fn fetch(&self) -> Result<(Credentials, SystemTime), NoCredentials> {
        let none_found = || match &self.profile {
            Some(profile) => NoCredentials(format!("the profile {profile:?} is missing, or has none")),
            None => NoCredentials("none were found".to_owned()),
        };
        let chain = self.chain.as_ref().ok_or_else(none_found)?;
        let found = chain.provide_credentials().await.map_err(|error| match error {
            CredentialsError::CredentialsNotLoaded(_) => none_found(),
            other => NoCredentials(root_cause(&other)),
        })?;
        // The signers would panic on these as they made headers of them.
        let sent = [found.access_key_id(), found.session_token().unwrap_or_default()];
        if !sent.iter().all(|text| text.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err(NoCredentials(
                "the key's id or token has a line break or other stray character".into(),
            ));
        }
        let now = SystemTime::now();
        let lifetime = found.expiry().map(|expiry| expiry.duration_since(now).unwrap_or_default());
        let keep = lifetime.map_or(REREAD, |lifetime| lifetime - RENEWAL_MARGIN.min(lifetime / 2));
        Ok((found, now + keep))
    }
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Keys").field("profile", &self.profile).finish_non_exhaustive()
    }
}
