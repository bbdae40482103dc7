//! Everything that touches a synced folder. The same code runs in the host and in the agent.
//!
//! Below its root, no path is given to the kernel whole: each name is opened from its folder's
//! descriptor, and a link is never followed.

pub(crate) mod address;
pub(crate) mod basis;
mod blocks;
pub(crate) mod destination;
pub(crate) mod folder;
mod incoming;
pub(crate) mod jail;
pub(crate) mod local_port;
mod publish;
mod read;
pub(crate) mod root;
mod scan;
mod scratch;
mod tree;
pub(crate) mod usage;
pub(crate) mod watch;
pub(crate) mod writer;
