//! Reads parts of the job's files, within `policy.grants.read`.

use super::host;
use crate::Result;

/// Returns up to `length` bytes of a node's file, or with no node of the driver's. It is shorter only
/// at the file's end. All of `length` counts against the grant.
pub fn read(node: Option<&str>, path: &str, offset: u64, length: u32) -> Result<Vec<u8>> {
    host::read(node, path, offset, length)
}
