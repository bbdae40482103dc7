//! What a destination already has of a file: its old version, and what an earlier attempt received.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::blocks::{self, MAX_BLOCKS, NO_BLOCK, RESUMABLE};
use super::root::Root;
use super::scratch::Temporary;
use super::writer::Writer;
use crate::Reuse;
use crate::Status;
use crate::wire::message::{Signature, Wanted};

#[derive(Default)]
pub(super) struct Basis {
    pub(super) signature: Signature,
    /// The old version, as it was when it was hashed.
    pub(super) old: Option<Status>,
    /// A file of another name that takes the place of the old version, as it was when it was hashed.
    pub(super) other: Option<(File, Status)>,
    pub(super) partial: Option<Temporary>,
    /// Whether that is of no use to any other version of the source.
    pub(super) is_for_one_version: bool,
    /// The blocks of the signature that are in the partial file. The others are in the old version.
    pub(super) resumed: Range<u64>,
}

impl Basis {
    pub(super) fn find(
        writer: &mut Writer,
        wanted: &Wanted,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Self> {
        let mut basis = Self {
            signature: Signature::empty_for(wanted.size),
            ..Self::default()
        };
        let block_size = basis.signature.block_size();
        // A file that cannot be read is merely of no use.
        let old = match &wanted.reuse {
            Reuse::Nothing => None,
            Reuse::Old { trusted } => {
                let old = writer.live.open_file(&wanted.path).ok().flatten();
                basis.old = old.as_ref().map(|(_, status)| *status);
                basis.signature.trusted = basis
                    .old
                    .filter(|old| old.size > *trusted)
                    .map_or(0, |_| *trusted);
                old
            }
            Reuse::Other(address, path) => {
                let other = Root::existing(address)
                    .and_then(|root| root.cursor().open_file(path))
                    .ok()
                    .flatten();
                basis.other = other
                    .as_ref()
                    .and_then(|(file, status)| Some((file.try_clone().ok()?, *status)));
                other.filter(|_| basis.other.is_some())
            }
        };
        if wanted.size >= RESUMABLE && basis.signature.trusted == 0 {
            basis.partial = writer.partial(wanted)?;
            basis.is_for_one_version = wanted.only_part_of.is_some();
        }
        if let Some(Temporary { file, .. }) = &basis.partial {
            let length = file.metadata()?.len();
            let start = blocks::next_data(file, 0).unwrap_or(length);
            basis.resumed = start.next_multiple_of(block_size)..length - length % block_size;
        }

        let old_length = old.as_ref().map_or(0, |(_, status)| status.size);
        let useful = wanted.size.div_ceil(block_size).min(MAX_BLOCKS) * block_size;
        let length = old_length.max(basis.resumed.end).min(useful);
        for offset in (0..length).step_by(block_size as usize) {
            let holder = if basis.resumed.contains(&offset) {
                basis.partial.as_ref().map(|partial| &partial.file)
            } else {
                old.as_ref().map(|(file, _)| file)
            };
            let block = offset..length.min(offset + block_size);
            let digest = match holder
                .filter(|file| offset >= basis.signature.trusted && has_data(file, &block))
            {
                Some(file) => blocks::digest_range(file, block, buffer)?,
                None => None,
            };
            basis.signature.blocks.push(digest.unwrap_or(NO_BLOCK));
        }
        basis.signature.length = length;
        Ok(basis)
    }
}

/// Holes cost nothing to send, so they are not worth hashing.
fn has_data(file: &File, block: &Range<u64>) -> bool {
    blocks::next_data(file, block.start).is_some_and(|data| data < block.end)
}
