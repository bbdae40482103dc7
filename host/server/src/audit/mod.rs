//! Who did what, and through which plugins.

pub(crate) mod entry;

use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::Result;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

pub(crate) use self::entry::{Class, Entry, Numbered, Query};
use crate::store::Store;

/// For each tenant and class, so that a busy one pushes out nobody's entries but its own.
const MOST_KEPT: u32 = 10_000;
/// A caller chooses the text of a path and, in part, of an error.
const LONGEST_TEXT: usize = 1024;

/// How long a reply waits for its entry.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Audit {
    store: Arc<dyn Store>,
    waiting: Arc<Mutex<Vec<(Class, Entry)>>>,
    writing: Arc<tokio::sync::Mutex<()>>,
    retrying: Arc<tokio::sync::Mutex<()>>,
}

impl Audit {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            waiting: Arc::default(),
            writing: Arc::default(),
            retrying: Arc::default(),
        }
    }

    /// Also logs the entry, for a collector to keep longer than the store does.
    pub(crate) async fn record(&self, class: Class, mut entry: Entry) {
        for text in [&mut entry.target]
            .into_iter()
            .chain(&mut entry.detail)
            .chain(&mut entry.forwarded_for)
        {
            text.truncate(text.floor_char_boundary(LONGEST_TEXT));
        }
        let Entry {
            tenant,
            token,
            peer,
            forwarded_for,
            action,
            target,
            status,
            detail,
            plugins,
            ..
        } = &entry;
        let plugins = plugins
            .keys()
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(" ");
        tracing::info!(parent: None, tenant, token, peer, forwarded_for, action, path = target, status, detail, plugins, "audit");
        self.keep(class, entry).await;
    }

    /// Returns once the entry is durable, or the store has failed: the deed is done by now, so the entry
    /// then waits in memory. Those that arrive during one write share the next.
    pub(crate) async fn keep(&self, class: Class, entry: Entry) {
        self.waiting.lock().push((class, entry));
        let audit = self.clone();
        let (tried, first_try) = oneshot::channel();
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
        let Err(error) = self.store.add_audit(entries.clone(), MOST_KEPT).await else {
            return true;
        };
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
