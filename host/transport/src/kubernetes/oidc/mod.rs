//! Renews the tokens of a kubeconfig's `auth-provider: oidc`, and saves them where they came from.
//!
//! kube keeps renewed tokens only in memory. Many issuers accept a refresh token once, so that would
//! leave kubectl, and the next nodeferry, with a token that is spent.

mod edit;
mod file;
mod issuer;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use kube::config::AuthInfo;
use nodeferry_base::proxy::Proxies;
use parking_lot::RwLock;

use self::file::KubeconfigFile;
use self::issuer::Tokens;
use super::kubeconfig::Kubeconfig;
use super::token::claim;
use super::token::is_expiring;
use super::{Settings, Target};
use crate::{Error, Result};

const ID_TOKEN: &str = "id-token";
const REFRESH_TOKEN: &str = "refresh-token";

/// Held for reading from when a refresh token is sent until its successor is saved.
static RENEWING: RwLock<()> = RwLock::new(());

/// Waits until every token that was renewed is saved, and lets no renewal begin. Call it just
/// before the process exits.
pub fn finish_renewals() {
    std::mem::forget(RENEWING.write());
}

/// The `config` of a user's `auth-provider: oidc`.
struct Login(HashMap<String, String>);

impl Login {
    fn of(user: &AuthInfo) -> Option<Self> {
        let provider = user
            .auth_provider
            .as_ref()
            .filter(|provider| provider.name == "oidc")?;
        Some(Self(provider.config.clone()))
    }

    /// That of the user called `name` in the text of a kubeconfig.
    fn in_text(text: &str, name: &str) -> Option<Self> {
        Self::of(&Kubeconfig::from_text(text).ok()?.user(name).ok()?)
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0
            .get(key)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    fn valid_id_token(&self) -> Option<String> {
        let token = self.get(ID_TOKEN)?;
        expiry(token)
            .filter(|expires| !is_expiring(*expires))
            .map(|_| token.to_owned())
    }
}

fn expiry(id_token: &str) -> Option<SystemTime> {
    let seconds = claim(id_token.as_bytes(), "exp")?.as_f64()?;
    UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}

/// The user's ID token, valid or not.
pub(super) fn id_token(user: &AuthInfo) -> Option<String> {
    Login::of(user)?.get(ID_TOKEN).map(str::to_owned)
}

/// Replaces the user's OIDC login, if any, with a valid ID token, and says when that expires.
pub(super) async fn apply(
    user: &mut AuthInfo,
    settings: &Settings,
    target: &Target,
) -> Result<Option<SystemTime>> {
    let Some(login) = Login::of(user) else {
        return Ok(None);
    };
    let token = match login.valid_id_token() {
        Some(token) => token,
        None => {
            let (path, name) = settings.source_of_user(target)?;
            renew_uninterrupted(path, name, settings.proxies.clone())
                .await
                .map_err(|cause| {
                    Error::Credentials(format!("cannot renew your OIDC login: {cause}"))
                })?
        }
    };
    let expires = expiry(&token);
    user.auth_provider = None;
    user.username = None;
    user.password = None;
    user.token = Some(token.into());
    Ok(expires)
}

/// Renews on a thread of its own, which saves the new tokens even if the request is cancelled.
async fn renew_uninterrupted(
    path: PathBuf,
    user: String,
    proxies: Proxies,
) -> Result<String, String> {
    tokio::task::spawn_blocking(move || renew(&path, &user, &proxies))
        .await
        .map_err(|error| error.to_string())?
}

/// Returns a valid ID token. Blocks.
fn renew(path: &Path, user: &str, proxies: &Proxies) -> Result<String, String> {
    let unsavable = |cause: String| {
        format!(
            "new tokens could not be saved in {}, so its refresh token is left unused: {cause}",
            path.display()
        )
    };
    let file = KubeconfigFile::take_turn(path).map_err(unsavable)?;
    let read = || {
        Login::in_text(&file.read()?, user)
            .ok_or("the kubeconfig has changed. Try again".to_owned())
    };
    let login = read()?;
    // Another process may have renewed it while this one waited for its turn.
    if let Some(token) = login.valid_id_token() {
        return Ok(token);
    }
    let refresh_token = login
        .get(REFRESH_TOKEN)
        .ok_or("the kubeconfig has no refresh-token. Log in again")?;

    let _renewing = RENEWING.read();
    file.update(|text| rehearse(text, user))
        .map_err(unsavable)?;
    let tokens = match issuer::exchange(&login, refresh_token, proxies) {
        Ok(tokens) => tokens,
        // kubectl does not wait for its turn, and may have used the token first.
        Err(cause) => return read()?.valid_id_token().ok_or(cause),
    };
    file.update_despite_lock(|text| with_tokens(text, user, refresh_token, &tokens))
        .map_err(|cause| {
            format!(
                "the new tokens could not be saved in {}: {cause}. Then log in again",
                path.display()
            )
        })?;
    tokens
        .id_token
        .ok_or("the issuer gave no ID token. Log in again, with the scope `openid`".to_owned())
}

/// Checks that both tokens can be replaced in `text`, and returns it unchanged.
fn rehearse(text: &str, user: &str) -> Result<String, String> {
    for key in [ID_TOKEN, REFRESH_TOKEN] {
        edit::set(text, user, key, "rehearsal")?;
    }
    Ok(text.to_owned())
}

/// `text` with the tokens that were given for `spent`. A login that has taken its place is kept.
fn with_tokens(text: &str, user: &str, spent: &str, tokens: &Tokens) -> Result<String, String> {
    let mut text = text.to_owned();
    if Login::in_text(&text, user).is_none_or(|login| login.get(REFRESH_TOKEN) != Some(spent)) {
        return Ok(text);
    }
    for (key, token) in [
        (ID_TOKEN, &tokens.id_token),
        (REFRESH_TOKEN, &tokens.refresh_token),
    ] {
        if let Some(token) = token.as_deref().filter(|token| !token.is_empty()) {
            text = edit::set(&text, user, key, token)?;
        }
    }
    Ok(text)
}
