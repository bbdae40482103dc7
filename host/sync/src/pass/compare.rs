//! Settles by content what the stamps leave in doubt. Only a proof of sameness spares a file.
//!
//! Two disks each hash their own copy. A store cannot hash, so the other end's file is held against
//! what is known of the object: the content in the ledger, or else the store's own checksum.

use md5::{Digest as _, Md5};

use super::context::{Pass, Side};
use super::item::{Item, Verdict};
use super::trees::Ends;
use crate::disk::umask::default_mode;
use crate::endpoint::Checksum;
use crate::entry::{Entry, Stamp};
use crate::error::Result;
use crate::ledger::book::{Record, Role, content_stamp};
use crate::wire::message::{Algorithm, Certainty, Digest, Hashed};

/// A file's content is known to be the same at both ends.
#[derive(Clone, Copy)]
pub(super) struct Sameness {
    /// How sure the source is to stay as it is.
    pub(super) certainty: Certainty,
    /// For the ledger's [`Record::content`].
    content: Stamp,
}

/// A file of the source, and one of the same size at the destination.
pub(super) type Pair<'e> = (&'e Entry, &'e Entry);

/// Returns None for each pair that differs, or cannot be shown not to.
pub(super) fn compare_files(
    pass: &Pass<'_>,
    ends: &mut Ends,
    pairs: &[Pair<'_>],
) -> Result<Vec<Option<Sameness>>> {
    if pass.source.is_store() && pass.destination.is_store() {
        return Ok(compare_checksums(ends, pairs));
    }
    if let Some(side) = pass.store_side() {
        return compare_with_store(pass, ends, side, pairs);
    }
    let ranges: Vec<_> = pairs
        .iter()
        .map(|(file, _)| (file.path.clone(), 0..file.size()))
        .collect();
    let sameness = |certainty| Sameness {
        certainty,
        content: Stamp::NONE,
    };
    Ok(ends
        .compare_ranges(&ranges)?
        .into_iter()
        .map(|same| same.map(sameness))
        .collect())
}

/// Compares the chosen files, and gives each the verdict that follows.
pub(super) fn settle_by_content(
    pass: &Pass<'_>,
    ends: &mut Ends,
    items: &mut Vec<Item<'_>>,
    is_chosen: impl Fn(&Item<'_>) -> bool,
) -> Result<()> {
    if pass.store_side().is_some() {
        settle_contests_with_store(pass, ends, items)?;
        return settle_with_store(pass, ends, items);
    }
    let doubtful: Vec<_> = items
        .iter_mut()
        .filter(|item| item.entry.is_file() && is_chosen(item))
        .collect();
    let range = |item: &&mut Item<'_>| (item.entry.path.clone(), item.trusted..item.entry.size());
    let answers = ends.compare_ranges(&Vec::from_iter(doubtful.iter().map(range)))?;
    for (item, same) in doubtful.into_iter().zip(answers) {
        if let Some(doubt @ (Certainty::Recent | Certainty::Open)) = same {
            item.version.certainty = doubt;
        }
        match (item.verdict, same) {
            (Verdict::Contest, Some(_)) => item.verdict = Verdict::Share,
            (Verdict::Contest, None) => item.verdict = Verdict::Divert,
            (_, Some(_)) => item.displaced = None,
            (_, None) => item.verdict = Verdict::Copy,
        }
    }
    Ok(())
}

/// No transfer with a store finds out that it was needless. So every doubt is settled now, and what is
/// the same goes into the ledger and out of the plan.
fn settle_with_store(pass: &Pass<'_>, ends: &mut Ends, items: &mut Vec<Item<'_>>) -> Result<()> {
    // An object cannot be torn, and a flush checks what else could have become of a log that has not changed.
    items.retain(|item| item.verdict != Verdict::Compare || item.trusted == 0);
    let doubtful = || {
        let doubtful = items.iter().filter(|item| item.verdict == Verdict::Compare);
        doubtful.filter_map(|item| Some((item.entry, item.existing?)))
    };
    if doubtful().next().is_none() {
        return Ok(());
    }
    let files: Vec<_> = doubtful().filter(|(entry, _)| entry.is_file()).collect();
    let mut answers = compare_files(pass, ends, &files)?.into_iter();
    // A link is in doubt only if both listings show the same target.
    let same_link = Sameness {
        certainty: Certainty::Settled,
        content: Stamp::NONE,
    };
    pass.ledger.update(|book| {
        let source = book.add_source(&pass.source.origin());
        items.retain_mut(|item| {
            let (Verdict::Compare, Some(copy)) = (item.verdict, item.existing) else {
                return true;
            };
            let same = if item.entry.is_file() {
                answers.next().flatten()
            } else {
                Some(same_link)
            };
            let Some(Sameness { certainty, content }) = same else {
                item.verdict = Verdict::Copy;
                return true;
            };
            let own = book.record(&item.entry.path, source);
            let role = match own.map(|own| own.role) {
                Some(Role::Owner | Role::Claimed | Role::Unconfirmed) => Role::Owner,
                Some(Role::Released) => Role::Released,
                Some(Role::Pruned) if own.is_some_and(|own| own.describes(copy)) => Role::Pruned,
                _ => Role::Found,
            };
            let mut record = Record {
                content,
                ..Record::new(source, role, item.entry, copy.status.copy_stamp())
            };
            if certainty != Certainty::Settled {
                record.version.certainty = certainty;
            }
            book.set(&item.entry.path, record);
            false
        });
    })
}

/// Shares each contested path whose object has the same content, and diverts the others.
fn settle_contests_with_store(
    pass: &Pass<'_>,
    ends: &mut Ends,
    items: &mut [Item<'_>],
) -> Result<()> {
    let contested: Vec<_> = items
        .iter_mut()
        .filter(|item| item.verdict == Verdict::Contest)
        .collect();
    if contested.is_empty() {
        return Ok(());
    }
    let pairs: Vec<_> = contested
        .iter()
        .map(|item| (item.entry, item.existing.unwrap_or(item.entry)))
        .collect();
    for (item, same) in contested
        .into_iter()
        .zip(compare_files(pass, ends, &pairs)?)
    {
        item.verdict = if same.is_some() {
            Verdict::Share
        } else {
            Verdict::Divert
        };
        item.version.certainty = same.map_or(item.version.certainty, |same| same.certainty);
    }
    Ok(())
}

/// Between two stores.
fn compare_checksums(ends: &mut Ends, pairs: &[Pair<'_>]) -> Vec<Option<Sameness>> {
    let compare = |(object, _): &Pair<'_>| {
        let is_same =
            ends.source.checksum(&object.path)? == ends.destination.checksum(&object.path)?;
        is_same.then_some(Sameness {
            certainty: Certainty::Settled,
            content: Stamp::NONE,
        })
    };
    pairs.iter().map(compare).collect()
}

/// `side` is the end that is a store.
fn compare_with_store(
    pass: &Pass<'_>,
    ends: &mut Ends,
    side: Side,
    pairs: &[Pair<'_>],
) -> Result<Vec<Option<Sameness>>> {
    let (store, disk) = match side {
        Side::Source => (&mut ends.source, pass.destination),
        Side::Destination => (&mut ends.destination, pass.source),
    };
    let object = |index: usize| {
        if side == Side::Source {
            pairs[index].0
        } else {
            pairs[index].1
        }
    };
    let file = |index: usize| {
        if side == Side::Source {
            pairs[index].1
        } else {
            pairs[index].0
        }
    };
    let certainty = |hashed: &Hashed| {
        if side == Side::Source {
            Certainty::Settled
        } else {
            hashed.certainty
        }
    };
    let records: Vec<Option<Record>> = pass.ledger.update(|book| {
        let source = book.find_source(&pass.source.origin());
        pairs
            .iter()
            .map(|(entry, _)| book.record(&entry.path, source?).copied())
            .collect()
    })?;
    let known_content = |index: usize| {
        let is_of_object = |record: &Record| match side {
            // The record tells what was received, and no store has checked that.
            Side::Source if pass.options.checksum => false,
            Side::Source => record.version.stamp == object(index).stamp(),
            Side::Destination => record.describes(object(index)),
        };
        records[index]
            .filter(is_of_object)
            .map(|record| record.content)
            .filter(|it| *it != Stamp::NONE)
    };
    let whole = |index: usize| (file(index).path.clone(), 0..file(index).size());
    let mut answers = vec![None; pairs.len()];

    let (known, unknown): (Vec<_>, Vec<_>) =
        (0..pairs.len()).partition(|&index| known_content(index).is_some());
    let ranges: Vec<_> = known.iter().map(|&index| whole(index)).collect();
    for (index, hashed) in
        known
            .into_iter()
            .zip(disk.digests(Algorithm::Transfer, &ranges, pass.cancel)?)
    {
        let Some(hashed) = hashed else { continue };
        let content = content_stamp(&hashed.digest, file(index).status.mode);
        if known_content(index) == Some(content) {
            answers[index] = Some(Sameness {
                certainty: certainty(&hashed),
                content,
            });
        }
    }

    // A store's checksum need not be an MD5, so a mismatch proves nothing. A match is no accident.
    let checked = unknown
        .into_iter()
        .filter_map(|index| Some((index, store.checksum(&object(index).path)?)));
    let checked: Vec<_> = checked.collect();
    let ranges_of = |(index, checksum): &(usize, Checksum)| match checksum {
        Checksum::Whole(_) => vec![whole(*index)],
        Checksum::OfParts(parts, _) => parts
            .iter()
            .map(|part| (file(*index).path.clone(), part.clone()))
            .collect(),
    };
    let ranges: Vec<_> = checked.iter().flat_map(ranges_of).collect();
    let mut hashes = disk
        .digests(Algorithm::Md5, &ranges, pass.cancel)?
        .into_iter();
    let mut unsure_of_mode = Vec::new();
    for (index, checksum) in checked {
        let Some(hashed) = matching(&checksum, &mut hashes) else {
            continue;
        };
        answers[index] = Some(Sameness {
            certainty: certainty(&hashed),
            content: Stamp::NONE,
        });
        // Asking costs a request, which is not spent on the usual mode of a file that is new to the ledger.
        if records[index].is_some() || file(index).status.mode != default_mode(false) {
            unsure_of_mode.push(index);
        }
    }

    let objects: Vec<_> = unsure_of_mode
        .iter()
        .map(|&index| object(index).clone())
        .collect();
    for (index, inspected) in unsure_of_mode.into_iter().zip(store.inspect(&objects)?) {
        let has_same_mode = |object: Entry| {
            !object.status.has_metadata() || object.status.mode == file(index).status.mode
        };
        if !inspected.is_some_and(has_same_mode) {
            answers[index] = None;
        }
    }
    // An object can have been damaged since its record was made, and a copy of it with it.
    let recorded: Vec<_> = (0..pairs.len())
        .filter(|&index| pass.scope.hashes.contains_key(&file(index).path))
        .collect();
    let ranges: Vec<_> = recorded.iter().map(|&index| whole(index)).collect();
    for (index, hashed) in
        recorded
            .into_iter()
            .zip(disk.digests(Algorithm::Blake3, &ranges, pass.cancel)?)
    {
        let hashed = hashed
            .filter(|hashed| pass.scope.hashes.get(&file(index).path) == Some(&hashed.digest));
        answers[index] = hashed.map(|hashed| Sameness {
            certainty: certainty(&hashed),
            content: Stamp::NONE,
        });
    }
    Ok(answers)
}

/// Takes a file's hashes from `hashes`, and returns the last of them if they add up to `checksum`.
fn matching(
    checksum: &Checksum,
    hashes: &mut impl Iterator<Item = Option<Hashed>>,
) -> Option<Hashed> {
    match checksum {
        Checksum::Whole(digest) => hashes.next()?.filter(|hashed| hashed.digest == *digest),
        Checksum::OfParts(parts, digest) => {
            let own: Vec<_> = hashes.take(parts.len()).collect();
            let own: Vec<Hashed> = own.into_iter().collect::<Option<_>>()?;
            let sum = own
                .iter()
                .fold(Md5::new(), |sum, part| sum.chain_update(part.digest));
            own.last()
                .copied()
                .filter(|_| Digest::from(sum.finalize()) == *digest)
        }
    }
}
