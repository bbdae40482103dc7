//! Brings one job in line with its config, in two steps. The first makes every check and changes
//! nothing, and the second cannot fail, so that several jobs can change together or not at all.

use std::sync::Arc;
use std::time::Instant;

use nodeferry_base::{ErrorKind, Result};
use nodeferry_cluster::Config;
use nodeferry_cluster::config::JobConfig;
use tokio_util::sync::DropGuard;

use super::{Controller, Entry, Source, Version};
use crate::job::Job;
use crate::job::policy_session::Trial;
use crate::plan::Plan;
use crate::swap::{Swap, SwapOutcome};

pub(super) struct Update {
    job: Arc<Job>,
    version: Version,
    step: Step,
}

enum Step {
    Keep,
    /// With the time at which the policy began to load.
    Swap(Trial, Instant),
    /// The guard stops the new job if the update is dropped.
    Start(Result<Trial>, DropGuard),
}

/// What to do with a policy that is offered.
#[derive(Clone, Copy)]
pub(super) enum Rigour<'a> {
    /// Refuse it if it fails. The one given here was rolled back, and counts as no change.
    Strict(Option<&'a Version>),
    /// Run it even if it fails, unless its config is wrong: after a restart, copying must go on.
    Resuming,
}

impl Update {
    pub(super) async fn to_policy(
        job: Arc<Job>,
        version: Version,
        started: Instant,
    ) -> Result<Self> {
        let step = Step::Swap(job.try_policy(&version.policy).await?, started);
        Ok(Self { job, version, step })
    }
}

impl Controller {
    pub(super) async fn check_update(
        &self,
        name: &str,
        config: &JobConfig,
        whole: &Config,
        rigour: Rigour<'_>,
    ) -> Result<Update> {
        let started = Instant::now();
        let version = self.load(config.policy(), whole).await?;
        let running = self.jobs.lock().get(name).cloned();
        match running {
            Some(Entry {
                job,
                version: Some(current),
                ..
            }) if job.plan.moves_the_same(config) => {
                if version == current
                    || matches!(rigour, Rigour::Strict(Some(shunned)) if *shunned == version)
                {
                    return Ok(Update {
                        job,
                        version: current,
                        step: Step::Keep,
                    });
                }
                Update::to_policy(job, version, started).await
            }
            running => {
                let plan = Plan::new(name, config)?;
                if let Some(old) = running {
                    old.job.save().await;
                }
                let job = Job::start(&self.context, plan)?;
                let guard = job.stop.clone().drop_guard();
                match (job.try_policy(&version.policy).await, rigour) {
                    (Err(error), Rigour::Strict(_)) => Err(error),
                    (Err(error), _) if error.kind() == ErrorKind::Usage => Err(error),
                    (trial, _) => Ok(Update {
                        job,
                        version,
                        step: Step::Start(trial, guard),
                    }),
                }
            }
        }
    }

    /// A job that is replaced is flushed if its source differs.
    pub(super) async fn apply(&self, updates: Vec<Update>) -> Vec<Swap> {
        let mut has_started_any = false;
        for Update { job, version, .. } in updates
            .iter()
            .filter(|update| matches!(update.step, Step::Start(..)))
        {
            match self.enter(job, version) {
                Some(old) if old.job.plan.config.from != job.plan.config.from => {
                    self.retire(old.job)
                }
                // Requests can come faster than passes end.
                Some(old) if matches!(self.source, Source::Requests) => old.job.abort(),
                Some(old) => old.job.stop.cancel(),
                None => {}
            }
            has_started_any = true;
        }
        if has_started_any {
            // If this fails, the nodes join at the next poll, which also reports it.
            _ = self.follow_nodes().await;
        }
        let mut swaps = Vec::new();
        for Update {
            job,
            mut version,
            step,
        } in updates
        {
            let outcome = match step {
                Step::Keep => SwapOutcome::Unchanged,
                Step::Swap(trial, started) => {
                    job.install(version.policy.clone(), Ok(trial)).await;
                    version.swap_seconds = Some(started.elapsed().as_secs_f64());
                    self.enter(&job, &version);
                    SwapOutcome::Swapped
                }
                Step::Start(trial, guard) => {
                    guard.disarm();
                    job.install(version.policy.clone(), trial).await;
                    SwapOutcome::Started
                }
            };
            swaps.push(Swap {
                digest: Some(version.policy.plugin().digest().to_owned()),
                swap_seconds: version.swap_seconds,
                ..Swap::of(Some(job.plan.name()), &version.config.plugin, outcome)
            });
        }
        swaps
    }

    fn enter(&self, job: &Arc<Job>, version: &Version) -> Option<Entry> {
        let entry = Entry {
            job: Arc::clone(job),
            version: Some(version.clone()),
            refused: None,
        };
        self.jobs.lock().insert(job.plan.name().to_owned(), entry)
    }
}
