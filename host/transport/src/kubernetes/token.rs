//! Reads what a bearer token says of itself, and tells when one needs renewing.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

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
