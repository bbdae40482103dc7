//! What the tasks of one hop and node share. Each lane runs its own passes, so a dead or slow one holds up no other.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use nodeferry_base::jittered;
use nodeferry_runtime::policy::Event;
use nodeferry_sync::Cancel;
use nodeferry_sync::Seen;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::link::Link;
use crate::state::queue::{Next, PassRequest};
use crate::state::{JobState, LaneKey, Priority};
use crate::status::LaneId;

/// The job's state knows its `key` for as long as this lives.
pub(super) struct Lane {
    pub(super) key: LaneKey,
    pub(super) id: LaneId,
    pub(super) link: Link,
    /// Keeps the source watched.
    pub(super) following: Mutex<Option<DropGuard>>,
    /// What the watcher of a node has just seen.
    pub(super) seen: Seen,
    pub(super) look_wanted: Notify,
    /// Ends the lane's tasks. A pass under way finishes first.
    pub(super) stop: CancellationToken,
    tracks: [Track; 2],
    state: Arc<Mutex<JobState>>,
}

/// Serves one queue, one pass at a time.
#[derive(Default)]
pub(super) struct Track {
    /// Held for each pass. It is fair, so no stream of requests can starve a flush.
    pub(super) turn: tokio::sync::Mutex<()>,
    pub(super) wake: Notify,
    /// Cancels the policy's pass under way, if there is one.
    running: Mutex<Cancel>,
}

impl Track {
    pub(super) fn cancel_pass(&self) {
        self.running.lock().cancel();
    }
}

impl Lane {
    pub(super) fn new(
        key: LaneKey,
        id: LaneId,
        link: Link,
        state: Arc<Mutex<JobState>>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            key,
            id,
            link,
            following: Mutex::default(),
            seen: Seen::default(),
            look_wanted: Notify::new(),
            stop,
            tracks: Default::default(),
            state,
        })
    }

    pub(super) fn track(&self, priority: Priority) -> &Track {
        &self.tracks[priority as usize]
    }

    /// Waits until a request is due, and returns it with the turn to run it.
    pub(super) async fn next(
        &self,
        priority: Priority,
    ) -> (PassRequest, Cancel, tokio::sync::MutexGuard<'_, ()>) {
        let track = self.track(priority);
        loop {
            let turn = track.turn.lock().await;
            let cancel = Cancel::new();
            // First, so that a forced request which comes just after this one is taken finds it.
            *track.running.lock() = cancel.clone();
            let next = self
                .state
                .lock()
                .lane_mut(self.key)
                .queue(priority)
                .next(Instant::now());
            match next {
                Next::Run(request) => return (request, cancel, turn),
                Next::At(time) => {
                    drop(turn);
                    // The state has no randomness, so lanes that failed together are set apart here.
                    let wait = time.saturating_duration_since(Instant::now());
                    _ = tokio::time::timeout(2 * wait - jittered(wait), track.wake.notified())
                        .await;
                }
                Next::Idle => {
                    drop(turn);
                    track.wake.notified().await;
                }
            }
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.state.lock().forget_lane(self.key);
    }
}

/// What waits for the policy.
pub(super) enum Mail {
    /// With a way to say that its answer has been acted on.
    Event(Event, Option<oneshot::Sender<()>>),
    /// The lane has changes that the policy has not heard of.
    Changes(Arc<Lane>),
}

/// The job's line to its policy.
#[derive(Default)]
pub(super) struct Mailbox {
    /// None between two sessions.
    pub(super) sender: Option<mpsc::Sender<Mail>>,
    pub(super) failure: Option<(String, Instant)>,
    /// The time that the policy was last told, and when.
    pub(super) clock: Option<(SystemTime, Instant)>,
}
