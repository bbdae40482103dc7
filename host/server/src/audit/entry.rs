//! What the audit log holds, and how it is asked for.

use nodeferry_jobs::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

pub(super) const MOST_READ: u32 = 1000;

/// Entries that come cheap are kept apart from those that someone might want pushed out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// The quota `change_rate` bounds these.
    Change,
    /// A change in the tenant's folder.
    File,
    /// A request that was refused before it did anything, or a read token's.
    Refusal,
}

impl Class {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Change => "change",
            Self::File => "file",
            Self::Refusal => "refusal",
        }
    }

    /// How long an entry is kept, however many follow it.
    pub(crate) fn least_life(self) -> Duration {
        if self == Self::Change {
            Duration::from_hours(30 * 24)
        } else {
            Duration::ZERO
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Entry {
    pub(crate) time: Time,
    /// Whose things were acted on. None for the server as a whole.
    pub(crate) tenant: Option<String>,
    /// The id of the caller's token. None for `nodeferry token`, and for a plugin.
    pub(crate) token: Option<String>,
    /// The address that the request came from. None on a Unix socket.
    #[serde(default)]
    pub(crate) peer: Option<String>,
    /// The request's `X-Forwarded-For`, which is only as true as the proxy that the peer may be.
    #[serde(default)]
    pub(crate) forwarded_for: Option<String>,
    /// An operation's id in the OpenAPI document, `createToken`, `revokeToken`, `resumeToken`,
    /// `denyPlugin`, `refuseReload` or `removeTenant`.
    pub(crate) action: String,
    /// The request's path and query, or a token's id.
    pub(crate) target: String,
    /// The reply's status.
    pub(crate) status: Option<u16>,
    /// What the target does not say, such as the nodes that were created or the reason for a denial.
    pub(crate) detail: Option<String>,
    /// The digest of each plugin that was concerned, with the plugin as configs name it.
    pub(crate) plugins: BTreeMap<String, String>,
}

impl Entry {
    pub(crate) fn new(action: &str, target: &str) -> Self {
        let action = action.to_owned();
        let target = target.to_owned();
        let (tenant, token, peer, forwarded_for, status, detail, plugins) = Default::default();
        Self {
            time: Time::now(),
            tenant,
            token,
            peer,
            forwarded_for,
            action,
            target,
            status,
            detail,
            plugins,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "AuditEntry")]
pub(crate) struct Numbered {
    pub(crate) id: i64,
    #[serde(flatten)]
    pub(crate) entry: Entry,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Query {
    /// Only this tenant's entries.
    pub(crate) tenant: Option<String>,
    /// The entries that follow this id. Without it, the latest.
    pub(crate) after: Option<i64>,
    /// At most 1,000, which is the default.
    pub(crate) limit: Option<u32>,
}

impl Query {
    pub(crate) fn limit(&self) -> u32 {
        self.limit.map_or(MOST_READ, |limit| limit.min(MOST_READ))
    }
}
