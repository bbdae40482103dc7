//! Whom the API server takes a client for, as far as can be told without asking it.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::token::claim;
use super::{Settings, oidc};
use crate::Result;

/// Whom to act as. The credentials need the verb `impersonate` on these.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Impersonation {
    pub user: String,
    #[serde(default)]
    pub groups: Vec<String>,
}

/// Who acts, and where. Settings with equal ones act as the same user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principal {
    /// Empty for the cluster that this process runs in.
    pub server: String,
    /// The name where that is known, and otherwise a digest of the credentials.
    pub user: String,
}

impl Settings {
    /// Blocks.
    pub fn principal(&self) -> Result<Principal> {
        let impersonated = self
            .impersonate
            .as_ref()
            .map(|impersonation| impersonation.user.clone());
        let Some(selection) = self.selection()? else {
            return Ok(Principal {
                server: String::new(),
                user: impersonated.ok_or_else(|| self.missing())?,
            });
        };
        let server = selection.cluster.server.unwrap_or_default();
        let own = || identity_of(selection.user);
        Ok(Principal {
            server: server.trim_end_matches('/').to_owned(),
            user: impersonated.unwrap_or_else(own),
        })
    }
}

fn identity_of(user: AuthInfo) -> String {
    let read = |path: Option<String>| fs::read(Path::new(&path?)).ok();
    let token =
        oidc::id_token(&user).or_else(|| Some(user.token.as_ref()?.expose_secret().to_owned()));
    let token = token
        .map(String::into_bytes)
        .or_else(|| read(user.token_file));
    let token = token.as_deref().unwrap_or_default().trim_ascii();
    let certificate = user
        .client_certificate_data
        .and_then(|data| STANDARD.decode(data).ok());
    let certificate = certificate
        .or_else(|| read(user.client_certificate))
        .unwrap_or_default();
    user.impersonate
        .or_else(|| subject(token))
        .unwrap_or_else(|| {
            // As a value, since the keys of a provider's config come in any order.
            let programs =
                serde_json::json!([user.username, user.exec, user.auth_provider]).to_string();
            blake3::hash(&[token, certificate.trim_ascii(), programs.as_bytes()].join(&0))
                .to_hex()
                .to_string()
        })
}

/// A service account or an OIDC user has many tokens, and each names it.
fn subject(token: &[u8]) -> Option<String> {
    Some(claim(token, "sub")?.as_str()?.to_owned())
}
