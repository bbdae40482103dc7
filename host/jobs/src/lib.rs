//! Sync jobs: a policy decides what to copy and when, and the host does it.
//!
//! A `controller` keeps a cluster's jobs running. Each `job` is a set of tasks around a `state` that makes
//! every decision, and has a lane for every hop and node. A command holds its controller as a [`Watch`], and
//! a server as [`Hosted`]. Other processes reach either through [`Control`].

mod controller;
mod down;
mod event;
mod flush;
mod job;
mod members;
mod orders;
mod paths;
mod plan;
pub mod rehearsal;
mod state;
mod status;
mod swap;

pub use nodeferry_runtime::policy::Hop;

pub use self::controller::control::Control;
pub use self::controller::hint::Hint;
pub use self::controller::hosted::Hosted;
pub use self::controller::offer::Offer;
pub use self::controller::watch::Watch;
pub use self::down::{Down, Downed, Fate};
pub use self::event::Event;
pub use self::flush::{Flush, Flushed};
pub use self::status::{
    Backlog, HopState, HopStatus, JobStatus, LaneId, NewestCheckpoint, Time, Waiting,
};
pub use self::swap::{Rollback, Swap, SwapHistory, SwapOutcome, Undo};
