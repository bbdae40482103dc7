//! A cluster's jobs as a command runs them.

use std::fs::File;
use std::sync::Arc;

use nodeferry_base::Result;
use nodeferry_cluster::Cluster;
use nodeferry_cluster::config::JobConfig;
use nodeferry_cluster::place::{Nodes, Place};
use tokio::sync::broadcast;
use tokio_util::sync::DropGuard;

use super::Controller;
use super::control::{Control, Listening};
use crate::event::Event;
use crate::flush::{Flush, Flushed};
use crate::job::Mode;

/// Jobs that run until this is dropped.
pub struct Watch {
    controller: Arc<Controller>,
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
                    if let Place::Node {
                        nodes: Nodes::One(word),
                        ..
                    } = place
                    {
                        cluster.resolve(word).await?;
                    }
                }
                None
            }
        };
        let only = only.map(|job| [("sync".to_owned(), job)].into());
        let events = move |event| _ = events.send(event);
        let (controller, running) = Controller::start(cluster, only, Mode::Watch, events).await?;
        let listening = control.listen(&controller, lock.is_some())?;
        let halt = &controller.context.halt;
        tokio::spawn(
            halt.clone()
                .run_until_cancelled_owned(Arc::clone(&controller).keep_following_nodes()),
        );
        tokio::spawn(
            halt.clone()
                .run_until_cancelled_owned(Arc::clone(&controller).keep_current()),
        );
        Ok(Self {
            controller,
            _running: running,
            _listening: listening,
            _lock: lock,
        })
    }

    pub fn jobs(&self) -> Vec<String> {
        self.controller.jobs.lock().keys().cloned().collect()
    }

    /// Flushes every job, and stops.
    pub async fn finish(self) -> Vec<Flushed> {
        self.controller.flush_or_fail(&Flush::default()).await
    }
}
