//! More that `decide` can do. It takes effect with the decision. Each setting stands until it is given
//! again, or until the next `Start`.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::host::{self, Caps, Skipped};
use crate::Result;

/// Keeps transfers from copying these paths, each with a reason that `status` shows. Unless the job
/// sets `may_skip`, a flush copies them all the same.
pub fn skip(paths: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) {
    let skipped = paths.into_iter().map(|(path, reason)| Skipped {
        path: path.into(),
        reason: reason.into(),
        extra: Vec::new(),
    });
    host::skip(&skipped.collect::<Vec<_>>());
}

/// Skips each file of over `largest_file` bytes, and lowers the job's rate. None lifts a cap.
pub fn cap(largest_file: Option<u64>, bytes_per_second: Option<u64>) {
    host::cap(&Caps {
        largest_file,
        bytes_per_second,
        extra: Vec::new(),
    });
}

/// Keeps what these globs match from being pruned or deleted.
pub fn pin(globs: &[String]) {
    host::pin(globs);
}

/// Keeps `value`, as at most 64 KiB of JSON, across restarts and swaps of this plugin.
pub fn remember(value: &impl Serialize) -> Result<()> {
    host::remember(&serde_json::to_vec(value)?);
    Ok(())
}

/// Returns what was last remembered. None if nothing was, or it is of another type.
pub fn recall<T: DeserializeOwned>() -> Option<T> {
    serde_json::from_slice(&host::recall()).ok()
}
