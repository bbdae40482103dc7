//! Connects to Google Cloud Storage with the application's default credentials.

use std::ffi::OsString;
use std::time::Duration;

use nodeferry_base::Environment;
use nodeferry_base::text::quoted_cause;
use object_store::gcp::GoogleCloudStorageBuilder;
use tokio::time::timeout;

use super::http::{Http, Trust};
use super::{Client, is_anonymous, retries};
use crate::BucketUrl;
use crate::error::{Error, Result};

/// Away from Google's cloud, the chain ends at a metadata server that may never answer.
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn connect(environment: &Environment, url: &BucketUrl) -> Result<Client> {
    let no_credentials = |cause| Error::NoCredentials {
        url: url.clone(),
        cause,
    };
    let http = Http::new(Trust::System).map_err(|error| Error::Settings {
        url: url.clone(),
        cause: quoted_cause(&error),
    })?;
    let builder = match (
        environment.tenant(),
        environment.text("GOOGLE_APPLICATION_CREDENTIALS"),
    ) {
        (None, _) if is_anonymous(environment) => {
            GoogleCloudStorageBuilder::new().with_skip_signature(true)
        }
        (None, _) => of_user(environment),
        (Some(_), Some(file)) => GoogleCloudStorageBuilder::new().with_service_account_path(file),
        // The builder would go on to the server's own login, and its instance's.
        (Some(_), None) => return Err(no_credentials("none were found".to_owned())),
    };
    let store = builder
        .with_bucket_name(&url.bucket)
        .with_http_connector(http.clone())
        .with_retry(retries())
        .build()
        .map_err(|error| {
            no_credentials(format!(
                "cannot read the credentials file: {}",
                quoted_cause(&error)
            ))
        })?;
    let log_in = async {
        if !is_anonymous(environment) {
            store.credentials().get_credential().await?;
        }
        Ok::<_, object_store::Error>(())
    };
    match timeout(CREDENTIALS_TIMEOUT, log_in).await {
        Ok(Ok(())) => Ok(Client {
            backend: Box::new(store),
            url: url.clone(),
            endpoint: "gs:".into(),
            is_regional: false,
            region: None,
            http,
            certificates: None,
            origin: Default::default(),
        }),
        Ok(Err(error)) => Err(no_credentials(quoted_cause(&error))),
        Err(_) => Err(no_credentials("none were found".to_owned())),
    }
}

/// The builder's own `from_env` would also take a variable named `SERVICE_ACCOUNT` for the path of a key.
fn of_user(environment: &Environment) -> GoogleCloudStorageBuilder {
    let setting = |(name, value): (&OsString, &OsString)| {
        let name = name.to_str().filter(|name| name.starts_with("GOOGLE_"))?;
        Some((
            name.to_lowercase().parse().ok()?,
            value.to_str()?.to_owned(),
        ))
    };
    let settings = environment.variables().filter_map(setting);
    settings.fold(GoogleCloudStorageBuilder::new(), |builder, (key, value)| {
        builder.with_config(key, value)
    })
}
