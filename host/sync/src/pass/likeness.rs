//! Finds, for a large new file, one that the destination already has and that may share most of its blocks: the
//! same file under its old name, or its twin in the checkpoint before. It is only a guess, which hashes then settle.

use std::collections::HashMap;

use super::context::Pass;
use super::item::Item;
use super::trees::Trees;
use crate::disk::blocks::RESUMABLE;
use crate::{Entry, Ledger, Location, RelativePath, Result};

/// The folder that a stage's files are bound for.
#[derive(Clone)]
pub struct Earlier {
    pub(super) location: Location,
    pub(super) ledger: Ledger,
}

impl std::fmt::Debug for Earlier {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.location.path().fmt(formatter)
    }
}

impl Pass<'_> {
    pub(super) fn find_likenesses(&self, trees: &Trees, items: &mut [Item<'_>]) -> Result<()> {
        let is_large = |entry: &Entry| entry.size() >= RESUMABLE;
        let is_new = |item: &&mut Item<'_>| {
            item.carries_data() && item.existing.is_none() && is_large(item.entry)
        };
        let new: Vec<_> = items.iter_mut().filter(is_new).collect();
        if new.is_empty() || trees.has_store {
            return Ok(());
        }
        let earlier = self.scope.earlier.as_ref();
        let listed = trees
            .destination
            .entries()
            .iter()
            .filter(|copy| earlier.is_none() && is_large(copy));
        let unmoved = |entry: &Entry| {
            (
                entry.size(),
                entry.status.modified.seconds,
                entry.status.modified.nanoseconds,
            )
        };
        let old_names: HashMap<_, _> = listed
            .clone()
            .map(|copy| (unmoved(copy), &copy.path))
            .collect();
        earlier
            .map_or(self.ledger, |earlier| &earlier.ledger)
            .update(|book| {
                // The listing may be of a few paths only.
                let recorded = book
                    .paths()
                    .filter(|path| book.records(path).iter().any(|it| it.owns() && !it.folder));
                let mut kin: HashMap<_, Vec<_>> = new
                    .iter()
                    .map(|item| (outline(&item.entry.path), Vec::new()))
                    .collect();
                for path in recorded.chain(listed.map(|copy| &copy.path)) {
                    kin.get_mut(&outline(path))
                        .into_iter()
                        .for_each(|paths| paths.push(path));
                }
                for item in new {
                    let path = &item.entry.path;
                    let others = kin[&outline(path)]
                        .iter()
                        .copied()
                        .filter(|other| earlier.is_some() || *other != path);
                    item.like = old_names
                        .get(&unmoved(item.entry))
                        .copied()
                        .or_else(|| closest(path, others))
                        .cloned();
                }
            })
    }
}

fn runs(path: &RelativePath) -> impl Iterator<Item = &[u8]> {
    path.as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
}

/// Equal for paths that differ only in their numbers.
fn outline(path: &RelativePath) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    runs(path).for_each(|run| hasher.update(if run[0].is_ascii_digit() { b"0" } else { run }));
    hasher.finalize()
}

/// Prefers the same file name, then the same start of the path, and then the highest numbers.
fn closest<'p>(
    path: &RelativePath,
    others: impl Iterator<Item = &'p RelativePath>,
) -> Option<&'p RelativePath> {
    others.max_by_key(|other| {
        let shared = runs(path)
            .zip(runs(other))
            .take_while(|(ours, theirs)| ours == theirs)
            .count();
        (
            other.name() == path.name(),
            shared,
            Vec::from_iter(runs(other).map(|run| (run.len(), run))),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closest_is_the_same_shard_of_the_same_trial_in_the_latest_step() {
        let path = |text: &str| RelativePath::new(text).unwrap();
        let all = [
            "t1/step-9/r3",
            "t1/step-10/r3",
            "t1/step-20/r2",
            "t2/step-20/r3",
            "t1/step-10/other",
        ]
        .map(path);
        let new = path("t1/step-20/r3");
        let kin = all.iter().filter(|other| outline(other) == outline(&new));
        assert_eq!(kin.clone().count(), 4);
        assert_eq!(closest(&new, kin), Some(&all[1]));
    }
}
