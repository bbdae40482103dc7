//! Tokens. Only the hash of one is stored.

mod check;
mod issue;

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use nodeferry_base::{Error, Result};
use nodeferry_jobs::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use self::check::Tokens;
pub use self::issue::{create, list, resume, revoke};

/// Lets a secret scanner know one.
const PREFIX: &str = "nft_";

/// BLAKE3 of a secret. That is 256 random bits, so a slow hash would add nothing.
pub(crate) type Hash = [u8; 32];

/// Each may do all that those before it may.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Read,
    Write,
    Operator,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Operator => "operator",
        })
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::Read, Self::Write, Self::Operator];
        all.into_iter()
            .find(|role| role.to_string() == text)
            .ok_or("write read, write or operator")
    }
}

/// What a secret stands for. Nothing here is secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    pub id: String,
    /// Whom or what it is for, in the operator's words.
    pub name: Option<String>,
    /// None for an operator's, which is server-wide.
    pub tenant: Option<String>,
    pub role: Role,
    /// If given, the only cluster that it reaches.
    pub cluster: Option<String>,
    /// If given, the only folder that it reaches, as a relative path in the tenant's.
    pub folder: Option<String>,
    pub created: Time,
    pub expires: Option<Time>,
    /// It came out of a backup, so it may have been revoked since. It is refused until it is resumed.
    #[serde(default)]
    pub suspended: bool,
}

impl Token {
    /// With a new id, held to nothing, and with no end.
    pub fn new(tenant: Option<String>, role: Role) -> Result<Self> {
        let id = format!("{:016x}", u64::from_le_bytes(random()?));
        Ok(Self {
            id,
            name: None,
            tenant,
            role,
            cluster: None,
            folder: None,
            created: Time::now(),
            expires: None,
            suspended: false,
        })
    }

    pub fn has_expired(&self) -> bool {
        self.expires
            .is_some_and(|Time(end)| end <= SystemTime::now())
    }
}

pub(crate) fn new_secret() -> Result<String> {
    Ok(format!(
        "{PREFIX}{}",
        URL_SAFE_NO_PAD.encode(random::<32>()?)
    ))
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::failure(format!("cannot get random bytes: {error}")))?;
    Ok(bytes)
}

fn hash(secret: &str) -> Hash {
    blake3::hash(secret.as_bytes()).into()
}
