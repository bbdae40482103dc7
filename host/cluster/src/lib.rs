//! A user's clusters: their config, providers and nodes, and one-off copies between any two places.
//!
//! This crate prints nothing, and reports through return values and `tracing`. All that belongs to
//! one user hangs off a [`Host`], so that one process can serve many.

pub mod artifact;
mod budget;
pub mod checkpoints;
mod cluster;
pub mod config;
pub mod copy;
mod host;
pub mod node;
pub mod place;
pub mod staging;
pub mod tenant_store;
pub mod work;

pub use budget::Budget;
pub use cluster::{
    Cluster, Filter, Fleet, Growth, History, LogOptions, NODE_TYPE_TAG, Node, NodeId, NodeKey,
    NodeState, Tags, Termination, address_in, meant, provider_alone,
};
pub use config::Config;
pub use host::Host;
