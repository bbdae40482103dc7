//! `nodeferry serve`, through its HTTP API.

mod files;
mod commands;
mod exec;
mod in_pod;
mod kept;
mod manual;
mod page;
mod gate;
mod listeners;
mod nodes;
mod openapi;
mod owner;
mod quotas;
mod reload;
mod rig;
mod shares;
mod terms;
mod walk;

pub(crate) use rig::{Client, LOCAL_TENANTS, Response, Server, local_cluster};
