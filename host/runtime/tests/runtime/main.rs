//! Real components in the real sandbox. The backends are in memory, so that a test can see what
//! reaches them; tests/e2e has the same plugins against a real cluster.

#![allow(clippy::unwrap_used, clippy::panic)]

mod backends;
mod compiling;
mod grants;
mod kubernetes;
mod limits;
mod loading;
mod local;
mod policies;
mod replies;
mod rig;
