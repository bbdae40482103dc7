//! Bearer tokens: reading one from its file, what it says of itself, and when it needs renewing.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kube::config::AuthInfo;
use serde_json::Value;

use crate::{Error, Result};

/// A token's file is read again this often, since the kubelet and other tools rotate it.
const REREAD: Duration = Duration::from_secs(60);

/// Replaces the user's token file, if any, with the token in it, and says when to read it again. An inline token stands
/// in for a file that cannot be read. kube can do this too, but keeps the line break at the end.
pub(super) fn read_file(user: &mut AuthInfo) -> Result<Option<SystemTime>> {
    let Some(file) = user.token_file.take() else {
        return Ok(None);
    };
    match std::fs::read_to_string(&file) {
        Ok(token) => user.token = Some(token.trim().into()),
        Err(_) if user.token.is_some() => {}
        Err(error) => {
            return Err(Error::Credentials(format!(
                "cannot read the token file {file}: {error}. Log in again"
            )));
        }
    }
    Ok(Some(SystemTime::now() + REREAD + EXPIRY_MARGIN))
}

/// What a JSON Web Token says. Its signature is not checked.
pub(super) fn claim(token: &[u8], name: &str) -> Option<Value> {
    let claims = token.split(|&byte| byte == b'.').nth(1)?;
    let unpadded = claims.split(|&byte| byte == b'=').next()?;
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(unpadded).ok()?).ok()?;
    claims.get(name).cloned()
}

/// Credentials are renewed this long before they expire, so that none expires on its way.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);

pub(super) fn is_expiring(expires: SystemTime) -> bool {
    SystemTime::now() + EXPIRY_MARGIN >= expires
}
