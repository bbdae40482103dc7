//! `nodeferry serve`, through its HTTP API.

mod apart;
mod commands;
mod exec;
mod files;
mod gate;
mod in_pod;
mod kept;
mod listeners;
mod manual;
mod nodes;
mod openapi;
mod owner;
mod page;
mod quotas;
mod reload;
mod rig;
mod shares;
mod terms;
mod walk;

pub(crate) use rig::{Client, LOCAL_TENANTS, Response, Server, local_cluster};
