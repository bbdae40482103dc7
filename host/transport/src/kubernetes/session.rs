//! A client that holds one set of credentials.

use std::time::{Instant, SystemTime};

use kube::{Client, Config};

use super::client::client;
use super::token::{self, is_expiring};
use super::{Settings, Target, credential_plugin, oidc};
use crate::{Error, Result};

pub(super) struct Session {
    pub(super) client: Client,
    pub(super) opened: Instant,
    expires: Option<SystemTime>,
}

impl Session {
    pub(super) async fn open(
        mut config: Config,
        settings: &Settings,
        target: &Target,
    ) -> Result<Self> {
        let file_expires = token::read_file(&mut config.auth_info)?;
        let login_expires = oidc::apply(&mut config.auth_info, settings, target).await?;
        let plugin_expires =
            credential_plugin::apply(&mut config.auth_info, settings.audience).await?;
        let expires = login_expires.or(plugin_expires).or(file_expires);
        let client = client(config).map_err(|error| {
            Error::Credentials(format!(
                "cannot use the kubeconfig's certificates or credentials: {error}"
            ))
        })?;
        Ok(Self {
            client,
            opened: Instant::now(),
            expires,
        })
    }

    pub(super) fn is_expiring(&self) -> bool {
        self.expires.is_some_and(is_expiring)
    }
}
