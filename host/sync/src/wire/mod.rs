//! The protocol, from the bottom up: a greeting, many streams over the transport's one (or TLS on
//! the direct route), checked frames on each stream, and messages in the frames.

pub(crate) mod channel;
pub(crate) mod direct;
pub(crate) mod greeting;
pub(crate) mod message;
pub(crate) mod mux;
mod packing;
mod socket;
pub(crate) mod stripes;
pub(crate) mod tls;
