//! Who did what, and through which plugins.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nodeferry_engine::Result;
use nodeferry_engine::job::Time;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::store::Store;

/// For each tenant and class, so that a busy one pushes out nobody's entries but its own.
const MOST_KEPT: u32 = 10_000;
/// How long a reply waits for its entry.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const MOST_READ: u32 = 1000;
/// A caller chooses the text of a path and, in part, of an error.
const LONGEST_TEXT: usize = 1024;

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
        if self == Self::Change { Duration::from_hours(30 * 24) } else { Duration::ZERO }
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
        let (action, target) = (action.to_owned(), target.to_owned());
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

#[derive(Clone)]
pub(crate) struct Audit {
    store: Arc<dyn Store>,
    waiting: Arc<Mutex<Vec<(Class, Entry)>>>,
    writing: Arc<tokio::sync::Mutex<()>>,
    retrying: Arc<tokio::sync::Mutex<()>>,
}

impl Audit {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, waiting: Arc::default(), writing: Arc::default(), retrying: Arc::default() }
    }

    /// Also logs the entry, for a collector to keep longer than the store does.
    pub(crate) async fn record(&self, class: Class, mut entry: Entry) {
        for text in [&mut entry.target].into_iter().chain(&mut entry.detail).chain(&mut entry.forwarded_for) {
            text.truncate(text.floor_char_boundary(LONGEST_TEXT));
        }
        let Entry { tenant, token, peer, forwarded_for, action, target, status, detail, plugins, .. } =
            &entry;
        let plugins = plugins.keys().map(String::as_str).collect::<Vec<_>>().join(" ");
        tracing::info!(parent: None, tenant, token, peer, forwarded_for, action, path = target, status, detail, plugins, "audit");
        self.keep(class, entry).await;
    }

    /// Returns once the entry is durable, or the store has failed: the deed is done by now, so the entry
    /// then waits in memory. Those that arrive during one write share the next.
    pub(crate) async fn keep(&self, class: Class, entry: Entry) {
        self.waiting.lock().push((class, entry));
        let (audit, (tried, first_try)) = (self.clone(), oneshot::channel());
        // A task of its own, since a caller that hangs up must not take others' entries with it.
        tokio::spawn(async move {
            let is_written = audit.write().await;
            _ = tried.send(());
            if let (false, Ok(_alone)) = (is_written, audit.retrying.try_lock()) {
                while !audit.write().await {
                    sleep(RETRY).await;
                }
            }
        });
        _ = timeout(PATIENCE, first_try).await;
    }

    /// Returns whether nothing is left waiting.
    async fn write(&self) -> bool {
        let _turn = self.writing.lock().await;
        let mut entries = std::mem::take(&mut *self.waiting.lock());
        if entries.is_empty() {
            return true;
        }
        let Err(error) = self.store.add_audit(entries.clone(), MOST_KEPT).await else { return true };
        tracing::error!("cannot add to the audit log: {error}");
        let mut waiting = self.waiting.lock();
        entries.append(&mut waiting);
        if entries.len() > MOST_KEPT as usize {
            entries.retain(|(class, _)| *class == Class::Change);
            entries.truncate(MOST_KEPT as usize);
        }
        *waiting = entries;
        false
    }

    /// Oldest first.
    pub(crate) async fn read(&self, query: Query) -> Result<Vec<Numbered>> {
        self.store.audit(query).await
    }
}
