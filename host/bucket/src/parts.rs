//! How a large file is cut up, and the memory that its parts may take.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The same as the AWS CLI's, so that its objects' ETags can be checked too.
pub(crate) const PART: u64 = 8 << 20;
pub(crate) const PARTS_IN_MEMORY: usize = 8;
/// The most that S3 copies in one request.
pub(crate) const LARGEST_COPY: u64 = 5 << 30;
const MOST_PARTS: u64 = 10_000;
/// Buffers up to this size are bounded well enough by the number of workers.
const UNCOUNTED: u64 = 512 << 10;

/// The ranges of a file's parts.
pub(crate) fn cut(size: u64) -> impl ExactSizeIterator<Item = Range<u64>> {
    let part = size.div_ceil(MOST_PARTS).next_multiple_of(PART).max(PART);
    (0..size.div_ceil(part) as usize)
        .map(move |index| index as u64 * part..size.min((index as u64 + 1) * part))
}

/// The same for a file whose first `copied` bytes are those of an object. Those take as few parts as can be.
pub(crate) fn cut_after(
    copied: u64,
    size: u64,
) -> (Vec<Range<u64>>, impl Iterator<Item = Range<u64>>) {
    let count = copied.div_ceil(LARGEST_COPY);
    let end_of = |index| (u128::from(copied) * u128::from(index) / u128::from(count)) as u64;
    let new = cut(size - copied).map(move |part| copied + part.start..copied + part.end);
    (
        (0..count)
            .map(|index| end_of(index)..end_of(index + 1))
            .collect(),
        new,
    )
}

/// Lends buffers, and makes a borrower wait while too many are out. They are used again because
/// the allocator would keep freed ones for each thread.
pub(crate) struct Buffers {
    room: Arc<Semaphore>,
    idle: Arc<Mutex<Vec<Vec<u8>>>>,
}

pub(crate) struct Buffer {
    bytes: Vec<u8>,
    home: Option<Home>,
}

struct Home {
    idle: Arc<Mutex<Vec<Vec<u8>>>>,
    _room: OwnedSemaphorePermit,
}

impl Buffers {
    pub(crate) fn new() -> Self {
        Self {
            room: Arc::new(Semaphore::new(PARTS_IN_MEMORY)),
            idle: Arc::default(),
        }
    }

    /// An empty buffer with room for `size` bytes.
    pub(crate) async fn lend(&self, size: u64) -> Buffer {
        let shares = size.div_ceil(PART).min(PARTS_IN_MEMORY as u64) as usize;
        let room = match size > UNCOUNTED {
            true => self
                .room
                .clone()
                .acquire_many_owned(shares as u32)
                .await
                .ok(),
            false => None,
        };
        let Some(_room) = room else {
            return Buffer {
                bytes: Vec::with_capacity(size as usize),
                home: None,
            };
        };
        let mut idle = self.idle.lock();
        // An outsize part stands in for several idle buffers, which are freed.
        let mut bytes = (0..shares)
            .filter_map(|_| idle.pop())
            .reduce(|first, _| first)
            .unwrap_or_default();
        bytes.reserve_exact(size.max(PART) as usize);
        Buffer {
            bytes,
            home: Some(Home {
                idle: self.idle.clone(),
                _room,
            }),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(home) = self
            .home
            .as_ref()
            .filter(|_| self.bytes.capacity() as u64 == PART)
        {
            self.bytes.clear();
            home.idle.lock().push(std::mem::take(&mut self.bytes));
        }
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn parts_cover_a_file_of_any_size_within_the_limit_on_their_number() {
        for size in [
            1,
            PART,
            PART + 1,
            MOST_PARTS * PART,
            MOST_PARTS * PART + 1,
            5 << 40,
        ] {
            assert!(cut(size).len() as u64 <= MOST_PARTS, "{size}");
            let end = cut(size).try_fold(0, |end, part| {
                (part.start == end && part.end > end).then_some(part.end)
            });
            assert_eq!(end, Some(size));
        }
    }

    #[test]
    fn borrower_waits_until_a_buffer_comes_back() {
        let buffers = Buffers::new();
        let mut out: Vec<_> = std::iter::from_fn(|| buffers.lend(PART).now_or_never())
            .take(100)
            .collect();
        assert_eq!(out.len(), PARTS_IN_MEMORY);
        out.pop();
        assert!(buffers.lend(2 * PART).now_or_never().is_none());
        assert!(buffers.lend(PART).now_or_never().is_some());
    }
}
