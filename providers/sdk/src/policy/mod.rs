//! Sync policies: what to copy, and when.
//!
//! ```
//! use nodeferry_sdk::policy::{Decision, Event, Hop, Job, Policy, Simulation, Transfer};
//! use nodeferry_sdk::{Description, Instant, Interval, Plugin, Result, describe, json};
//!
//! struct Hourly;
//!
//! impl Plugin for Hourly {
//!     type Config = serde::de::IgnoredAny;
//!
//!     fn describe() -> Description {
//!         describe!()
//!     }
//! }
//!
//! impl Policy for Hourly {
//!     /// When the next copy is due.
//!     type State = Instant;
//!
//!     fn decide(job: &Job<Self::Config>, due: &mut Instant, now: Instant, _: Event) -> Result<Decision> {
//!         let mut decision = Decision::default();
//!         if now >= *due {
//!             *due = now + Interval::from_secs(3600);
//!             job.hops.iter().for_each(|hop| decision.act(Transfer::over(hop.clone())));
//!         }
//!         decision.wake_by(*due);
//!         Ok(decision)
//!     }
//! }
//!
//! nodeferry_sdk::export_policy!(Hourly);
//!
//! let mut job = Simulation::<Hourly>::new(json!({}), [Hop::NodeToDriver]);
//! assert_eq!(job.send(Event::Start)?, [Transfer::over(Hop::NodeToDriver).into()]);
//! assert_eq!(job.advance(Interval::from_secs(2 * 3600))?.len(), 2);
//! # Ok::<(), nodeferry_sdk::Error>(())
//! ```

mod actions;
pub mod checkpoints;
pub mod controls;
pub mod files;
mod host;
mod simulation;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::contract::{
    Action, Change, ChangeKind, Changes, Event, Hint, Hold, Hop, Pass, Path, Place, Prune,
    SettledFolder, Transfer,
};
pub use self::host::Surroundings;
pub use self::simulation::Simulation;
use crate::bindings::policy::exports::nodeferry::plugin::policy::Guest;
use crate::bindings::policy::nodeferry::plugin::policy_types as contract;
use crate::{Error, Instant, Pairs, Plugin, Result};

/// Makes a type that implements [`Policy`](crate::policy::Policy) this component's policy. Add
/// `checkpoints` if it also implements [`Checkpoints`](crate::policy::checkpoints::Checkpoints).
#[macro_export]
macro_rules! export_policy {
    ($policy:ident $(, $optional:ident)?) => {
        $crate::export_interfaces!($policy: identity, policy $(, $optional)?);
    };
}

pub trait Policy: Plugin {
    /// All that the policy remembers between events. It is the default at `Start`.
    ///
    /// It is stored by `postcard`: a map may have any key, but serde's `flatten`, `untagged` and
    /// `skip_serializing_if` do not work.
    type State: Default + Serialize + DeserializeOwned;

    /// Answers one event. The same arguments must give the same answer.
    fn decide(
        job: &Job<Self::Config>,
        state: &mut Self::State,
        now: Instant,
        event: Event,
    ) -> Result<Decision>;
}

/// The job that an event is about.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job<Config> {
    pub name: String,
    pub config: Config,
    /// In the order that data flows.
    pub hops: Vec<Hop>,
    /// Where the user lets the policy prune.
    pub may_prune: Vec<Place>,
    pub extra: Pairs,
}

impl<Config> Job<Config> {
    fn parse<P: Plugin<Config = Config>>(job: contract::Job) -> Result<Self> {
        let config = crate::begin::<P>(&job.config)?;
        Ok(Self {
            name: job.name,
            config,
            hops: job.hops,
            may_prune: job.may_prune,
            extra: job.extra,
        })
    }
}

/// A policy's answer. The default does nothing, and cancels the timer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    pub actions: Vec<Action>,
    /// When to send `Timer`. It replaces the time asked for before.
    pub wake_at: Option<Instant>,
}

impl Decision {
    pub fn act(&mut self, action: impl Into<Action>) {
        self.actions.push(action.into());
    }

    /// Asks for `Timer` at `time`, unless this decision asks for it sooner already.
    pub fn wake_by(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |sooner| sooner.min(time)));
    }
}

impl<P: Policy> Guest for P {
    fn decide(
        job: contract::Job,
        state: Vec<u8>,
        now: Instant,
        event: Event,
    ) -> Result<contract::Decision> {
        let job = Job::parse::<P>(job)?;
        let unstorable =
            |error| Error::other(format!("the policy's state cannot be kept: {error}"));
        let mut state = if state.is_empty() {
            P::State::default()
        } else {
            postcard::from_bytes(&state).map_err(unstorable)?
        };
        let Decision { actions, wake_at } = <P as Policy>::decide(&job, &mut state, now, event)?;
        let state = postcard::to_allocvec(&state).map_err(unstorable)?;
        Ok(contract::Decision {
            actions,
            wake_at,
            state,
            extra: Vec::new(),
        })
    }
}
