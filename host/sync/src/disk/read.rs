//! Turns a source file into pieces: one version of it, or nothing.

use std::fs::File;
use std::io;

use super::blocks::{self, Chain, NO_BLOCK};
use super::root::Cursor;
use super::source::SourceFile;
use crate::wire::message::{
    Certainty, Digest, Header, Order, Outcome, Piece, Signature, Sink, Version,
};
use crate::{Error, Result, Status};

/// Why a file was not read to its end.
enum Stop {
    Vanished,
    Changed,
    Unfinished,
    Unopened(Error),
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
    order: &Order,
    buffer: &mut Vec<u8>,
    sink: &mut Sink<'_>,
) -> Result<()> {
    let outcome = match send_content(cursor, order, buffer, sink) {
        Ok((digest, version)) => return sink(Piece::End { digest, version }),
        Err(Stop::Sink(error)) => return Err(error),
        Err(Stop::Vanished) => Outcome::Vanished,
        Err(Stop::Changed) => Outcome::Raced,
        Err(Stop::Unfinished) => Outcome::Unfinished,
        Err(Stop::Unopened(error)) => Outcome::Failed(error),
        Err(Stop::Unreadable(cause)) => {
            Outcome::Failed(cursor.root().error("read", Some(&order.path), cause))
        }
    };
    sink(Piece::Abandon(outcome))
}

fn send_content(
    cursor: &mut Cursor,
    Order {
        path,
        signature,
        least_size,
        ..
    }: &Order,
    buffer: &mut Vec<u8>,
    sink: &mut Sink<'_>,
) -> Result<(Digest, Version), Stop> {
    let source = cursor
        .open_source(path)
        .map_err(Stop::Unopened)?
        .ok_or(Stop::Vanished)?;
    let header = header_of(&source);
    if header.size < *least_size && source.is_open_for_writing() {
        return Err(Stop::Unfinished);
    }
    sink(Piece::Begin(header)).map_err(Stop::Sink)?;
    let digest = walk(&source.file, &header, signature, buffer, sink)?;

    let mut version = Version {
        stamp: source.status.stamp(),
        certainty: source.certainty,
    };
    if !source.is_settled() || Status::of(&source.file)?.stamp() != version.stamp {
        // It may have been written meanwhile. If the same bytes come again, it only grew, and they
        // are a true prefix. Otherwise they could be a mixture of two versions.
        if !header.is_open {
            version.certainty = source.certainty_now();
        }
        if walk(&source.file, &header, signature, buffer, &mut |_| Ok(()))? != digest {
            return Err(Stop::Changed);
        }
    }
    Ok((digest, version))
}

/// Returns the digest that a transfer of the whole file would end with. None if it cannot be read.
pub(super) fn transfer_digest(source: &SourceFile, buffer: &mut Vec<u8>) -> Option<Digest> {
    let header = header_of(source);
    walk(
        &source.file,
        &header,
        &Signature::empty_for(header.size),
        buffer,
        &mut |_| Ok(()),
    )
    .ok()
}

fn header_of(source: &SourceFile) -> Header {
    let Status {
        size,
        mode,
        modified,
        ..
    } = source.status;
    Header {
        size,
        mode,
        modified,
        sparse: source.sparse,
        is_open: source.certainty == Certainty::Open,
    }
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
            let data = blocks::next_data(file, offset)
                .map_or(header.size, |data| data - data % block_size);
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
        if let Some((old_length, old_digest)) =
            signature.block_at(offset).filter(|old| old.0 <= length)
        {
            let digest = blocks::digest(&block[..old_length]);
            if digest == old_digest {
                emit(
                    Piece::Same {
                        length: old_length as u32,
                    },
                    old_length,
                    digest,
                )?;
                block = &block[old_length..];
            } else if old_length == length {
                known_digest = Some(digest);
            }
        }
        if !block.is_empty() {
            emit(
                Piece::Data(block),
                block.len(),
                known_digest.unwrap_or_else(|| blocks::digest(block)),
            )?;
        }
        offset += length as u64;
    }
    Ok(chain.finish())
}
