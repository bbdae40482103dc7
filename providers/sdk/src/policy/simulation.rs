//! Plays the host's part, so that plain `cargo test` can test a policy.

use std::marker::PhantomData;

use super::checkpoints::{Candidate, Checkpoints, Verdict};
use super::{Action, Event, Guest, Hop, Job, Place, Policy, Surroundings, contract};
use crate::{Error, Instant, Interval, Result, Value};

/// One job under a policy, with a clock that moves only when it is told to.
///
/// Config and state go through the same encodings as in a real call. The config's schema and the
/// host's checks on a decision are not applied.
pub struct Simulation<P> {
    /// The files that the policy can read, and what it has set by `controls`.
    pub surroundings: Surroundings,
    job: contract::Job,
    state: Vec<u8>,
    now: Instant,
    wake_at: Option<Instant>,
    policy: PhantomData<P>,
}

impl<P: Policy> Simulation<P> {
    /// Sends nothing yet: begin with `send(Event::Start)`.
    pub fn new(config: Value, hops: impl Into<Vec<Hop>>) -> Self {
        let job = contract::Job {
            name: "simulated".to_owned(),
            config: config.to_string(),
            hops: hops.into(),
            may_prune: Vec::new(),
            extra: Vec::new(),
        };
        Self {
            surroundings: Surroundings::default(),
            job,
            state: Vec::new(),
            now: 1_700_000_000_000,
            wake_at: None,
            policy: PhantomData,
        }
    }

    pub fn may_prune(mut self, places: impl Into<Vec<Place>>) -> Self {
        self.job.may_prune = places.into();
        self
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// When the policy last asked to be woken.
    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    /// The size of the state, which the host limits.
    pub fn state_bytes(&self) -> usize {
        self.state.len()
    }

    pub fn send(&mut self, event: Event) -> Result<Vec<Action>> {
        let state = if event == Event::Start {
            Vec::new()
        } else {
            self.state.clone()
        };
        let decision = self
            .surroundings
            .during(|| <P as Guest>::decide(self.job.clone(), state, self.now, event))?;
        (self.state, self.wake_at) = (decision.state, decision.wake_at);
        Ok(decision.actions)
    }

    /// Moves the clock, and sends each timer that falls due on the way. Returns all their actions.
    pub fn advance(&mut self, time: Interval) -> Result<Vec<Action>> {
        let end = self.now + time;
        let mut actions = Vec::new();
        while let Some(due) = self.wake_at.filter(|due| *due <= end) {
            self.now = self.now.max(due);
            actions.extend(self.send(Event::Timer)?);
            if self.wake_at.is_some_and(|next| next <= self.now) {
                return Err(Error::other(
                    "the policy answered a timer by asking for one that is already due",
                ));
            }
        }
        self.now = end;
        Ok(actions)
    }
}

impl<P: Checkpoints> Simulation<P> {
    pub fn judge(&mut self, candidate: &Candidate) -> Result<Verdict> {
        let job = Job::parse::<P>(self.job.clone())?;
        self.surroundings
            .during(|| P::judge(&job, self.now, candidate))
    }
}
