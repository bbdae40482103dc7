//! Tells a source what to send of each file: only what the destination lacks, and only if it is finished.

use super::context::Pass;
use super::item::Item;
use super::item::Verdict;
use super::options::Purpose;
use super::trees::compare_ranges;
use super::trees::{Ends, Trees};
use crate::disk::blocks::RESUMABLE;
use crate::disk::umask::default_mode;
use crate::port::Port;
use crate::wire::message::{Order, Outcome, Piece, Signature, Wanted};
use crate::{Agent, RelativePath, Reuse};
use crate::{Entry, Error, Result, is_log};

/// From this size on, an old version is sampled before all of it is hashed.
const WORTH_SAMPLING: u64 = 32 << 20;
const WORTH_ASKING: u64 = 256 << 10;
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
    for item in batch {
        let entry = item.entry;
        let reuse = if insist || !can_check_blocks {
            Reuse::Nothing
        } else {
            choose_basis(pass, ends, item)?
        };
        if !matches!(reuse, Reuse::Nothing) || entry.size() >= RESUMABLE {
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

fn choose_basis(pass: &Pass<'_>, ends: &mut Ends, item: &Item<'_>) -> Result<Reuse> {
    let Item { entry, trusted, .. } = *item;
    if trusted > 0 {
        return Ok(Reuse::Old { trusted });
    }
    if let Some(like) = &item.like {
        let holder = pass
            .scope
            .earlier
            .as_ref()
            .map_or(pass.destination, |earlier| &earlier.location);
        let shares = shares_blocks(
            &mut ends.source,
            entry,
            &mut holder.port(pass.cancel)?,
            like,
            entry.size(),
        )?;
        return Ok(if shares {
            Reuse::Other(holder.address.clone(), like.clone())
        } else {
            Reuse::Nothing
        });
    }
    let Some(old) = item
        .existing
        .filter(|old| old.is_file() && pass.destination.abilities().blocks)
    else {
        return Ok(Reuse::Nothing);
    };
    // To send a small file that has changed takes less time than to ask a far node about it.
    let is_quicker_whole = entry.size() < WORTH_ASKING
        && item.verdict == Verdict::Copy
        && !is_log(&entry.path)
        && pass.destination.agent().is_some_and(Agent::is_far);
    let common = entry.size().min(old.size());
    let shares = !is_quicker_whole
        && shares_blocks(
            &mut ends.source,
            entry,
            &mut ends.destination,
            &entry.path,
            common,
        )?;
    Ok(if shares {
        Reuse::Old { trusted }
    } else {
        Reuse::Nothing
    })
}

/// Samples the first `length` bytes of both. Retrained weights share nothing with their old version, and hashing
/// that would be wasted.
fn shares_blocks(
    source: &mut Port,
    new: &Entry,
    holder: &mut Port,
    old: &RelativePath,
    length: u64,
) -> Result<bool> {
    if length < WORTH_SAMPLING {
        return Ok(true);
    }
    let samples = |path: &RelativePath| {
        let starts = (0..SAMPLES).map(|sample| length / SAMPLES * sample);
        Vec::from_iter(starts.map(|start| (path.clone(), start..start + SAMPLE_BYTES)))
    };
    Ok(
        compare_ranges(source, &samples(&new.path), holder, &samples(old))?
            .iter()
            .any(Option::is_some),
    )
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
        let mut source = self.source.port(self.cancel)?;
        let mut is_unfinished = false;
        // A port of its own, since it is left in the middle of an answer.
        let _stopped = source.read(false, vec![order], &mut |piece| {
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
