//! Passes between real folders, through a real agent on a socket pair.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test code")]

mod deleting;
mod deltas;
mod faults;
mod fixture;
mod groups;
mod many_nodes;
mod peers;
mod properties;
mod routes;
mod trees;
mod watching;
