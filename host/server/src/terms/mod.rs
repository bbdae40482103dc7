//! What a tenant may do: the operator's file, and the rights that it gives.

mod apart;
mod confine;
mod file;
mod rights;
pub(crate) mod secret;
mod show;
mod written;

pub(crate) use self::file::{TenantRights, read};
pub(crate) use self::rights::Rights;
