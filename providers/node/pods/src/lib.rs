//! What the providers on Kubernetes share: a pod as a node, its tags, and its quantities.

mod pod;
mod quantity;
pub mod tags;

pub use crate::pod::{FIELDS, Pod, launched_fields};
pub use crate::quantity::quantity;

/// Marks the pods that one launch created. Their tags are exactly those that were set.
pub const LAUNCH_LABEL: &str = "nodeferry.dev/launch";

/// The tag in which the host keeps a node's type.
pub const TYPE_TAG: &str = "nodeferry-node-type";

/// A short, stable stand-in for any text, valid in a name and as a label's value. FNV-1a, with a
/// last mix so that texts which differ in one character share no prefix.
pub fn fingerprint(text: &str) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    format!(
        "{:016x}",
        (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    )
}
