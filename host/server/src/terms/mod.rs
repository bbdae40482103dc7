//! What a tenant may do: the operator's file, and the rights that it gives.

mod apart;
mod confine;
mod file;
mod rights;
mod show;
mod written;

pub(crate) use self::file::read;
pub(crate) use self::rights::Rights;
