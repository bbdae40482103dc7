//! How a file is cut into blocks and hashed.
//!
//! Blocks are fixed and aligned. That finds appends and rewrites in place, which is how logs and
//! checkpoints change; a rolling checksum would also find insertions, at several times the cost.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use md5::{Digest as _, Md5};
use rustix::fs::{SeekFrom, Stat};
use rustix::io::Errno;

use crate::Wanted;
use crate::wire::channel::prefix;
use crate::wire::message::{Digest, Header, Order, Piece, Signature, Sink, Version};

/// From this size on, a file that is cut off is kept and resumed.
pub(crate) const RESUMABLE: u64 = 4 << 20;

pub(super) const SMALLEST_BLOCK: u64 = 256 << 10;
const MAX_SCALE: u8 = 4;
/// A signature covers at most this many blocks: 1 TiB at the largest scale, in half a frame.
pub(super) const MAX_BLOCKS: u64 = 1 << 18;
/// In a signature: a block that the destination does not have.
pub(super) const NO_BLOCK: Digest = [0; 16];

impl Signature {
    pub fn empty_for(size: u64) -> Self {
        let scale = (0..MAX_SCALE).find(|scale| size <= (SMALLEST_BLOCK << scale) * MAX_BLOCKS / 4);
        Self {
            scale: scale.unwrap_or(MAX_SCALE),
            ..Self::default()
        }
    }

    /// For a store: it takes the first `trusted` bytes of a file on trust, and ends with `rest`.
    pub fn of_end(wanted: &Wanted, trusted: u64, rest: &[u8]) -> Self {
        let mut signature = Self::empty_for(wanted.size);
        let block_size = signature.block_size();
        signature
            .blocks
            .resize((trusted / block_size) as usize, NO_BLOCK);
        signature
            .blocks
            .extend(rest.chunks(block_size as usize).map(digest));
        Self {
            length: trusted + rest.len() as u64,
            trusted,
            ..signature
        }
    }

    /// Returns how much of a log's copy to take on trust, so that only its end is compared with the source.
    pub(crate) fn trusted_of(old_size: u64, new_size: u64) -> u64 {
        const LEAST_COMPARED: u64 = 64 << 10;
        let signature = Self::empty_for(new_size);
        let block_size = signature.block_size();
        if old_size < RESUMABLE || old_size > new_size || new_size > block_size * MAX_BLOCKS {
            return 0;
        }
        (old_size - LEAST_COMPARED) / block_size * block_size
    }

    pub(crate) fn block_size(&self) -> u64 {
        SMALLEST_BLOCK << self.scale.min(MAX_SCALE)
    }

    /// The length and digest of the block that starts at `offset`.
    pub(super) fn block_at(&self, offset: u64) -> Option<(usize, Digest)> {
        let size = self.block_size();
        let digest = *self.blocks.get(usize::try_from(offset / size).ok()?)?;
        let length = self.length.checked_sub(offset)?.min(size) as usize;
        (offset.is_multiple_of(size) && length > 0 && digest != NO_BLOCK)
            .then_some((length, digest))
    }
}

pub(crate) fn digest(bytes: &[u8]) -> Digest {
    shorten(blake3::hash(bytes))
}

fn shorten(hash: blake3::Hash) -> Digest {
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// The digest of a whole transfer: the header and each piece in order. Each byte is hashed once.
pub(super) struct Chain(blake3::Hasher);

impl Chain {
    pub(super) fn new(header: &Header) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&header.size.to_le_bytes());
        Self(hasher)
    }

    pub(super) fn add(&mut self, length: u64, digest: &Digest) {
        self.0.update(&length.to_le_bytes()).update(digest);
    }

    pub(super) fn finish(&self) -> Digest {
        shorten(self.0.finalize())
    }
}

/// Cuts a file into pieces, for a source that is no disk.
pub struct Sending<'s, 'k> {
    sink: &'s mut Sink<'k>,
    chain: Chain,
    block_size: usize,
}

impl<'s, 'k> Sending<'s, 'k> {
    /// Returns how many bytes at the start of a file of `size` the destination has already. The last
    /// block is always sent.
    pub fn resumes_at(order: &Order, size: u64) -> u64 {
        let block_size = order.signature.block_size();
        let is_whole = |offset| {
            order
                .signature
                .block_at(offset)
                .is_some_and(|(length, _)| length as u64 == block_size)
        };
        let mut offset = 0;
        while offset + block_size < size && is_whole(offset) {
            offset += block_size;
        }
        offset
    }

    /// Gives `sink` the header, and stands for all the bytes before [`Self::resumes_at`].
    pub fn begin(
        order: &Order,
        header: Header,
        sink: &'s mut Sink<'k>,
    ) -> crate::error::Result<Self> {
        sink(Piece::Begin(header))?;
        let block_size = order.signature.block_size();
        let mut chain = Chain::new(&header);
        for digest in order
            .signature
            .blocks
            .iter()
            .take((Self::resumes_at(order, header.size) / block_size) as usize)
        {
            chain.add(block_size, digest);
            sink(Piece::Same {
                length: block_size as u32,
            })?;
        }
        Ok(Self {
            sink,
            chain,
            block_size: block_size as usize,
        })
    }

    /// All but the last call must give a multiple of 4 MiB, the largest block.
    pub fn send(&mut self, bytes: &[u8]) -> crate::error::Result<()> {
        for block in bytes.chunks(self.block_size) {
            self.chain.add(block.len() as u64, &digest(block));
            (self.sink)(Piece::Data(block))?;
        }
        Ok(())
    }

    pub fn end(self, version: Version) -> crate::error::Result<()> {
        (self.sink)(Piece::End {
            digest: self.chain.finish(),
            version,
        })
    }
}

/// None if the file ends before the range does.
pub(super) fn digest_range(
    file: &File,
    range: Range<u64>,
    buffer: &mut Vec<u8>,
) -> io::Result<Option<Digest>> {
    let mut hasher = blake3::Hasher::new();
    let is_whole = read_range(file, range, buffer, |block| _ = hasher.update(block))?;
    Ok(is_whole.then(|| shorten(hasher.finalize())))
}

/// None if the file ends before the range does.
pub(super) fn md5_of_range(
    file: &File,
    range: Range<u64>,
    buffer: &mut Vec<u8>,
) -> io::Result<Option<Digest>> {
    let mut hasher = Md5::new();
    let is_whole = read_range(file, range, buffer, |block| hasher.update(block))?;
    Ok(is_whole.then(|| hasher.finalize().into()))
}

/// Returns false if the file ends before the range does.
fn read_range(
    file: &File,
    range: Range<u64>,
    buffer: &mut Vec<u8>,
    mut take: impl FnMut(&[u8]),
) -> io::Result<bool> {
    for offset in range.clone().step_by(SMALLEST_BLOCK as usize) {
        match read_block(
            file,
            offset,
            (range.end - offset).min(SMALLEST_BLOCK) as usize,
            buffer,
        )? {
            Some(block) => take(block),
            None => return Ok(false),
        }
    }
    Ok(true)
}

/// None if the file ends first.
pub(super) fn read_block<'a>(
    file: &File,
    offset: u64,
    length: usize,
    buffer: &'a mut Vec<u8>,
) -> io::Result<Option<&'a [u8]>> {
    let block = prefix(buffer, length);
    match file.read_exact_at(block, offset) {
        Ok(()) => Ok(Some(block)),
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        Err(cause) => Err(cause),
    }
}

#[allow(
    clippy::unnecessary_cast,
    reason = "the fields' types differ between platforms"
)]
pub(super) fn is_sparse(stat: &Stat) -> bool {
    (stat.st_blocks as u64)
        .saturating_mul(512)
        .saturating_add(SMALLEST_BLOCK)
        <= stat.st_size as u64
}

/// Where data resumes at or after `offset`. None if only a hole is left.
pub(super) fn next_data(file: &File, offset: u64) -> Option<u64> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Ok(data) => Some(data),
        Err(Errno::NXIO) => None,
        // The file system cannot say, so everything counts as data.
        Err(_) => Some(offset),
    }
}
