//! What has lately happened to one tenant. It is kept in memory only.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nodeferry_base::Error;
use nodeferry_jobs::Time;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::Notify;

use super::shown::Shown;
use crate::terms::Rights;

/// Of JSON: about a thousand events.
const MOST_BYTES: usize = 192 << 10;
/// Trouble that is repeated within this time is no news.
const ECHO: Duration = Duration::from_secs(60);

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "TenantEvent")]
pub(crate) struct Event {
    /// One more than the last. It jumps where the server was restarted.
    pub(crate) id: u64,
    pub(crate) time: Time,
    pub(crate) cluster: Option<String>,
    #[serde(flatten)]
    what: Happening,
}

#[derive(Debug, Serialize, JsonSchema)]
#[serde(tag = "event", rename_all = "kebab-case")]
enum Happening {
    /// A request or a plugin was refused for want of a right.
    Denied { error: String },
    /// A stored cluster, or one of its jobs, could not be started. The server keeps trying.
    StartFailed { job: Option<String>, error: String },
    #[serde(untagged)]
    Job(nodeferry_jobs::Event),
}

impl Event {
    pub(crate) fn is_denial(&self) -> bool {
        matches!(self.what, Happening::Denied { .. })
    }

    /// What went wrong, if anything did.
    pub(crate) fn trouble(&self) -> Option<String> {
        self.what.trouble()
    }
}

impl Happening {
    fn trouble(&self) -> Option<String> {
        use nodeferry_jobs::Event::{NodeLost, PassFailed, PolicyFailed};
        match self {
            Self::Denied { error } | Self::StartFailed { job: None, error } => Some(error.clone()),
            Self::StartFailed {
                job: Some(job),
                error,
            }
            | Self::Job(PolicyFailed { job, error }) => Some(format!("{job}: {error}")),
            Self::Job(PassFailed { job, lane, error }) => Some(format!("{job}: {lane}: {error}")),
            Self::Job(NodeLost { job, node, .. }) => {
                Some(format!("{job}: {node} went before its flush"))
            }
            Self::Job(_) => None,
        }
    }
}

pub(crate) struct Events {
    log: Mutex<Log>,
    added: Notify,
}

struct Log {
    rights: Arc<Rights>,
    /// Each with its size.
    events: VecDeque<(Arc<Event>, usize)>,
    bytes: usize,
    last_id: u64,
}

impl Log {
    fn has_lately(&self, trouble: &str) -> bool {
        let latest = self.events.iter().rev().map(|(event, _)| event);
        latest
            .take_while(|event| event.time.0.elapsed().is_ok_and(|age| age < ECHO))
            .any(|event| event.trouble().as_deref() == Some(trouble))
    }
}

impl Events {
    pub(super) fn new(rights: Arc<Rights>) -> Arc<Self> {
        // So that an id which a client has from an earlier process is below all of this one's.
        let last_id = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_micros() as u64;
        let log = Log {
            rights,
            events: VecDeque::new(),
            bytes: 0,
            last_id,
        };
        Arc::new(Self {
            log: log.into(),
            added: Notify::new(),
        })
    }

    pub(super) fn set_rights(&self, rights: Arc<Rights>) {
        self.log.lock().rights = rights;
    }

    /// Oldest first.
    pub(crate) fn recent(&self) -> Vec<Arc<Event>> {
        self.after(0)
    }

    pub(crate) fn last_id(&self) -> u64 {
        self.log.lock().last_id
    }

    pub(crate) fn after(&self, id: u64) -> Vec<Arc<Event>> {
        let events = &self.log.lock().events;
        let first = events.partition_point(|(event, _)| event.id <= id);
        events
            .range(first..)
            .map(|(event, _)| Arc::clone(event))
            .collect()
    }

    /// The same, once there are any.
    pub(crate) async fn wait_after(&self, id: u64) -> Vec<Arc<Event>> {
        loop {
            let added = self.added.notified();
            let events = self.after(id);
            if !events.is_empty() {
                return events;
            }
            added.await;
        }
    }

    /// Returns whether it is news.
    pub(crate) fn denied(&self, cluster: Option<&str>, message: impl AsRef<str>) -> bool {
        let mut log = self.log.lock();
        let message = log.rights.show(message.as_ref());
        let is_echo = log.has_lately(&message);
        if !is_echo {
            self.add(&mut log, cluster, Happening::Denied { error: message });
        }
        !is_echo
    }

    pub(super) fn start_failed(&self, cluster: &str, job: Option<String>, error: &Error) {
        tracing::warn!(job, "cannot start: {error}");
        let mut log = self.log.lock();
        let error = log.rights.show(&error.to_string());
        self.add(
            &mut log,
            Some(cluster),
            Happening::StartFailed { job, error },
        );
    }

    pub(super) fn of_job(&self, cluster: &str, event: nodeferry_jobs::Event) {
        let mut log = self.log.lock();
        let what = Happening::Job(event.shown(&log.rights));
        let news = what.trouble().filter(|trouble| !log.has_lately(trouble));
        self.add(&mut log, Some(cluster), what);
        drop(log);
        news.iter().for_each(|trouble| tracing::warn!("{trouble}"));
    }

    fn add(&self, log: &mut Log, cluster: Option<&str>, what: Happening) {
        log.last_id += 1;
        let event = Event {
            id: log.last_id,
            time: Time::now(),
            cluster: cluster.map(str::to_owned),
            what,
        };
        let size = serde_json::to_vec(&event).map_or(0, |json| json.len());
        log.bytes += size;
        while log.bytes > MOST_BYTES
            && let Some((_, size)) = log.events.pop_front()
        {
            log.bytes -= size;
        }
        log.events.push_back((Arc::new(event), size));
        self.added.notify_waiters();
    }
}
