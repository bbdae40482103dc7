//! The commit in a store, which has no rename. The store copies each file from the stage, and the markers last.
//!
//! A checkpoint is a part, or a mixture of two saves, while that runs, and the nodes that wrote it may be lost by the
//! next start. So the list of moves is stored first, and whoever finds that list finishes them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Assembly;
use crate::kept::INCOMPLETE_FOLDER;
use crate::pass::stage::{Stage, StagedFile};
use crate::port::Port;
use crate::threads::in_shares;
use crate::wire::message::first_failure;
use crate::{
    Cancel, Certainty, Entry, Error, ErrorKind, Finish, Header, Holds, Keep, Ledger, Listing,
    Location, Manner, Order, Outcome, PRIVATE_FOLDER, RECORDS_FOLDER, RelativePath, Result,
    Sending, Signature, Stamp, Step, Subtrees, Target, Timestamp, Version, default_mode,
};

/// The folder of the lists, beside those of the sources in the stage. The number is that of their format.
const MOVES: &[u8] = b"moves-1";

#[derive(Default, Serialize, Deserialize)]
struct Moves {
    /// What is left of an earlier save.
    dropped: Vec<RelativePath>,
    files: Vec<Move>,
    /// Links and folders.
    steps: Vec<Step>,
    markers: Vec<Move>,
}

#[derive(Serialize, Deserialize)]
struct Move {
    /// In the private folder.
    from: RelativePath,
    /// Its copy stamp there.
    stamp: Stamp,
    to: RelativePath,
}

/// Returns the paths whose old versions were kept.
pub(super) fn commit(
    stage: &Stage,
    ledger: &Ledger,
    holds: &Holds,
    checkpoints: &[Assembly<'_>],
) -> Result<Vec<RelativePath>> {
    let private = private_folder(stage);
    let records = private.join(RECORDS_FOLDER);
    let mut port = begin(&stage.destination)?;
    let live = port.list_folder(Some(
        &checkpoints.iter().map(|it| it.path.clone()).collect(),
    ))?;
    let mut moves = Moves::default();
    for checkpoint in checkpoints {
        let keeping = ledger.update(|book| checkpoint.steps_that_keep(book, &live))??;
        first_failure(port.apply(&keeping)?)?;
        moves.add(checkpoint, holds, &live);
    }
    side_by_side(&records, checkpoints, |port, checkpoint| {
        put(port, checkpoint.path, &checkpoint.record)
    })?;
    let name = format!("{:016x}", crate::random::id()?);
    let list = stage.folder.join(MOVES)?.join(name.as_bytes())?;
    let bytes = postcard::to_stdvec(&moves).map_err(|error| Error::invalid(error.to_string()))?;
    put(&mut begin(&private)?, &list, &bytes)?;
    let note = |stamps: &HashMap<RelativePath, Stamp>| {
        let copy = |file: &StagedFile| stamps.get(&file.entry.path).copied().unwrap_or_default();
        ledger.update(|book| checkpoints.iter().for_each(|it| it.note_in(book, copy)))
    };
    // First with no copies, so that the files are this job's even if a later process moves them.
    note(&HashMap::new())?;
    let stamps = moves
        .carry_out(stage)?
        .ok_or_else(|| Error::invalid("the stage was changed during a commit"))?;
    note(&stamps)?;
    let staged = checkpoints
        .iter()
        .flat_map(|it| &it.files)
        .map(|file| file.staged_at.clone());
    remove_all(&private, &staged.chain([list]).collect())?;
    port.finish(&Finish::default())
}

/// Finishes each commit that was cut off, if its files are still in the stage. No commit may be running.
pub(in crate::pass) fn finish_interrupted(stage: &Stage) -> Result<()> {
    let private = private_folder(stage);
    let folder = [stage.folder.join(MOVES)?].into_iter().collect();
    let mut port = private.port(&Cancel::new())?;
    let lists = port.list_folder(Some(&folder))?;
    for list in lists.entries().iter().filter(|entry| entry.is_file()) {
        let bytes = port.excerpt(&list.path, 0..list.size())?;
        if let Some(Ok(moves)) = bytes.as_deref().map(postcard::from_bytes::<Moves>) {
            moves.carry_out(stage)?;
        }
        remove(&mut port, [list])?;
    }
    Ok(())
}

/// Empties a stage. The files of each source that is not `living` go to the incomplete folder. Returns whether there were any.
pub(in crate::pass) fn clear(stage: &Stage, living: &Subtrees) -> Result<bool> {
    let private = private_folder(stage);
    let all = [stage.folder.clone()].into_iter().collect();
    let mut lister = private.port(&Cancel::new())?;
    let listing = lister.list_folder(Some(&all))?;
    if listing.get(&stage.folder.join(MOVES)?).is_some() {
        finish_interrupted(stage)?;
        return clear(stage, living);
    }
    let depth = stage.folder.ancestors().count() + 2;
    let lost = listing
        .entries()
        .iter()
        .filter(|entry| entry.is_file() && !living.covers(&entry.path));
    let rescue = |file: &Entry| {
        let inside = file
            .path
            .as_bytes()
            .splitn(depth + 1, |&byte| byte == b'/')
            .nth(depth)?;
        Some(Move {
            from: file.path.clone(),
            stamp: file.status.copy_stamp(),
            to: RelativePath::new(inside).ok()?,
        })
    };
    let lost: Vec<_> = lost.filter_map(rescue).collect();
    copy_all(&private, &private.join(INCOMPLETE_FOLDER), &lost)?;
    remove(&mut lister, listing.subtree(&stage.folder)).map(|()| !lost.is_empty())
}

/// Removes `paths`, and all that is in them.
pub(in crate::pass) fn remove_all(folder: &Location, paths: &Subtrees) -> Result<()> {
    let mut port = folder.port(&Cancel::new())?;
    let listing = port.list_folder(Some(paths))?;
    remove(
        &mut port,
        listing
            .entries()
            .iter()
            .filter(|entry| paths.covers(&entry.path)),
    )
}

impl Moves {
    fn add(&mut self, checkpoint: &Assembly<'_>, holds: &Holds, live: &Listing) {
        let folders = checkpoint.folders();
        let in_the_way = live
            .get(checkpoint.path)
            .filter(|old| !folders.is_empty() && !old.is_folder());
        self.dropped.extend(
            checkpoint
                .dropped
                .iter()
                .chain(in_the_way.map(|old| &old.path))
                .cloned(),
        );
        for file in &checkpoint.files {
            let Entry { path, status, .. } = &file.entry;
            let is_marker = path != checkpoint.path
                && holds
                    .marker_names()
                    .iter()
                    .any(|name| name.as_bytes() == path.name());
            let moved = Move {
                from: file.staged_at.clone(),
                stamp: file.record.copy,
                to: path.clone(),
            };
            match file.entry.target() {
                Some(target) => self.steps.push(Step::Symlink {
                    path: path.clone(),
                    target: target.into(),
                    modified: status.modified,
                }),
                None if is_marker => self.markers.push(moved),
                None => self.files.push(moved),
            }
        }
        self.steps
            .extend(folders.values().map(|Entry { path, status, .. }| {
                Step::SealFolder {
                    path: path.clone(),
                    mode: status.mode,
                    modified: status.modified,
                    is_empty: Some(
                        checkpoint
                            .sources
                            .iter()
                            .all(|parts| parts.within(path).len() <= 1),
                    ),
                }
            }));
    }

    fn all(&self) -> impl Iterator<Item = &Move> {
        self.files.iter().chain(&self.markers)
    }

    /// Returns the copy stamp of each file and link under its own name. None, with nothing done, if the stage has changed.
    fn carry_out(&self, stage: &Stage) -> Result<Option<HashMap<RelativePath, Stamp>>> {
        let private = private_folder(stage);
        let mut lister = private.port(&Cancel::new())?;
        let staged = lister.list_folder(Some(&[stage.folder.clone()].into_iter().collect()))?;
        if !self.all().all(|it| {
            staged
                .get(&it.from)
                .is_some_and(|file| file.status.copy_stamp() == it.stamp)
        }) {
            return Ok(None);
        }
        let destination = &stage.destination;
        remove_all(
            destination,
            &self.markers.iter().map(|it| it.to.clone()).collect(),
        )?;
        remove_all(destination, &self.dropped.iter().cloned().collect())?;
        let mut stamps = copy_all(&private, destination, &self.files)?;
        for (step, outcome) in self
            .steps
            .iter()
            .zip(begin(destination)?.apply(&self.steps)?)
        {
            if let (Step::Symlink { path, .. }, stamp) = (step, arrival(outcome)?) {
                stamps.push((path.clone(), stamp));
            }
        }
        stamps.extend(copy_all(&private, destination, &self.markers)?);
        Ok(Some(stamps.into_iter().collect()))
    }
}

fn private_folder(stage: &Stage) -> Location {
    stage.destination.join(PRIVATE_FOLDER)
}

fn begin(folder: &Location) -> Result<Port> {
    let mut port = folder.port(&Cancel::new())?;
    port.begin(crate::random::id()?, Manner::default())
        .map(|()| port)
}

fn side_by_side<T: Sync, U: Send>(
    folder: &Location,
    items: &[T],
    write: impl Fn(&mut Port, &T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    in_shares(
        items,
        folder.abilities().files_at_once.unwrap_or(1),
        |share| {
            let mut port = begin(folder)?;
            share.iter().map(|item| write(&mut port, item)).collect()
        },
    )
}

/// Some port on `from` must have listed the files, and still be open.
fn copy_all(from: &Location, to: &Location, moves: &[Move]) -> Result<Vec<(RelativePath, Stamp)>> {
    side_by_side(to, moves, |port, moved| {
        let mut source = from.port(&Cancel::new())?;
        let target = target(&moved.to);
        let outcome = match source.bypass()?.source_of_copy(false, &moved.from)? {
            Some(object) => port.bypass()?.copy_from(&target, &object),
            None => Ok(Outcome::Vanished),
        };
        let outcome = match outcome {
            Err(error) if error.kind() == ErrorKind::Unreachable => port
                .write(vec![target], &mut |sink| {
                    source.read(false, vec![order(&moved.from)], sink)
                })?
                .swap_remove(0),
            outcome => outcome?,
        };
        Ok((moved.to.clone(), arrival(outcome)?))
    })
}

fn put(port: &mut Port, path: &RelativePath, bytes: &[u8]) -> Result<()> {
    let header = Header {
        size: bytes.len() as u64,
        mode: default_mode(false),
        modified: Timestamp::now(),
        sparse: false,
        is_open: false,
    };
    first_failure(port.write(vec![target(path)], &mut |sink| {
        let mut sending = Sending::begin(&order(path), header, sink)?;
        sending.send(bytes)?;
        sending.end(Version {
            stamp: Stamp::NONE,
            certainty: Certainty::Recent,
        })
    })?)
}

fn remove<'e>(
    port: &mut Port,
    entries: impl IntoIterator<Item = &'e Entry, IntoIter: DoubleEndedIterator>,
) -> Result<()> {
    first_failure(port.apply(&Vec::from_iter(
        entries.into_iter().rev().map(Step::removal),
    ))?)
}

fn target(path: &RelativePath) -> Target {
    Target {
        path: path.clone(),
        replaces: None,
        keep: Keep::Never,
        hash: None,
    }
}

fn order(path: &RelativePath) -> Order {
    Order {
        path: path.clone(),
        signature: Signature::default(),
        least_size: 0,
        usual_mode: default_mode(false),
    }
}

fn arrival(outcome: Outcome) -> Result<Stamp> {
    match outcome {
        Outcome::Done(stamp) | Outcome::Unchanged(stamp) => Ok(stamp),
        Outcome::Failed(error) => Err(error),
        Outcome::Vanished | Outcome::Raced | Outcome::Unfinished => {
            Err(Error::invalid("the stage was changed during a commit"))
        }
    }
}
