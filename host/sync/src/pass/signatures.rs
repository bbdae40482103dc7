//! Finds what a destination has of each file, so that only the rest is sent.

use super::plan::Item;
use super::trees::Ends;
use crate::disk::basis::RESUMABLE;
use crate::wire::message::{Signature, Wanted};
use crate::{Entry, Result};

/// From this size on, an old version is sampled before all of it is hashed.
const WORTH_SAMPLING: u64 = 32 << 20;
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 32 << 10;

/// Asks the destination what it has of each file. A small new file needs no asking.
pub(super) fn signatures<'i>(
    ends: &mut Ends<'_>,
    batch: impl Iterator<Item = &'i Item<'i>>,
    insist: bool,
) -> Result<Vec<Signature>> {
    let (mut signatures, mut wanted, mut positions) = (Vec::new(), Vec::new(), Vec::new());
    for Item { entry, existing, .. } in batch {
        let reuse = match existing.filter(|existing| existing.is_file() && !insist) {
            Some(old) => shares_blocks(ends, entry, old)?,
            None => false,
        };
        if reuse || entry.size() >= RESUMABLE {
            wanted.push(Wanted { path: entry.path.clone(), size: entry.size(), reuse });
            positions.push(signatures.len());
        }
        signatures.push(Signature::default());
    }
    if !wanted.is_empty() {
        for (position, signature) in positions.into_iter().zip(ends.destination.signatures(&wanted)?) {
            signatures[position] = signature;
        }
    }
    Ok(signatures)
}

/// Retrained weights share nothing with their old version, and hashing that would be wasted.
fn shares_blocks(ends: &mut Ends<'_>, new: &Entry, old: &Entry) -> Result<bool> {
    let common = new.size().min(old.size());
    if common < WORTH_SAMPLING {
        return Ok(true);
    }
    let starts = (0..SAMPLES).map(|sample| common / SAMPLES * sample);
    let samples: Vec<_> = starts.map(|start| (new.path.clone(), start..start + SAMPLE_BYTES)).collect();
    Ok(ends.compare_ranges(&samples)?.iter().any(Option::is_some))
}
