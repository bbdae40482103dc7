//! Cuts a transfer's files into the batches that its lanes take.

use std::collections::VecDeque;

use crate::disk::basis::RESUMABLE;

const BATCH_FILES: usize = 512;
const BATCH_BYTES: u64 = 8 << 20;
/// Fewer files are not worth a lane of their own.
const LEAST_SHARE: usize = 32;

pub(super) struct Queue {
    /// Each file's index and size. The small ones come first, so that logs do not wait for checkpoints.
    files: VecDeque<(usize, u64)>,
    even_share: usize,
    /// How many files have been taken.
    taken: usize,
}

impl Queue {
    pub(super) fn new(files: impl Iterator<Item = (usize, u64)>) -> Self {
        let (mut files, large): (VecDeque<_>, VecDeque<_>) = files.partition(|(_, size)| *size < RESUMABLE);
        let even_share = files.len().div_ceil(crate::parallelism()).clamp(LEAST_SHARE, BATCH_FILES);
        files.extend(large);
        Self { files, even_share, taken: 0 }
    }

    /// How many lanes it can keep busy.
    pub(super) fn lanes(&self) -> usize {
        let mut trial = Self { files: self.files.clone(), ..*self };
        std::iter::from_fn(|| trial.take(false)).take(crate::parallelism()).count()
    }

    /// A large file is a batch alone. While a `quicker_route_may_open`, batches start short and grow,
    /// so that little goes the slow way and nothing waits.
    pub(super) fn take(&mut self, quicker_route_may_open: bool) -> Option<Vec<usize>> {
        let most =
            if quicker_route_may_open { self.even_share.min(8 + self.taken / 2) } else { self.even_share };
        let (first, mut bytes) = self.files.pop_front()?;
        let mut batch = vec![first];
        while batch.len() < most
            && bytes < BATCH_BYTES
            && let Some((index, size)) = self.files.pop_front_if(|(_, size)| *size < RESUMABLE)
        {
            batch.push(index);
            bytes += size;
        }
        self.taken += batch.len();
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_files_go_first_in_growing_batches_and_a_large_one_goes_alone() {
        let mut queue = Queue::new([RESUMABLE, RESUMABLE].into_iter().chain([10; 5000]).enumerate());
        let mut lengths = |slow| [(); 3].map(|()| queue.take(slow).unwrap().len());
        assert_eq!((lengths(true), lengths(false)), ([8, 12, 18], [BATCH_FILES; 3]));
        let rest: Vec<_> = std::iter::from_fn(|| queue.take(false)).collect();
        assert_eq!(rest[rest.len() - 2..], [[0], [1]]);
        assert_eq!(rest.concat().len(), 5002 - 38 - 3 * BATCH_FILES);
    }
}
