//! Clusters and sync jobs: joins the plugin runtime, the transports, sync and buckets.
//!
//! The engine prints nothing, and reports through return values and `tracing`. All that belongs to
//! one user hangs off a [`Host`], so that one process can serve many.

mod aws;
pub mod bucket;
mod budget;
pub mod check;
pub mod cluster;
pub mod config;
pub mod copy;
pub mod depot;
pub mod doctor;
mod environment;
mod error;
mod host;
pub mod job;
pub mod manifest;
pub mod node;
pub mod place;
pub mod registry;
mod staging;
mod state;
mod web;
mod work;

pub use budget::Budget;
pub use cluster::Cluster;
pub use config::Config;
pub use environment::Environment;
pub use error::{Cause, Error, ErrorKind, Result};
pub use host::Host;
pub use state::StateFolder;
pub use web::client_builder as web_client;
