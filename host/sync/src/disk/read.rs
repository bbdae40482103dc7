//! Turns a source file into pieces: one version of it, or nothing.

use std::fs::File;
use std::io;

use rustix::fs::OFlags;

use super::blocks::{self, Chain, NO_BLOCK};
use super::root::Cursor;
use crate::wire::message::{Digest, Header, Outcome, Piece, Signature, Sink, Version};
use crate::{Error, RelativePath, Result, Status, Timestamp};

/// Why a file was not read to its end.
enum Stop {
    Vanished,
    Changed,
    Unreadable(io::Error),
    Sink(Error),
}

impl From<io::Error> for Stop {
    fn from(cause: io::Error) -> Self {
        Self::Unreadable(cause)
    }
}

/// Fails only if `sink` does. A file that cannot be sent is abandoned, and the pass goes on.
pub(super) fn send_file(
    cursor: &mut Cursor,
    path: &RelativePath,
    signature: &Signature,
    buffer: &mut Vec<u8>,
    sink: &mut Sink<'_>,
) -> Result<()> {
    let last = match send_content(cursor, path, signature, buffer, sink) {
        Ok((digest, version)) => Piece::End { digest, version },
        Err(Stop::Vanished) => Piece::Abandon(Outcome::Vanished),
        Err(Stop::Changed) => Piece::Abandon(Outcome::Raced),
        Err(Stop::Unreadable(cause)) => {
            Piece::Abandon(Outcome::Failed(cursor.root().error("read", Some(path), cause)))
        }
        Err(Stop::Sink(error)) => return Err(error),
    };
    sink(last)
}

fn send_content(
    cursor: &mut Cursor,
    path: &RelativePath,
    signature: &Signature,
    buffer: &mut Vec<u8>,
    sink: &mut Sink<'_>,
) -> Result<(Digest, Version), Stop> {
    let opened = Timestamp::now();
    let (file, stat) = cursor.open_regular(path, OFlags::RDONLY)?.ok_or(Stop::Vanished)?;
    let status = Status::from(&stat);
    let header = Header {
        size: status.size,
        mode: status.mode,
        modified: status.modified,
        sparse: blocks::is_sparse(&stat),
    };
    sink(Piece::Begin(header)).map_err(Stop::Sink)?;
    let digest = walk(&file, &header, signature, buffer, sink)?;

    let stamp = status.stamp();
    let mut settled = status.is_settled(opened);
    if !settled || Status::of(&file)?.stamp() != stamp {
        // It may have been written meanwhile. If the same bytes come again, it only grew, and they
        // are a true prefix. Otherwise they could be a mixture of two versions.
        settled = status.is_settled(Timestamp::now());
        if walk(&file, &header, signature, buffer, &mut |_| Ok(()))? != digest {
            return Err(Stop::Changed);
        }
    }
    Ok((digest, Version { stamp, settled }))
}

fn walk(
    file: &File,
    header: &Header,
    signature: &Signature,
    buffer: &mut Vec<u8>,
    sink: &mut Sink<'_>,
) -> Result<Digest, Stop> {
    let block_size = signature.block_size();
    let mut chain = Chain::new(header);
    let mut emit = |piece: Piece<'_>, length: usize, digest: Digest| {
        chain.add(length as u64, &digest);
        sink(piece).map_err(Stop::Sink)
    };
    let mut offset = 0;
    while offset < header.size {
        if header.sparse {
            let data = blocks::next_data(file, offset).map_or(header.size, |data| data - data % block_size);
            let length = data.min(header.size).saturating_sub(offset);
            if length > 0 {
                emit(Piece::Hole { length }, length as usize, NO_BLOCK)?;
                offset += length;
                continue;
            }
        }

        let length = (header.size - offset).min(block_size) as usize;
        let mut block = blocks::read_block(file, offset, length, buffer)?.ok_or(Stop::Changed)?;
        let mut known_digest = None;
        // The destination's last block may be shorter than this one: then the rest was appended.
        if let Some((old_length, old_digest)) = signature.block_at(offset).filter(|old| old.0 <= length) {
            let digest = blocks::digest(&block[..old_length]);
            if digest == old_digest {
                emit(Piece::Same { length: old_length as u32 }, old_length, digest)?;
                block = &block[old_length..];
            } else if old_length == length {
                known_digest = Some(digest);
            }
        }
        if !block.is_empty() {
            emit(Piece::Data(block), block.len(), known_digest.unwrap_or_else(|| blocks::digest(block)))?;
        }
        offset += length as u64;
    }
    Ok(chain.finish())
}
