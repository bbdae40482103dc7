//! The endpoint for this machine's disk. The host has one for the driver, and the agent one for its node.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::AtFlags;

use super::address::Address;
use super::basis::Basis;
use super::destination::Destination;
use super::incoming::Incoming;
use super::jail::Jailed;
use super::root::Root;
use super::writer::Writer;
use super::{blocks, moves, read, scan, tree};
use crate::endpoint::{Endpoint, Feed, Selection};
use crate::wire::message::{
    Algorithm, Finish, Hashed, MOST_EXCERPT, Manner, MarkerAction, Order, Outcome, Piece,
    Signature, Sink, Step, Target, Wanted,
};
use crate::{Entry, Error, ErrorKind, Incarnation, Kind, RelativePath, Result, Survey, Timestamp};
use crate::{Header, Version};

/// The destinations that are open, so that all the relays of a pass find the same one.
#[derive(Clone, Default)]
pub(crate) struct Sessions(Arc<Mutex<HashMap<u64, Weak<Destination>>>>);

pub(crate) struct DiskEndpoint {
    address: Address,
    sessions: Sessions,
    writer: Option<Writer>,
    /// From the last call of `signatures`, for the `write` that follows it.
    bases: HashMap<RelativePath, Basis>,
    buffer: Vec<u8>,
}

impl DiskEndpoint {
    pub(crate) fn new(address: Address, sessions: Sessions) -> Self {
        Self {
            address,
            sessions,
            writer: None,
            bases: HashMap::new(),
            buffer: Vec::new(),
        }
    }

    /// Returns what `read` would begin and end the file with, or else the outcome with which it would abandon it.
    pub(crate) fn describe(&self, order: &Order) -> Result<Result<(Header, Version), Outcome>> {
        read::describe(&mut Root::existing(&self.address)?.cursor(), order)
    }

    pub(crate) fn open(&self, path: &RelativePath) -> Result<File> {
        let source = Root::existing(&self.address)?.cursor().open_source(path)?;
        source
            .map(|source| source.file)
            .ok_or_else(|| Error::unreachable("the file has gone"))
    }
}

impl Endpoint for DiskEndpoint {
    fn kind(&mut self) -> Result<Option<Kind>> {
        self.address.kind()
    }

    fn scan(
        &mut self,
        selection: Selection<'_>,
        sink: &mut dyn FnMut(Vec<Entry>) -> Result<()>,
    ) -> Result<Survey> {
        scan::scan(&self.address, selection.paths, selection.excludes, sink)
    }

    fn incarnation(&mut self) -> Result<Incarnation> {
        Ok(Incarnation::of(&self.address.resolve()))
    }

    /// In a jail no link leads anywhere, since none is followed.
    fn reachable(&mut self, links: &[RelativePath]) -> Result<Vec<bool>> {
        let is_jailed = Jailed::find(&self.address.resolve()).is_some();
        let mut cursor = Root::existing(&self.address)?.cursor();
        let mut follow = |link| {
            cursor
                .locate(link)
                .and_then(|(folder, name)| rustix::fs::statat(folder, name, AtFlags::empty()))
        };
        Ok(links
            .iter()
            .map(|link| !is_jailed && follow(link).is_ok())
            .collect())
    }

    fn moved_since(&mut self, began: Timestamp, folders: &[RelativePath]) -> Result<bool> {
        Ok(moves::any_since(
            &mut Root::existing(&self.address)?.cursor(),
            folders,
            began,
        ))
    }

    fn digests(
        &mut self,
        algorithm: Algorithm,
        ranges: &[(RelativePath, Range<u64>)],
    ) -> Result<Vec<Option<Hashed>>> {
        let mut cursor = Root::existing(&self.address)?.cursor();
        let digests = ranges.iter().map(|(path, range)| {
            let source = cursor.open_source(path).ok()??;
            let file = &source.file;
            let buffer = &mut self.buffer;
            let digest = match algorithm {
                Algorithm::Blake3 => blocks::digest_range(file, range.clone(), buffer).ok()??,
                Algorithm::Md5 => blocks::md5_of_range(file, range.clone(), buffer).ok()??,
                Algorithm::Transfer => read::transfer_digest(&source, buffer)?,
            };
            Some(Hashed {
                digest,
                certainty: source.certainty,
            })
        });
        Ok(digests.collect())
    }

    fn read(&mut self, single: bool, files: Vec<Order>, sink: &mut Sink<'_>) -> Result<()> {
        let mut cursor = match Root::at(&self.address, single, false) {
            Ok(root) => root.cursor(),
            Err(error) => {
                return files
                    .iter()
                    .try_for_each(|_| sink(Piece::Abandon(Outcome::Failed(error.clone()))));
            }
        };
        files
            .iter()
            .try_for_each(|order| read::send_file(&mut cursor, order, &mut self.buffer, sink))
    }

    fn writers(&mut self, files: &[RelativePath]) -> Result<Vec<bool>> {
        let mut cursor = Root::existing(&self.address)?.cursor();
        let is_open = |path| {
            Ok(cursor
                .open_source(path)?
                .is_some_and(|source| source.is_open_for_writing()))
        };
        files.iter().map(is_open).collect()
    }

    fn excerpt(&mut self, path: &RelativePath, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        let root = Root::existing(&self.address)?;
        let Some(mut source) = root.cursor().open_source(path)? else {
            return Ok(None);
        };
        let length = range.end.saturating_sub(range.start).min(MOST_EXCERPT);
        let mut bytes = Vec::new();
        let start = SeekFrom::Start(range.start.min(source.status.size));
        let read = source
            .file
            .seek(start)
            .and_then(|_| source.file.take(length).read_to_end(&mut bytes));
        read.map_err(|cause| root.error("read", Some(path), cause))?;
        Ok(Some(bytes))
    }

    fn marker(
        &mut self,
        folder: Option<&RelativePath>,
        token: u64,
        action: MarkerAction,
    ) -> Result<bool> {
        let root = Root::existing(&self.address)?;
        let opened = match folder {
            Some(path) => root.cursor().open_folder(path),
            None => tree::open_folder(&root.folder, b"."),
        };
        let Ok(folder) = opened else { return Ok(false) };
        // A reserved name, so that no scan picks it up.
        let name = format!(".nodeferry-agent-marker-{token:016x}").into_bytes();
        Ok(match action {
            MarkerAction::Create => tree::create_file(&folder, &name).is_ok(),
            MarkerAction::Find => matches!(tree::stat(&folder, &name), Ok(Some(_))),
            MarkerAction::Remove => {
                rustix::fs::unlinkat(&folder, &name[..], AtFlags::empty()).is_ok()
            }
        })
    }

    fn begin(&mut self, session: u64, manner: Manner) -> Result<()> {
        let mut sessions = self.sessions.0.lock();
        sessions.retain(|_, destination| destination.strong_count() > 0);
        let destination = match sessions.get(&session).and_then(Weak::upgrade) {
            Some(destination) => destination,
            None => Destination::at(&self.address, manner)?,
        };
        sessions.insert(session, Arc::downgrade(&destination));
        self.writer = Some(Writer::new(destination));
        Ok(())
    }

    fn apply(&mut self, steps: &[Step]) -> Result<Vec<Outcome>> {
        let writer = begun(&mut self.writer)?;
        Ok(steps.iter().map(|step| writer.apply(step)).collect())
    }

    fn signatures(&mut self, wanted: &[Wanted]) -> Result<Vec<Signature>> {
        let writer = begun(&mut self.writer)?;
        self.bases.clear();
        let signatures = wanted.iter().map(|wanted| {
            // With no basis the file comes whole, and its write reports whatever is wrong.
            let basis = Basis::find(writer, wanted, &mut self.buffer).unwrap_or_default();
            let signature = basis.signature.clone();
            self.bases.insert(wanted.path.clone(), basis);
            signature
        });
        Ok(signatures.collect())
    }

    fn write(&mut self, targets: Vec<Target>, feed: &mut Feed<'_>) -> Result<Vec<Outcome>> {
        let writer = begun(&mut self.writer)?;
        let mut bases = std::mem::take(&mut self.bases);
        let mut outcomes = Vec::with_capacity(targets.len());
        let mut current: Option<Incoming> = None;
        feed(&mut |piece| {
            let target = targets
                .get(outcomes.len())
                .ok_or_else(|| Error::protocol("it sent a file too many"))?;
            let outcome = match (piece, &mut current) {
                (Piece::Begin(header), None) => {
                    current = Some(Incoming::new(
                        header,
                        bases.remove(&target.path).unwrap_or_default(),
                        &writer.destination().manner,
                    ));
                    return Ok(());
                }
                (Piece::Abandon(Outcome::Done(_) | Outcome::Unchanged(_)), _) => {
                    Err(Error::protocol("it vouched for a file"))?
                }
                (Piece::Abandon(outcome), current) => {
                    current.take().into_iter().for_each(|file| {
                        file.abandon(!matches!(outcome, Outcome::Raced | Outcome::Unfinished))
                    });
                    outcome
                }
                (Piece::End { digest, .. }, current) => {
                    begun_file(current.take())?.end(writer, target, Some(digest))?
                }
                (piece, current) => {
                    begun_file(current.as_mut())?.add(writer, &piece)?;
                    match current.take_if(|file| file.is_hopeless()) {
                        Some(file) => file.end(writer, target, None)?,
                        None => return Ok(()),
                    }
                }
            };
            match outcome {
                Outcome::Failed(error) if error.kind() == ErrorKind::DiskFull => return Err(error),
                outcome => outcomes.push(outcome),
            }
            Ok(())
        })?;
        Ok(outcomes)
    }

    fn finish(&mut self, finish: &Finish) -> Result<Vec<RelativePath>> {
        self.bases.clear();
        let destination = begun(&mut self.writer)?.destination();
        destination.finish(finish)?;
        Ok(destination.take_replaced())
    }
}

fn begun(writer: &mut Option<Writer>) -> Result<&mut Writer> {
    let writer = writer
        .as_mut()
        .ok_or_else(|| Error::protocol("it wrote before it began"))?;
    writer.forget();
    Ok(writer)
}

fn begun_file<T>(file: Option<T>) -> Result<T> {
    file.ok_or_else(|| Error::protocol("it sent a piece outside any file"))
}
