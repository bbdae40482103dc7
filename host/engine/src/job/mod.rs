//! Sync jobs: a policy decides what to copy and when, and the host does it.
//!
//! A `supervisor` runs a cluster's jobs. Each (`running`) has a `lane` for every hop and node, with
//! its own queues and passes, and a `pilot` that talks to its policy. A command holds its supervisor as
//! a [`Watch`], and a server as [`Hosted`]. Other processes reach either through [`Control`].

mod accounts;
mod audit;
mod checkpoints;
mod commands;
mod control;
mod event;
mod fallback;
mod flush;
mod follow;
mod hint;
mod hosted;
mod lane;
mod link;
mod members;
mod meter;
mod offer;
mod orders;
mod outstanding;
mod pacing;
mod passes;
mod paths;
mod pilot;
mod plan;
mod prune;
mod queue;
mod record;
pub(crate) mod rehearsal;
mod reload;
mod roster;
mod rules;
mod running;
mod series;
mod sightings;
mod status;
mod supervisor;
mod update;
mod watch;

pub use nodeferry_runtime::policy::Hop;

pub use self::control::Control;
pub use self::event::Event;
pub use self::flush::{Flush, Flushed};
pub use self::hint::Hint;
pub use self::hosted::Hosted;
pub use self::offer::Offer;
pub use self::reload::{Outcome, Rollback, Swap};
pub use self::status::{Backlog, HopState, HopStatus, JobStatus, LaneId, Time};
pub use self::watch::Watch;
