//! Looks at both ends of a pass, and refuses a pair that cannot be synced safely.

use std::collections::HashSet;
use std::thread;

use super::{Options, Pass, Purpose};
use crate::holds::Classified;
use crate::ledger::book::{Book, SourceId};
use crate::port::Port;
use crate::wire::message::{Certainty, Hashed, MarkerAction};
use crate::{Entry, Error, ErrorKind, Listing, RelativePath, Result, Shape, Subtrees};

pub(super) struct Trees {
    pub(super) source: Listing,
    pub(super) destination: Listing,
    pub(super) folders: Classified,
    /// The ledger's clock before the destination was scanned.
    pub(super) clock: u64,
    /// Whether the scan had no selection.
    pub(super) everything: bool,
}

/// A port to each end.
pub(super) struct Ends<'a> {
    pub(super) source: Port<'a>,
    pub(super) destination: Port<'a>,
}

impl Trees {
    pub(super) fn scan(pass: &Pass<'_>, ends: &mut Ends<'_>, paths: Option<&Subtrees>) -> Result<Self> {
        let is_shared = pass.options.peers.as_ref().is_some_and(|peers| peers.len() > 1);
        let (source, mut destination, clock) = match paths {
            None if is_shared => ends.scan_share(pass)?,
            paths => ends.scan_side_by_side(pass, paths)?,
        };

        let (from, to) = (pass.source, pass.destination);
        match (source.survey.shape, destination.survey.shape) {
            (Shape::Missing, _) => {
                return Err(Error::new(
                    ErrorKind::SourceMissing,
                    format!("{from} does not exist; check the path"),
                ));
            }
            (Shape::Folder, Shape::Single) => {
                return Err(Error::invalid(format!(
                    "{from} is a folder, but {to} is not; remove it, or name another"
                )));
            }
            (Shape::Single, Shape::Folder) => {
                return Err(Error::invalid(format!(
                    "{from} is a file, but {to} is a folder; add a file name to it"
                )));
            }
            _ => destination.name_single_as(&source),
        }
        let folders = pass.scope.holds.classify(&source, &pass.scope.groups);
        Ok(Self { source, destination, folders, clock, everything: paths.is_none() })
    }

    /// Tells the ledger what has become of both ends since the last pass.
    pub(super) fn note_restarts(&self, pass: &Pass<'_>, book: &mut Book, source: Option<SourceId>) {
        book.set_mount(self.destination.survey.mount);
        if let Some(source) = source.filter(|&source| !self.is_current(pass, book, source)) {
            book.set_incarnation(source, self.source.survey.incarnation);
        }
    }

    /// Whether the source that was scanned is the one that the ledger last heard of. That matters
    /// only where nodes gather their results.
    pub(super) fn is_current(&self, pass: &Pass<'_>, book: &Book, source: SourceId) -> bool {
        if pass.options.peers.is_none() || pass.source.is_stand_in() {
            return true;
        }
        let now = &self.source.survey.incarnation;
        // A job also takes a new folder for a new source. Whoever types `--delete` knows what it holds.
        book.incarnation(source).is_some_and(|known| {
            known.machine == now.machine
                && (known.folder == now.folder || pass.options.purpose == Purpose::Copy)
        })
    }

    /// An empty source is more often a lost volume than a wish to delete everything.
    pub(super) fn allows_deletion(&self, options: &Options) -> bool {
        options.delete && !self.source.survey.empty && self.failures().next().is_none()
    }

    /// The parts of either end that could not be read.
    pub(super) fn failures(&self) -> impl Iterator<Item = &Error> {
        self.source.survey.failures.iter().chain(&self.destination.survey.failures)
    }

    /// Whether both ends have the same version of the same inode. A cloned disk does too.
    pub(super) fn look_identical(&self) -> bool {
        self.destination.survey.shape != Shape::Missing
            && self.source.survey.root.stamp() == self.destination.survey.root.stamp()
    }

    /// Whether both ends are one, on storage that they share. One inside the other is an error.
    ///
    /// Inode numbers can only raise the suspicion, since they repeat between file systems.
    pub(super) fn are_one(&self, pass: &Pass<'_>, ends: &mut Ends<'_>) -> Result<bool> {
        if self.destination.survey.shape != Shape::Folder {
            return Ok(self.look_identical());
        }
        let (source_root, destination_root) =
            (self.source.survey.root.inode, self.destination.survey.root.inode);
        if source_root == destination_root && ends.see_one_folder(None, None)? == Some(true) {
            return Ok(true);
        }
        let nested = |inner, outer, path| {
            Error::invalid(format!(
                "{inner} lies inside {outer}, as \"{path}\"; exclude it, or choose another folder"
            ))
        };
        if let Some(path) = folder_with(&self.source, destination_root)
            && ends.see_one_folder(Some(path), None)? == Some(true)
        {
            return Err(nested(pass.destination, pass.source, path));
        }
        // A source inside its destination is in danger only from deletion, or from its own contents.
        if let Some(path) = folder_with(&self.destination, source_root)
            && (pass.options.delete
                || path.ancestors().chain([path.clone()]).any(|path| self.source.get(&path).is_some()))
            && ends.see_one_folder(None, Some(path))? == Some(true)
        {
            return Err(nested(pass.source, pass.destination, path));
        }
        Ok(false)
    }
}

fn folder_with(listing: &Listing, inode: u64) -> Option<&RelativePath> {
    listing
        .entries()
        .iter()
        .find(|entry| entry.status.inode == inode && entry.is_folder())
        .map(|entry| &entry.path)
}

impl<'a> Ends<'a> {
    pub(super) fn open(pass: &Pass<'a>) -> Result<Self> {
        Ok(Self { source: pass.source.port(pass.cancel)?, destination: pass.destination.port(pass.cancel)? })
    }

    /// Also returns the ledger's clock before the destination was scanned.
    fn scan_side_by_side(
        &mut self,
        pass: &Pass<'_>,
        paths: Option<&Subtrees>,
    ) -> Result<(Listing, Listing, u64)> {
        let excludes = &pass.options.excludes;
        thread::scope(|scope| {
            let source = scope.spawn(|| self.source.scan(paths, excludes));
            let clock = pass.ledger.update(|book| book.clock);
            let destination = self.destination.scan(paths, excludes);
            Ok((crate::join(source)?, destination?, clock?))
        })
    }

    /// The same, but of the destination only the top-level names that this source has, or has had.
    /// Otherwise each of many nodes would list the files of all.
    fn scan_share(&mut self, pass: &Pass<'_>) -> Result<(Listing, Listing, u64)> {
        let source = self.source.scan(None, &pass.options.excludes)?;
        let (share, clock) = pass.ledger.update(|book| {
            let known = book.find_source(&pass.source.origin());
            let had = known.into_iter().flat_map(|known| book.paths_of(known));
            let paths = source.entries().iter().map(|entry| &entry.path).chain(had);
            let names: HashSet<_> =
                paths.filter_map(|path| path.as_bytes().split(|&byte| byte == b'/').next()).collect();
            (names.into_iter().map(RelativePath::new).collect::<Result<Subtrees>>(), book.clock)
        })?;
        let destination = self.destination.scan(Some(&share?), &pass.options.excludes)?;
        Ok((source, destination, clock))
    }

    /// None if the destination is not writable there, so that there is no telling.
    pub(super) fn see_one_folder(
        &mut self,
        in_source: Option<&RelativePath>,
        in_destination: Option<&RelativePath>,
    ) -> Result<Option<bool>> {
        let token = crate::random_id()?;
        if !self.destination.marker(in_destination, token, MarkerAction::Create)? {
            return Ok(None);
        }
        let found = self.source.marker(in_source, token, MarkerAction::Find);
        self.destination.marker(in_destination, token, MarkerAction::Remove)?;
        found.map(Some)
    }

    /// For each range of a file: None if the ends differ there, or else how sure the source is to stay so.
    pub(super) fn compare_ranges(
        &mut self,
        ranges: &[(RelativePath, std::ops::Range<u64>)],
    ) -> Result<Vec<Option<Certainty>>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let (ours, theirs) = thread::scope(|scope| {
            let ours = scope.spawn(|| self.source.digests(ranges));
            let theirs = self.destination.digests(ranges);
            (crate::join(ours), theirs)
        });
        let same = |(ours, theirs): (Option<Hashed>, Option<Hashed>)| {
            Some(ours?).filter(|ours| theirs.is_some_and(|theirs| theirs.digest == ours.digest))
        };
        Ok(ours?.into_iter().zip(theirs?).map(|pair| same(pair).map(|ours| ours.certainty)).collect())
    }

    /// The same for whole files, each of which has the same size at both ends.
    pub(super) fn compare<'e>(
        &mut self,
        files: impl Iterator<Item = &'e Entry>,
    ) -> Result<Vec<Option<Certainty>>> {
        self.compare_ranges(&files.map(|file| (file.path.clone(), 0..file.size())).collect::<Vec<_>>())
    }
}
