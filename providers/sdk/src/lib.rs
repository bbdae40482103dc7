//! Write node providers and sync policies for nodeferry.
//!
//! A plugin is a `cdylib` crate with one type that implements [`Plugin`], and either
//! [`policy::Policy`] or [`provider::Provider`]. Each of those modules starts with an example.

#[doc(hidden)]
pub mod bindings;
mod description;
mod error;
mod interval;
pub mod log;
pub mod policy;
pub mod provider;

pub use serde_json::{Value, json};

pub use crate::bindings::types::{Error, ErrorKind, Extension, Instant, NodeId, Pairs};
pub use crate::description::Description;
pub use crate::error::Result;
pub use crate::interval::Interval;

/// What providers and policies have in common.
pub trait Plugin {
    /// The user's config. The host has checked it against the description's schema.
    type Config: serde::de::DeserializeOwned;

    fn describe() -> Description;
}

/// The start of every call that has a config.
fn begin<P: Plugin>(config: &str) -> Result<P::Config> {
    log::report_panics();
    parse_config(config)
}

fn parse_config<Config: serde::de::DeserializeOwned>(config: &str) -> Result<Config> {
    serde_json::from_str(config).map_err(|error| {
        // The position is in JSON that the user never saw.
        let message = error.to_string();
        Error::invalid_config(
            message
                .rsplit_once(" at line ")
                .map_or(&*message, |(cause, _)| cause),
        )
    })
}
