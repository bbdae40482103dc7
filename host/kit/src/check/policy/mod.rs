//! Checks a policy on simulated timelines. No file moves, and no time passes.

mod commits;
mod simulation;
mod timeline;

use nodeferry_base::Result;
use nodeferry_cluster::config::JobConfig;
use nodeferry_jobs::rehearsal;
use nodeferry_runtime::policy::{Event, Hop, Job, Place};
use nodeferry_runtime::{ErrorKind, Policy};

use self::simulation::{Habits, Simulation};
use self::timeline::Timeline;
use super::{Checked, Miss, Rule, Verdict, skip};

const START: Rule = Rule::new("start", "it accepts the job");
const TIMELINES: [(Rule, Timeline); 10] = [
    (
        Rule::new(
            "delivery",
            "it asks for every change on every hop, with no flush",
        ),
        Timeline::Delivery,
    ),
    (
        Rule::new(
            "odd-names",
            "it copes with any file name, and with odd sizes and times",
        ),
        Timeline::OddNames,
    ),
    (
        Rule::new("nodes", "it follows nodes that join and leave"),
        Timeline::Nodes,
    ),
    (
        Rule::new("failed-pass", "it goes on after a pass has failed"),
        Timeline::FailedPass,
    ),
    (
        Rule::new(
            "restart",
            "it catches up when it starts again with empty state",
        ),
        Timeline::Restart,
    ),
    (
        Rule::new("hints", "it copes with hints, known or not"),
        Timeline::Hints,
    ),
    (
        Rule::new("flush", "it answers a flush, and goes on afterwards"),
        Timeline::Flush,
    ),
    (
        Rule::new(
            "holds",
            "a folder that it holds goes once it is finished, and not before",
        ),
        Timeline::Holds,
    ),
    (
        Rule::new("prunes", "it never asks to prune the newest checkpoint"),
        Timeline::Prunes,
    ),
    (
        Rule::new(
            "backlog",
            "it stays within its limits under 5,000 changes at once",
        ),
        Timeline::Backlog,
    ),
];
const COMMITS: Rule = Rule::new(
    "commits",
    "it never calls a checkpoint complete while that is being written",
);
const TIMERS: Rule = Rule::new(
    "timers",
    "it never answers a timer by asking for one that is due already",
);
const REPEATABLE: Rule = Rule::new("repeatable", "the same arguments get the same answer");

const SHAPES: [&[Hop]; 5] = [
    &[Hop::NodeToDriver],
    &[Hop::NodeToDriver, Hop::DriverToBucket],
    &[Hop::DriverToNode],
    &[Hop::DriverToBucket],
    &[Hop::BucketToDriver],
];

pub struct PolicyCheck {
    policy: Policy,
    jobs: Vec<Job>,
}

impl PolicyCheck {
    /// On jobs of every shape, none of which may prune. The policy may refuse all of them but one.
    pub fn new(policy: Policy) -> Self {
        let job = |hops: &[Hop]| Job {
            name: "check".to_owned(),
            hops: hops.to_vec(),
            may_prune: Vec::new(),
        };
        Self {
            policy,
            jobs: SHAPES.map(job).into(),
        }
    }

    /// On one job of a config.
    pub fn of_job(policy: Policy, name: &str, config: &JobConfig) -> Result<Self> {
        Ok(Self {
            policy,
            jobs: vec![rehearsal::outline(name, config)?],
        })
    }

    /// Reports each rule as it is decided. Safe to drop.
    pub async fn run(self, mut report: impl FnMut(Verdict)) {
        let accepted = self.accepted_jobs().await;
        report(START.verdict(accepted.clone().map(drop)));
        let Ok(jobs) = accepted else {
            let rest = TIMELINES
                .iter()
                .map(|(rule, _)| *rule)
                .chain([COMMITS, TIMERS, REPEATABLE]);
            return rest.for_each(|rule| report(rule.verdict(skip("`start` failed"))));
        };
        let mut habits = Habits::default();
        for (rule, timeline) in TIMELINES {
            report(rule.verdict(self.play(timeline, &jobs, &mut habits).await));
        }
        report(COMMITS.verdict(commits::check(&self.policy, &jobs).await));
        for (rule, lapse) in [(TIMERS, habits.restless), (REPEATABLE, habits.fickle)] {
            report(rule.verdict(lapse.map_or(Ok(()), |lapse| Err(Miss::Broken(lapse)))));
        }
    }

    async fn accepted_jobs(&self) -> Checked<Vec<&Job>> {
        let mut accepted = Vec::new();
        let mut refusal = None;
        for job in &self.jobs {
            match self
                .policy
                .decide(
                    job,
                    &[],
                    simulation::dawn(),
                    &Event::Start,
                    &Default::default(),
                )
                .await
            {
                Ok(decision) => {
                    rehearsal::vet(&decision, &[].into())?;
                    accepted.push(job);
                }
                Err(error) if error.kind() == ErrorKind::InvalidConfig => {
                    refusal = refusal.or(Some(error))
                }
                Err(error) => return Err(Miss::from(error).during(shape(job))),
            }
        }
        refusal
            .filter(|_| accepted.is_empty())
            .map_or(Ok(accepted), |error| Err(error.into()))
    }

    async fn play(&self, timeline: Timeline, jobs: &[&Job], habits: &mut Habits) -> Checked {
        let mut jobs = jobs.to_vec();
        match timeline {
            Timeline::Nodes => {
                jobs.retain(|job| job.hops.iter().copied().any(simulation::has_nodes))
            }
            // It is by far the longest.
            Timeline::Backlog => jobs.truncate(1),
            _ => {}
        }
        if jobs.is_empty() {
            return skip("the job has no nodes");
        }
        for job in jobs {
            let mut job = job.clone();
            if matches!(timeline, Timeline::Prunes) && job.may_prune.is_empty() {
                job.may_prune.push(Place::Driver);
            }
            let job = &job;
            let mut simulation = Simulation::new(&self.policy, job, habits);
            timeline
                .play(&mut simulation)
                .await
                .map_err(|miss| miss.during(shape(job)))?;
        }
        Ok(())
    }
}

fn shape(job: &Job) -> String {
    format!(
        "in a job of {}",
        job.hops
            .iter()
            .map(Hop::to_string)
            .collect::<Vec<_>>()
            .join(" and ")
    )
}
