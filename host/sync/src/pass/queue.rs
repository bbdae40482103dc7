//! Cuts a transfer's files into the batches that its relays take.

use crate::disk::blocks::RESUMABLE;

const BATCH_FILES: usize = 512;
const BATCH_BYTES: u64 = 8 << 20;
/// Fewer files are not worth a relay of their own.
const LEAST_SHARE: usize = 32;

pub(super) struct Queue {
    /// Each file's index and size. The small ones come first, so that logs do not wait for checkpoints.
    files: Vec<(usize, u64)>,
    even_share: usize,
    most_relays: usize,
    /// How many files have been taken.
    taken: usize,
}

impl Queue {
    /// With `files_at_once`, so many relays each take one file at a time.
    pub(super) fn new(
        files: impl Iterator<Item = (usize, u64)>,
        files_at_once: Option<usize>,
    ) -> Self {
        let (mut files, large): (Vec<_>, Vec<_>) = files.partition(|(_, size)| *size < RESUMABLE);
        let most_relays = files_at_once.unwrap_or_else(crate::threads::parallelism);
        let even_share = match files_at_once {
            Some(_) => 1,
            None => files
                .len()
                .div_ceil(most_relays)
                .clamp(LEAST_SHARE, BATCH_FILES),
        };
        files.extend(large);
        Self {
            files,
            even_share,
            most_relays,
            taken: 0,
        }
    }

    /// How many relays it can keep busy.
    pub(super) fn relays(&self) -> usize {
        let next = |start: &usize| Some(start + self.batch(*start, self.even_share).len());
        let starts = std::iter::successors(Some(self.taken), next);
        starts
            .take_while(|start| *start < self.files.len())
            .take(self.most_relays)
            .count()
    }

    /// While a `quicker_route_may_open`, batches start short and grow, so that little goes the slow way
    /// and nothing waits.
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

    /// A large file is a batch alone.
    fn batch(&self, start: usize, most: usize) -> &[(usize, u64)] {
        let rest = &self.files[start..];
        let mut bytes = 0;
        let small = rest.iter().take(most).take_while(|(_, size)| {
            let fits = *size < RESUMABLE && bytes < BATCH_BYTES;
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
            None,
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
        let relays = |sizes: &[u64]| Queue::new(sizes.iter().copied().enumerate(), None).relays();
        assert_eq!(
            [
                relays(&[]),
                relays(&[10; LEAST_SHARE]),
                relays(&[10, RESUMABLE])
            ],
            [0, 1, 2]
        );
        assert_eq!(relays(&[RESUMABLE - 1; 4]), 2);
        assert_eq!(relays(&[RESUMABLE; 100]), crate::threads::parallelism());
    }
}
