//! One host for many tenants who do not trust each other.
//!
//! A request comes in through `listen`, passes the gate in `api`, and acts on a `tenant`, whose
//! `terms` and `quota` the operator has set. All that must last is in the `store`.

// Proving that a handler is `Send` walks through all of Wasmtime's types.
#![recursion_limit = "256"]

mod api;
mod audit;
pub mod client;
mod listen;
mod metrics;
mod page;
mod quota;
mod routes;
mod server;
mod settings;
mod start;
mod store;
mod tenancy;
mod tenant;
mod terms;
mod tls;
pub mod token;
mod tunnel;

pub use self::listen::Address;
pub use self::server::Server;
pub use self::settings::{Protection, Settings};
pub use self::store::back_up;
pub use self::terms::secret::SECRET_KEY;
