//! Who did what, and through which plugins.

use std::collections::BTreeMap;
use std::sync::Arc;

use nodeferry_engine::Result;
use nodeferry_engine::job::Time;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store::Store;

/// For each tenant, so that a busy one pushes out nobody's entries but its own.
const MOST_KEPT: u32 = 10_000;
const MOST_READ: u32 = 1000;
/// A caller chooses the text of a path and, in part, of an error.
const LONGEST_TEXT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Entry {
    pub(crate) time: Time,
    /// Whose things were acted on. None for the server as a whole.
    pub(crate) tenant: Option<String>,
    /// The id of the caller's token. None for `nodeferry token`, and for a plugin.
    pub(crate) token: Option<String>,
    /// An operation's id in the OpenAPI document, `createToken`, `revokeToken` or `denyPlugin`.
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
        let (tenant, token, status, detail, plugins) = Default::default();
        Self { time: Time::now(), tenant, token, action, target, status, detail, plugins }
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
    waiting: Arc<Mutex<Vec<Entry>>>,
    writing: Arc<tokio::sync::Mutex<()>>,
}

impl Audit {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, waiting: Arc::default(), writing: Arc::default() }
    }

    /// Also logs the entry, for a collector to keep longer than the store does.
    pub(crate) async fn record(&self, mut entry: Entry) {
        for text in [&mut entry.target].into_iter().chain(&mut entry.detail) {
            text.truncate(text.floor_char_boundary(LONGEST_TEXT));
        }
        let Entry { tenant, token, action, target, status, detail, plugins, .. } = &entry;
        let plugins = plugins.keys().map(String::as_str).collect::<Vec<_>>().join(" ");
        tracing::info!(parent: None, tenant, token, action, path = target, status, detail, plugins, "audit");
        self.keep(entry).await;
    }

    /// Returns once the entry is durable. Those that arrive during one write share the next. The deed
    /// is done by now, so a failure is only logged.
    pub(crate) async fn keep(&self, entry: Entry) {
        self.waiting.lock().push(entry);
        let Self { store, waiting, writing } = self.clone();
        // A task of its own, since a caller that hangs up must not take others' entries with it.
        let write = tokio::spawn(async move {
            let _turn = writing.lock().await;
            let entries = std::mem::take(&mut *waiting.lock());
            if !entries.is_empty()
                && let Err(error) = store.add_audit(entries, MOST_KEPT).await
            {
                tracing::error!("cannot add to the audit log: {error}");
            }
        });
        _ = write.await;
    }

    /// Oldest first.
    pub(crate) async fn read(&self, query: Query) -> Result<Vec<Numbered>> {
        self.store.audit(query).await
    }
}
