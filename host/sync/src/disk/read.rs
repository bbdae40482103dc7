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

impl Stop {
    fn outcome(self, cursor: &Cursor, order: &Order) -> Result<Outcome> {
        Ok(match self {
            Self::Sink(error) => return Err(error),
            Self::Vanished => Outcome::Vanished,
            Self::Changed => Outcome::Raced,
            Self::Unfinished => Outcome::Unfinished,
            Self::Unopened(error) => Outcome::Failed(error),
            Self::Unreadable(cause) => {
                Outcome::Failed(cursor.root().error("read", Some(&order.path), cause))
            }
        })
    }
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
    match send_content(cursor, order, buffer, sink) {
        Ok((digest, version)) => sink(Piece::End { digest, version }),
        Err(stop) => sink(Piece::Abandon(stop.outcome(cursor, order)?)),
    }
}

fn send_content(
    cursor: &mut Cursor,
    order: &Order,
    buffer: &mut Vec<u8>,
    sink: &mut Sink<'_>,
) -> Result<(Digest, Version), Stop> {
    let (source, header, mut version) = open(cursor, order)?;
    let unknown = Signature::empty_for(header.size);
    let is_of_use =
        order.signature.trusted == 0 || has_same_end(&source.file, &order.signature, buffer)?;
    let signature = if is_of_use {
        &order.signature
    } else {
        &unknown
    };
    sink(Piece::Begin(header)).map_err(Stop::Sink)?;
    let digest = walk(&source.file, &header, signature, buffer, sink)?;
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

fn open(cursor: &mut Cursor, order: &Order) -> Result<(SourceFile, Header, Version), Stop> {
    let source = cursor
        .open_source(&order.path)
        .map_err(Stop::Unopened)?
        .ok_or(Stop::Vanished)?;
    let header = header_of(&source);
    if header.size < order.least_size && source.is_open_for_writing() {
        return Err(Stop::Unfinished);
    }
    let version = Version {
        stamp: source.status.stamp(),
        certainty: source.certainty,
    };
    Ok((source, header, version))
}

/// Returns what [`send_file`] would begin and end with, or else the outcome with which it would abandon the file.
pub(super) fn describe(
    cursor: &mut Cursor,
    order: &Order,
) -> Result<Result<(Header, Version), Outcome>> {
    match open(cursor, order) {
        Ok((_, header, version)) => Ok(Ok((header, version))),
        Err(stop) => stop.outcome(cursor, order).map(Err),
    }
}

/// Whether `file` has every block that `signature` has after what it takes on trust.
fn has_same_end(file: &File, signature: &Signature, buffer: &mut Vec<u8>) -> io::Result<bool> {
    for offset in (signature.trusted..signature.length).step_by(signature.block_size() as usize) {
        let Some((length, digest)) = signature.block_at(offset) else {
            return Ok(false);
        };
        if blocks::digest_range(file, offset..offset + length as u64, buffer)? != Some(digest) {
            return Ok(false);
        }
    }
    Ok(signature.trusted < signature.length)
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
    let mut offset = signature.trusted;
    if offset > header.size {
        return Err(Stop::Changed);
    } else if offset > 0 {
        emit(Piece::Trusted { length: offset }, offset as usize, NO_BLOCK)?;
    }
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
