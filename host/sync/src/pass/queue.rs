//! Cuts a transfer's files into the batches that its relays take.

use crate::disk::blocks::RESUMABLE;
use crate::endpoint::node::MAX_BATCH;

const BATCH_FILES: usize = 512;
/// Each batch costs a round trip. To a far node, these many relays hide that.
const FAR_RELAYS: usize = 8;
/// A smaller file costs the driver's link less by crossing it than by the requests that would spare it that.
pub(super) const WORTH_SIGNING: u64 = 512 << 10;

/// How to cut.
#[derive(Clone, Copy)]
pub(super) struct Batching {
    relays: usize,
    /// Fewer files are not worth a relay of their own.
    least_files: usize,
    most_files: usize,
    /// A batch ends with the file that takes it to this size.
    most_bytes: u64,
    /// A file of this size is a batch alone.
    large: u64,
}

impl Batching {
    /// The nodes of a chain must take the same batches in the same order, and each batch must fill the chain anew.
    pub(super) const FOR_CHAIN: Self = Self {
        relays: 1,
        least_files: 1,
        most_files: MAX_BATCH,
        most_bytes: 1 << 30,
        large: u64::MAX,
    };

    pub(super) fn between_disks(is_far: bool) -> Self {
        Self {
            relays: if is_far {
                FAR_RELAYS
            } else {
                crate::threads::parallelism()
            },
            least_files: 32,
            most_files: BATCH_FILES,
            most_bytes: 8 << 20,
            large: RESUMABLE,
        }
    }

    /// A store takes one file at a time. A node reads a few ahead.
    pub(super) fn with_store(relays: usize, has_node: bool) -> Self {
        Self {
            relays,
            least_files: 1,
            most_files: if has_node { 8 } else { 1 },
            most_bytes: WORTH_SIGNING,
            large: WORTH_SIGNING,
        }
    }
}

pub(super) struct Queue {
    /// Each file's index and size. The small ones come first, so that logs do not wait for checkpoints.
    files: Vec<(usize, u64)>,
    batching: Batching,
    even_share: usize,
    /// How many files have been taken.
    taken: usize,
}

impl Queue {
    pub(super) fn new(files: impl Iterator<Item = (usize, u64)>, batching: Batching) -> Self {
        let (mut files, large): (Vec<_>, Vec<_>) =
            files.partition(|(_, size)| *size < batching.large);
        let even_share = files
            .len()
            .div_ceil(batching.relays)
            .clamp(batching.least_files, batching.most_files);
        files.extend(large);
        Self {
            files,
            batching,
            even_share,
            taken: 0,
        }
    }

    /// How many relays it can keep busy.
    pub(super) fn relays(&self) -> usize {
        let next = |start: &usize| Some(start + self.batch(*start, self.even_share).len());
        let starts = std::iter::successors(Some(self.taken), next);
        starts
            .take_while(|start| *start < self.files.len())
            .take(self.batching.relays)
            .count()
    }

    /// While a `quicker_route_may_open`, batches start short and grow, so that little goes the slow way and nothing waits.
    pub(super) fn take(&mut self, quicker_route_may_open: bool) -> Option<Vec<usize>> {
        let most = if quicker_route_may_open {
            self.even_share.min(8 + self.taken / 2)
        } else {
            self.even_share
        };
        let batch: Vec<_> = self
            .batch(self.taken, most)
            .iter()
            .map(|(index, _)| *index)
            .collect();
        self.taken += batch.len();
        (!batch.is_empty()).then_some(batch)
    }

    fn batch(&self, start: usize, most: usize) -> &[(usize, u64)] {
        let rest = &self.files[start..];
        let mut bytes = 0;
        let small = rest.iter().take(most).take_while(|(_, size)| {
            let fits = *size < self.batching.large && bytes < self.batching.most_bytes;
            bytes = size.saturating_add(bytes);
            fits
        });
        &rest[..small.count().max(1).min(rest.len())]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_files_go_first_in_growing_batches_and_a_large_one_goes_alone() {
        let mut queue = Queue::new(
            [RESUMABLE, RESUMABLE]
                .into_iter()
                .chain([10; 5000])
                .enumerate(),
            Batching::between_disks(false),
        );
        let mut lengths = |slow| [(); 3].map(|()| queue.take(slow).unwrap().len());
        assert_eq!(
            (lengths(true), lengths(false)),
            ([8, 12, 18], [BATCH_FILES; 3])
        );
        let rest: Vec<_> = std::iter::from_fn(|| queue.take(false)).collect();
        assert_eq!(rest[rest.len() - 2..], [[0], [1]]);
        assert_eq!(rest.concat().len(), 5002 - 38 - 3 * BATCH_FILES);
    }

    #[test]
    fn there_are_no_more_relays_than_batches() {
        let relays = |sizes: &[u64]| {
            Queue::new(
                sizes.iter().copied().enumerate(),
                Batching::between_disks(false),
            )
            .relays()
        };
        assert_eq!(
            [relays(&[]), relays(&[10; 32]), relays(&[10, RESUMABLE])],
            [0, 1, 2]
        );
        assert_eq!(relays(&[RESUMABLE - 1; 4]), 2);
        assert_eq!(relays(&[RESUMABLE; 100]), crate::threads::parallelism());
    }
}
