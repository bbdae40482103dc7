//! Tells a source what to send of each file: only what the destination lacks, and only if it is finished.

use super::context::Pass;
use super::item::Item;
use super::options::Purpose;
use super::trees::{Ends, Trees};
use crate::disk::blocks::RESUMABLE;
use crate::disk::umask::default_mode;
use crate::wire::message::{Order, Outcome, Piece, Signature, Wanted};
use crate::{Entry, Error, Result, is_log};

/// From this size on, an old version is sampled before all of it is hashed.
const WORTH_SAMPLING: u64 = 32 << 20;
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 32 << 10;

/// Asks the destination what it has of each file. A small new file needs no asking.
pub(super) fn signatures<'i>(
    pass: &Pass<'_>,
    ends: &mut Ends,
    batch: impl Iterator<Item = &'i Item<'i>>,
    insist: bool,
) -> Result<Vec<Signature>> {
    let can_check_blocks = pass.source.abilities().blocks;
    let mut signatures = Vec::new();
    let mut wanted = Vec::new();
    let mut positions = Vec::new();
    for Item {
        entry, existing, ..
    } in batch
    {
        let reuse = match existing.filter(|existing| {
            existing.is_file() && !insist && can_check_blocks && pass.destination.abilities().blocks
        }) {
            Some(old) => shares_blocks(ends, entry, old)?,
            None => false,
        };
        if reuse || entry.size() >= RESUMABLE {
            let only_part_of = (!can_check_blocks).then(|| entry.stamp());
            wanted.push(Wanted {
                path: entry.path.clone(),
                size: entry.size(),
                reuse,
                only_part_of,
            });
            positions.push(signatures.len());
        }
        signatures.push(Signature::default());
    }
    if !wanted.is_empty() {
        for (position, signature) in positions
            .into_iter()
            .zip(ends.destination.signatures(&wanted)?)
        {
            signatures[position] = signature;
        }
    }
    Ok(signatures)
}

/// Retrained weights share nothing with their old version, and hashing that would be wasted.
fn shares_blocks(ends: &mut Ends, new: &Entry, old: &Entry) -> Result<bool> {
    let common = new.size().min(old.size());
    if common < WORTH_SAMPLING {
        return Ok(true);
    }
    let starts = (0..SAMPLES).map(|sample| common / SAMPLES * sample);
    let samples: Vec<_> = starts
        .map(|start| (new.path.clone(), start..start + SAMPLE_BYTES))
        .collect();
    Ok(ends.compare_ranges(&samples)?.iter().any(Option::is_some))
}

impl Pass<'_> {
    pub(super) fn order(&self, trees: &Trees, item: &Item<'_>, signature: Signature) -> Order {
        let old_file = item.existing.filter(|old| old.is_file());
        Order {
            path: item.entry.path.clone(),
            signature,
            least_size: self.least_size(trees, item),
            usual_mode: old_file.map_or_else(|| default_mode(false), |old| old.status.mode),
        }
    }

    /// Asks the source whether it would abandon a file as unfinished, and reads none of it.
    pub(super) fn is_in_mid_save(&self, trees: &Trees, item: &Item<'_>) -> Result<bool> {
        let order = self.order(trees, item, Signature::default());
        if item.entry.size() >= order.least_size {
            return Ok(false);
        }
        let mut is_unfinished = false;
        // A port of its own, since it is left in the middle of an answer.
        let _stopped = self
            .source
            .port(self.cancel)?
            .read(false, vec![order], &mut |piece| {
                is_unfinished = matches!(piece, Piece::Abandon(Outcome::Unfinished));
                Err(Error::cancelled())
            });
        Ok(is_unfinished)
    }

    /// A result that is open for writing and shorter than this is in the middle of its save.
    fn least_size(
        &self,
        trees: &Trees,
        Item {
            entry, existing, ..
        }: &Item<'_>,
    ) -> u64 {
        let Pass { options, scope, .. } = self;
        if options.purpose != Purpose::Results || scope.takes_unfinished || is_log(&entry.path) {
            return 0;
        }
        match trees.folders.finished.around(&entry.path) {
            // With no marker, it may have been called finished only because its writer paused.
            Some(group) if !scope.holds.is_marked(&trees.source, group) => u64::MAX,
            _ => existing.map_or(0, Entry::size),
        }
    }
}
