//! Sync jobs: a policy decides what to copy and when, and the host does it.
//!
//! A `supervisor` runs a cluster's jobs. Each (`running`) has a `lane` for every hop and node, with
//! its own queues and passes, and a `pilot` that talks to its policy. This file is what commands
//! call: they reach a running process over `control`, or else start a supervisor of their own.
//! A server keeps its supervisors as [`Hosted`].

mod change;
mod control;
mod event;
mod flush;
mod follow;
mod hint;
mod hosted;
mod lane;
mod link;
mod members;
mod meter;
mod orders;
mod outstanding;
mod pacing;
mod passes;
mod paths;
mod pilot;
mod plan;
mod prune;
mod queue;
pub(crate) mod rehearsal;
mod reload;
mod roster;
mod rules;
mod running;
mod status;
mod supervisor;
mod update;

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

pub use nodeferry_runtime::policy::Hop;
use serde::de::DeserializeOwned;
use tokio::sync::broadcast;
use tokio_util::sync::DropGuard;

pub use self::change::Change;
pub use self::control::Control;
use self::control::{Listening, Request};
pub use self::event::Event;
pub use self::flush::{Flush, Flushed};
pub use self::hint::Hint;
pub use self::hosted::Hosted;
pub use self::reload::{Outcome, Rollback, Swap};
use self::running::Mode;
pub use self::status::{Backlog, HopState, HopStatus, JobStatus, LaneId, Time};
use self::supervisor::{FlushReply, Supervisor, coverage};
use crate::config::JobConfig;
use crate::place::{Nodes, Place};
use crate::{Cluster, Error, Result};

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

enum Reached<T> {
    Watch(T),
    Nobody(File),
}

impl Control {
    /// Asks the watch, or takes the lock if none runs. In between, a watch is starting or stopping,
    /// or a flush is at work by itself.
    async fn reach<T: DeserializeOwned>(&self, request: &Request) -> Result<Reached<T>> {
        let mut tries = 0u32;
        loop {
            if let Some(answer) = self.ask_watch(request).await? {
                return Ok(Reached::Watch(answer));
            }
            if let Some(lock) = self.try_lock()? {
                return Ok(Reached::Nobody(lock));
            }
            tries = tries.saturating_add(1);
            if tries == 100 {
                tracing::warn!(
                    "waiting for another nodeferry, which is starting or flushing this cluster's jobs"
                );
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn lock_for_watch(&self, cluster: &Cluster) -> Result<File> {
        if cluster.config().sync.is_empty() {
            return Err(Error::usage(
                "there is no job to run. Add one under `sync` in nodeferry.yaml, or use `nodeferry sync --watch`",
            ));
        }
        match self.reach(&Request::Ping).await? {
            Reached::Nobody(lock) => Ok(lock),
            Reached::Watch(()) => Err(Error::failure(format!(
                "a watch is already running on cluster {}. See `nodeferry status`, or stop it first",
                cluster.name()
            ))),
        }
    }

    /// Flushes the jobs that other processes run, and then itself those of `cluster` that none of
    /// them covered: a watch may have another config, or other nodes, or have refused a job.
    pub async fn flush(&self, cluster: Option<&Arc<Cluster>>, flush: &Flush) -> Result<Vec<Flushed>> {
        let request = Request::Flush(flush.clone());
        let (others, reached) =
            futures::try_join!(self.ask_others::<FlushReply>(&request), self.reach::<FlushReply>(&request))?;
        let (mut flushed, mut covered, mode, _lock) = match reached {
            Reached::Watch(reply) => (reply.flushed, reply.covered, Mode::FlushBesideWatch, None),
            Reached::Nobody(_) if cluster.is_none() => return Err(no_watch()),
            Reached::Nobody(lock) => (Vec::new(), Vec::new(), Mode::Flush, Some(lock)),
        };
        if let Some(cluster) = cluster {
            let config = cluster.config();
            let mut left = config.sync.clone();
            covered.extend(others.iter().flat_map(|reply| reply.covered.clone()));
            left.retain(|name, job| flush.takes(name) && !covered.contains(&coverage(&config, job)));
            let (supervisor, _running) = Supervisor::start(cluster, Some(left), mode, drop).await?;
            flushed.extend(supervisor.flush(flush).await);
        }
        flushed.extend(others.into_iter().flat_map(|reply| reply.flushed));
        Ok(flushed)
    }

    /// With no watch, the jobs of `cluster` are shown from their records and a look at each hop.
    pub async fn status(&self, cluster: Option<&Arc<Cluster>>) -> Result<Vec<JobStatus>> {
        self.status_of(cluster, None).await
    }

    async fn status_of(
        &self,
        cluster: Option<&Arc<Cluster>>,
        only: Option<BTreeMap<String, JobConfig>>,
    ) -> Result<Vec<JobStatus>> {
        let own = match (self.ask_watch(&Request::Status).await?, cluster) {
            (Some(jobs), _) => jobs,
            (None, Some(cluster)) => {
                let (supervisor, _running) = Supervisor::start(cluster, only, Mode::Status, drop).await?;
                supervisor.status().await
            }
            (None, None) => return Err(no_watch()),
        };
        Ok([own, self.ask_others::<Vec<_>>(&Request::Status).await?.concat()].concat())
    }

    pub async fn reload(&self) -> Result<Vec<Swap>> {
        let mut answers = self.ask_others::<Vec<_>>(&Request::Reload).await?;
        if let Reached::Watch(swaps) = self.reach(&Request::Reload).await? {
            answers.insert(0, swaps);
        }
        if answers.is_empty() { Err(no_watch()) } else { Ok(answers.concat()) }
    }

    pub async fn roll_back(&self, which: Rollback) -> Result<Vec<Swap>> {
        self.ask_watch_or_others(&Request::Rollback(which)).await
    }

    /// Returns the jobs whose policies heard it.
    pub async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        Ok(self.ask_watch_or_others::<Vec<_>>(&Request::Hint(hint)).await?.concat())
    }

    async fn ask_watch_or_others<T: DeserializeOwned>(&self, request: &Request) -> Result<Vec<T>> {
        let answers = match self.reach(request).await? {
            Reached::Watch(answer) => vec![answer],
            Reached::Nobody(_) => self.ask_others(request).await?,
        };
        if answers.is_empty() { Err(no_watch()) } else { Ok(answers) }
    }
}

fn no_watch() -> Error {
    Error::failure("no watch is running on this cluster. Start one with `nodeferry watch`")
}
