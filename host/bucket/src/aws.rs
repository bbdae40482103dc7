//! Finds AWS's keys and region the way that AWS's own tools do, for buckets and for signed requests.
//!
//! aws-config reads the process's own variables and files, and takes no others. So it serves the process's
//! own user, and a server's tenant never comes near it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_http_client::tls;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_runtime_api::client::http::{HttpClient, http_client_fn};
use aws_types::service_config::ServiceConfigKey;
use nodeferry_base::Environment;
use nodeferry_base::text::quoted_cause;
use tokio::sync::Mutex;

const DEFAULT_REGION: &str = "us-east-1";
/// Keys are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// Those with no expiry are read again this often, so that a long job follows a rotated key.
const REREAD: Duration = Duration::from_secs(900);

/// One user's settings for AWS.
pub struct Account {
    pub keys: Arc<Keys>,
    pub region: String,
    settings: Settings,
}

enum Settings {
    OfProcess(Box<SdkConfig>),
    OfTenant(Environment),
}

impl Account {
    pub async fn load(environment: &Environment, profile: Option<&str>) -> Self {
        if environment.tenant().is_some() {
            return Self::of_tenant(environment);
        }
        let config = load_config(profile).await;
        let profile = profile.or_else(|| environment.text("AWS_PROFILE"));
        Self {
            keys: Keys::new(config.credentials_provider(), profile),
            region: config.region().map(ToString::to_string).unwrap_or_default(),
            settings: Settings::OfProcess(config.into()),
        }
    }

    fn of_tenant(environment: &Environment) -> Self {
        let pair = environment
            .text("AWS_ACCESS_KEY_ID")
            .zip(environment.text("AWS_SECRET_ACCESS_KEY"));
        let token = environment.text("AWS_SESSION_TOKEN").map(str::to_owned);
        let keys = pair.map(|(id, secret)| Credentials::new(id, secret, token, None, "tenant"));
        Self {
            keys: Keys::new(keys.map(SharedCredentialsProvider::new), None),
            region: environment
                .text("AWS_REGION")
                .unwrap_or(DEFAULT_REGION)
                .to_owned(),
            settings: Settings::OfTenant(environment.clone()),
        }
    }

    /// `path`, `virtual` or `auto`. The AWS CLI keeps it in the lines below the profile's `s3 =`.
    pub(crate) fn addressing_style(&self) -> Option<String> {
        let setting = self.s3_setting("AWS_S3_ADDRESSING_STYLE", "s3")?;
        let mut nested = setting.lines().filter_map(|line| line.split_once('='));
        let style = nested.find(|(key, _)| key.trim() == "addressing_style");
        Some(
            style
                .map_or(&*setting, |(_, style)| style)
                .trim()
                .to_owned(),
        )
    }

    /// Looks in `VARIABLE_S3`, `VARIABLE`, the profile's S3 section, then the profile.
    pub(crate) fn s3_setting(&self, variable: &str, key: &str) -> Option<String> {
        let config = match &self.settings {
            Settings::OfProcess(config) => config,
            Settings::OfTenant(environment) => {
                return environment.text(variable).map(str::to_owned);
            }
        };
        let key = ServiceConfigKey::builder()
            .service_id("S3")
            .env(variable)
            .profile(key)
            .build()
            .ok()?;
        config
            .service_config()?
            .load_config(key)
            .filter(|value| !value.is_empty())
    }
}

/// A named profile is the only source of keys: neither a variable nor the instance's role stands in for it.
async fn load_config(profile: Option<&str>) -> SdkConfig {
    let of_profile = profile
        .iter()
        .fold(ProfileFileRegionProvider::builder(), |builder, name| {
            builder.profile_name(*name)
        });
    // The default chain would wait on the instance's metadata for a region. A wrong guess costs
    // less: the server's first answer corrects it.
    let regions = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(of_profile.build())
        .or_else(DEFAULT_REGION);
    let region = regions.region().await;
    let client = aws_smithy_http_client::Builder::new()
        .tls_provider(tls::Provider::Rustls(CryptoMode::Ring))
        .build_https();
    // Wrapped, it reads the system's certificates only if a provider makes a request.
    let client =
        http_client_fn(move |settings, components| client.http_connector(settings, components));
    let loader = aws_config::defaults(BehaviorVersion::latest())
        .region(region.clone())
        .http_client(client.clone());
    let Some(profile) = profile else {
        return loader.load().await;
    };
    let settings = ProviderConfig::without_region()
        .with_region(region)
        .with_http_client(client)
        .with_behavior_version(Some(BehaviorVersion::latest()));
    let keys = ProfileFileCredentialsProvider::builder()
        .configure(&settings)
        .profile_name(profile)
        .build();
    loader
        .profile_name(profile)
        .credentials_provider(keys)
        .load()
        .await
}

/// Why the chain gave no keys.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoCredentials(String);

/// aws-config's chain, which keeps nothing between calls, behind a cache.
pub struct Keys {
    chain: Option<SharedCredentialsProvider>,
    profile: Option<String>,
    current: Mutex<Option<(Credentials, SystemTime)>>,
}

impl Keys {
    fn new(chain: Option<SharedCredentialsProvider>, profile: Option<&str>) -> Arc<Self> {
        Arc::new(Self {
            chain,
            profile: profile.map(str::to_owned),
            current: Mutex::new(None),
        })
    }

    pub(crate) fn none() -> Arc<Self> {
        Self::new(None, None)
    }

    /// The id and the token are fit for a header.
    pub async fn current(&self) -> Result<Credentials, NoCredentials> {
        let mut current = self.current.lock().await;
        if let Some((keys, _)) = current
            .as_ref()
            .filter(|(_, until)| SystemTime::now() < *until)
        {
            return Ok(keys.clone());
        }
        let fresh = self.fetch().await?;
        Ok(current.insert(fresh).0.clone())
    }

    /// Returns keys, and when to ask again.
    async fn fetch(&self) -> Result<(Credentials, SystemTime), NoCredentials> {
        let none_found = || match &self.profile {
            Some(profile) => {
                NoCredentials(format!("the profile {profile:?} is missing, or has none"))
            }
            None => NoCredentials("none were found".to_owned()),
        };
        let chain = self.chain.as_ref().ok_or_else(none_found)?;
        let found = chain
            .provide_credentials()
            .await
            .map_err(|error| match error {
                CredentialsError::CredentialsNotLoaded(_) => none_found(),
                other => NoCredentials(quoted_cause(&other)),
            })?;
        // The signers would panic on these as they made headers of them.
        let sent = [
            found.access_key_id(),
            found.session_token().unwrap_or_default(),
        ];
        if !sent
            .iter()
            .all(|text| text.bytes().all(|byte| matches!(byte, b' '..=b'~')))
        {
            return Err(NoCredentials(
                "the key's id or token has a line break or other stray character".into(),
            ));
        }
        let now = SystemTime::now();
        let lifetime = found
            .expiry()
            .map(|expiry| expiry.duration_since(now).unwrap_or_default());
        let keep = lifetime.map_or(REREAD, |lifetime| {
            lifetime - RENEWAL_MARGIN.min(lifetime / 2)
        });
        Ok((found, now + keep))
    }
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Keys")
            .field("profile", &self.profile)
            .finish_non_exhaustive()
    }
}
