//! A cluster's jobs as a command runs them.

use std::fs::File;
use std::sync::Arc;

use tokio::sync::broadcast;
use tokio_util::sync::DropGuard;

use super::control::Control;
use super::control::Listening;
use super::event::Event;
use super::flush::{Flush, Flushed};
use super::running::Mode;
use super::supervisor::Supervisor;
use crate::config::JobConfig;
use crate::place::{Nodes, Place};
use crate::{Cluster, Result};

/// Jobs that run until this is dropped.
pub struct Watch {
    supervisor: Arc<Supervisor>,
    // Dropped in this order, so that the socket is never removed from under the lock's next holder.
    _running: DropGuard,
    _listening: Listening,
    _lock: Option<File>,
}

impl Watch {
    /// Runs the config's jobs, or else `only` this one.
    pub async fn start(
        cluster: &Arc<Cluster>,
        only: Option<JobConfig>,
        events: broadcast::Sender<Event>,
    ) -> Result<Self> {
        let control = Control::of(cluster)?;
        let lock = match &only {
            None => Some(control.lock_for_watch(cluster).await?),
            Some(job) => {
                // A config's node may be yet to come, but one that was just typed is more likely a slip.
                for place in [&job.from, &job.to] {
                    if let Place::Node { nodes: Nodes::One(word), .. } = place {
                        cluster.resolve(word).await?;
                    }
                }
                None
            }
        };
        let only = only.map(|job| [("sync".to_owned(), job)].into());
        let events = move |event| _ = events.send(event);
        let (supervisor, running) = Supervisor::start(cluster, only, Mode::Watch, events).await?;
        let listening = control.listen(&supervisor, lock.is_some())?;
        let halt = &supervisor.context.halt;
        tokio::spawn(halt.clone().run_until_cancelled_owned(Arc::clone(&supervisor).keep_following_nodes()));
        tokio::spawn(halt.clone().run_until_cancelled_owned(Arc::clone(&supervisor).keep_current()));
        Ok(Self { supervisor, _running: running, _listening: listening, _lock: lock })
    }

    pub fn jobs(&self) -> Vec<String> {
        self.supervisor.jobs.lock().keys().cloned().collect()
    }

    /// Flushes every job, and stops.
    pub async fn finish(self) -> Vec<Flushed> {
        self.supervisor.flush_or_fail(&Flush::default()).await
    }
}
