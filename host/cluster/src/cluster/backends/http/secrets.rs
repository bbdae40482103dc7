//! Reads a credential's secret, and adds it to a request.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;
use std::time::SystemTime;

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use http::header::{AUTHORIZATION, HeaderValue};
use nodeferry_base::Environment;
use nodeferry_bucket::aws::Account;
use nodeferry_runtime::{AwsSigning, Credential, ErrorKind, Failure, Secret, TokenSource};
use tokio::sync::Mutex;

const MOST_TOKEN_BYTES: u64 = 64 << 10;

type Request = http::Request<Vec<u8>>;

pub(super) struct Secrets {
    environment: Environment,
    /// By profile.
    accounts: Mutex<HashMap<Option<String>, Arc<Account>>>,
}

impl Secrets {
    pub(super) fn new(environment: Environment) -> Self {
        Self {
            environment,
            accounts: Mutex::default(),
        }
    }

    /// Returns the secret texts that the request now holds.
    pub(super) async fn apply(
        &self,
        name: &str,
        credential: &Credential,
        request: &mut Request,
    ) -> Result<Vec<String>, Failure> {
        let applied = match &credential.secret {
            Secret::Token { source, header } => self.token(source).await.and_then(|token| {
                let text = if header.is_some() {
                    token.clone()
                } else {
                    format!("Bearer {token}")
                };
                let mut value = HeaderValue::try_from(text).map_err(|error| error.to_string())?;
                value.set_sensitive(true);
                request
                    .headers_mut()
                    .insert(header.clone().unwrap_or(AUTHORIZATION), value);
                // A header such as `Token abc` may be echoed without its scheme.
                let bare = token
                    .split_once(' ')
                    .map(|(_, bare)| bare.trim().to_owned());
                Ok([token].into_iter().chain(bare).collect())
            }),
            Secret::Aws(signing) => self.sign(signing, request).await,
            Secret::SshKey(_) => Err("it is an SSH key".to_owned()),
        };
        applied.map_err(|cause| {
            Failure::new(
                ErrorKind::Denied,
                format!("cannot use the credential {name}: {cause}"),
            )
        })
    }

    /// Reads the secret, and sends it nowhere.
    pub(super) async fn check(&self, credential: &Credential) -> Result<(), String> {
        match &credential.secret {
            Secret::Token { source, .. } => self.token(source).await.map(drop),
            Secret::Aws(signing) => {
                let keys = self.account(&signing.profile).await.keys.current().await;
                keys.map(drop)
                    .map_err(|cause| format!("there are no AWS keys: {cause}"))
            }
            Secret::SshKey(path) => {
                let opened = tokio::fs::File::open(self.environment.path(path)).await;
                opened
                    .map(drop)
                    .map_err(|error| format!("its `ssh_key` cannot be read: {error}"))
            }
        }
    }

    /// Read for each request, so that a rotated token is followed. A fault quotes neither the variable's name
    /// nor the path: a user may have put the secret itself there.
    async fn token(&self, source: &TokenSource) -> Result<String, String> {
        let text = match source {
            TokenSource::Variable(name) => {
                let value = self.environment.variable(name);
                value
                    .ok_or("the variable that its `env` names is not set")?
                    .to_string_lossy()
                    .into_owned()
            }
            TokenSource::File(path) => {
                let path = self.environment.path(path);
                let read = move || {
                    std::io::read_to_string(std::fs::File::open(path)?.take(MOST_TOKEN_BYTES + 1))
                };
                let text = tokio::task::spawn_blocking(read)
                    .await
                    .map_err(|error| error.to_string())?;
                text.map_err(|error| format!("its `file` cannot be read: {error}"))?
            }
        };
        let token = text.trim();
        if token.is_empty()
            || text.len() as u64 > MOST_TOKEN_BYTES
            || !token.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err(format!(
                "its secret must be one line of ASCII, not empty and at most {} KiB",
                MOST_TOKEN_BYTES >> 10
            ));
        }
        Ok(token.to_owned())
    }

    async fn account(&self, profile: &Option<String>) -> Arc<Account> {
        let mut accounts = self.accounts.lock().await;
        if let Some(account) = accounts.get(profile) {
            return account.clone();
        }
        let account = Arc::new(Account::load(&self.environment, profile.as_deref()).await);
        accounts.insert(profile.clone(), account.clone());
        account
    }

    async fn sign(
        &self,
        signing: &AwsSigning,
        request: &mut Request,
    ) -> Result<Vec<String>, String> {
        let account = self.account(&signing.profile).await;
        let keys = account.keys.current().await.map_err(|cause| {
            format!("there are no AWS keys: {cause}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile")
        })?;
        let token = keys.session_token().map(str::to_owned);
        let region = signing
            .region
            .as_deref()
            .or_else(|| region_in(request.uri().host()?))
            .unwrap_or(&account.region);
        if !region.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!(
                "{region:?} is not a region: check AWS_REGION and the profile"
            ));
        }
        let identity = keys.into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name(signing.service())
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()
            .map_err(|error| error.to_string())?;
        let headers: Result<Vec<_>, _> = request
            .headers()
            .iter()
            .map(|(name, value)| value.to_str().map(|value| (name.as_str(), value)))
            .collect();
        let headers = headers.map_err(|_| "a signed request's headers must be ASCII")?;
        let method = request.method().as_str();
        let body = SignableBody::Bytes(request.body());
        let signed =
            SignableRequest::new(method, request.uri().to_string(), headers.into_iter(), body)
                .and_then(|signable| sign(signable, &parameters.into()));
        let (instructions, signature) = signed.map_err(|error| error.to_string())?.into_parts();
        instructions.apply_to_request_http1x(request);
        Ok([signature].into_iter().chain(token).collect())
    }
}

/// The label that is shaped like `eu-west-1`, in one of AWS's own names.
fn region_in(host: &str) -> Option<&str> {
    let rest = [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"]
        .iter()
        .find_map(|domain| host.strip_suffix(domain))?;
    rest.rsplit('.').find(|label| {
        let parts: Vec<&str> = label.split('-').collect();
        matches!(parts[..], [area, _, .., number] if area.len() == 2 && number.parse::<u8>().is_ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_read_from_a_name_of_aws() {
        assert_eq!(
            region_in("ec2.us-gov-west-1.amazonaws.com"),
            Some("us-gov-west-1")
        );
        assert_eq!(
            region_in("vpce-1-a.ec2.eu-west-1.vpce.amazonaws.com"),
            Some("eu-west-1")
        );
        assert_eq!(region_in("iam.amazonaws.com"), None);
        assert_eq!(region_in("ec2.eu-west-1.example.com"), None);
    }
}
