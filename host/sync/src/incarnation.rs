//! One life of a source, from one start of its machine or its folder to the next.

use serde::{Deserialize, Serialize};

use crate::entry::Stamp;

/// A restarted container keeps its name and its pod, and gets a new one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// Changes when the machine or the container starts again.
    pub machine: Stamp,
    /// Changes when another folder takes the path. None if there is no folder, or no telling.
    pub folder: Option<Stamp>,
    /// Whether the path is on no volume. A container's restart wipes such a folder.
    pub is_on_root_mount: bool,
}
