//! Moves file data: a few lanes take batches from one queue, and relay them from end to end.
//!
//! A lane holds one piece at a time, so memory does not grow with the files. It changes route by
//! dropping its ports and sending the batch again: a large file then resumes where it was.

use std::sync::OnceLock;
use std::thread;

use parking_lot::Mutex;

use super::plan::Item;
use super::queue::Queue;
use super::route::DirectRoute;
use super::trees::Ends;
use super::{Pass, Route};
use crate::disk::basis::RESUMABLE;
use crate::wire::message::{Manner, Outcome, Piece, Signature, Target, Version, Wanted};
use crate::{Cancel, Entry, Error, Location, Result, Stamp, Summary};

/// Less than this is over before a direct route could open.
const WORTH_DIRECT: u64 = 1 << 20;
/// From this size on, an old version is sampled before all of it is hashed.
const WORTH_SAMPLING: u64 = 32 << 20;
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 32 << 10;

/// What became of one item.
#[derive(Clone)]
pub(super) struct Delivery {
    pub(super) outcome: Outcome,
    pub(super) version: Version,
}

/// The files of one round, by their index among its items.
pub(super) struct Transfer<'a> {
    pub(super) pass: &'a Pass<'a>,
    pub(super) items: &'a [Item<'a>],
    pub(super) session: u64,
    pub(super) manner: Manner,
    /// Whether to replace files whole, whatever happens to their old versions meanwhile.
    pub(super) insist: bool,
}

struct Shared<'a> {
    transfer: &'a Transfer<'a>,
    routes: [Option<DirectRoute<'a>>; 2],
    queue: Mutex<Queue>,
    results: Mutex<(&'a mut [Option<Delivery>], &'a mut Summary)>,
    /// Raised when a lane fails, to stop the others.
    stop: Cancel,
    /// Why the direct route was given up.
    broke: OnceLock<Error>,
}

/// A transfer's direct route to each end, while it opens.
pub(super) struct Routes<'a> {
    direct: [Option<DirectRoute<'a>>; 2],
    stop: Cancel,
}

impl Routes<'_> {
    /// Waits until each is open.
    pub(super) fn require(&self) -> Result<()> {
        self.direct.iter().flatten().try_for_each(DirectRoute::require)
    }
}

impl<'a> Transfer<'a> {
    pub(super) fn open_routes(&self, files: &[usize]) -> Routes<'a> {
        let wanted = match self.pass.options.route {
            Route::Direct => !files.is_empty(),
            Route::Auto => self.bytes(files) >= WORTH_DIRECT,
            Route::Exec => false,
        };
        let stop = self.pass.cancel.child();
        let start = |end| wanted.then(|| DirectRoute::start(end, &stop)).flatten();
        Routes { direct: [self.pass.source, self.pass.destination].map(start), stop }
    }

    fn bytes(&self, files: &[usize]) -> u64 {
        files.iter().map(|&index| self.items[index].entry.size()).fold(0, u64::saturating_add)
    }

    /// Even if it fails, `deliveries` and `summary` tell what it did.
    pub(super) fn run(
        &self,
        files: Vec<usize>,
        Routes { direct: routes, stop }: Routes<'a>,
        deliveries: &mut [Option<Delivery>],
        summary: &mut Summary,
    ) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let progress = self.pass.progress;
        progress.total_files.add(files.len() as u64);
        progress.total_bytes.add(self.bytes(&files));

        let queue = Queue::new(files.iter().map(|&index| (index, self.items[index].entry.size())));
        let lanes = queue.lanes();
        let (queue, results) = (Mutex::new(queue), Mutex::new((deliveries, summary)));
        let shared = Shared { transfer: self, routes, queue, results, stop, broke: OnceLock::new() };
        let ended: Vec<_> = thread::scope(|scope| {
            let lane = || shared.lane().inspect_err(|_| shared.stop.cancel());
            let others: Vec<_> = (1..lanes).map(|_| scope.spawn(lane)).collect();
            [lane()].into_iter().chain(others.into_iter().map(crate::join)).collect()
        });
        // What was not delivered is counted again by the pass that takes it up.
        for &index in files.iter().filter(|&&index| shared.results.lock().0[index].is_none()) {
            progress.total_files.subtract(1);
            progress.total_bytes.subtract(self.items[index].entry.size());
        }
        // The lanes that were only stopped have nothing to tell.
        ended.into_iter().filter_map(Result::err).min_by_key(Error::is_cancelled).map_or(Ok(()), Err)?;
        let warning = |error| format!("the direct route broke, so the rest went over exec ({error})");
        shared.results.lock().1.warnings.extend(shared.broke.get().map(warning));
        Ok(())
    }
}

/// A lane's ports, and for each end whether its port is on the direct route.
struct Lane<'a> {
    ends: Ends<'a>,
    direct: [bool; 2],
}

/// What one attempt at a batch has relayed.
#[derive(Default)]
struct Relayed {
    versions: Vec<Option<Version>>,
    data_bytes: u64,
    /// The bytes of the files that are accounted for, sent or not.
    covered: u64,
    /// Whether the attempt was dropped because a quicker route opened.
    overtaken: bool,
}

impl<'a> Shared<'a> {
    fn lane(&self) -> Result<()> {
        let Pass { options, progress, .. } = self.transfer.pass;
        let mut kept = None;
        let is_dialing = || self.routes.iter().flatten().any(DirectRoute::is_dialing);
        while let Some(batch) = { self.queue.lock().take(is_dialing()) } {
            loop {
                let mut lane =
                    match kept.take().filter(|lane: &Lane<'_>| !self.has_quicker_route(lane.direct)) {
                        Some(lane) => lane,
                        None => self.open_lane()?,
                    };
                let (wire_bytes, mut relayed) = (lane.wire_bytes(), Relayed::default());
                let sent = self.send(&mut lane, &batch, &mut relayed);
                self.account(&lane, lane.wire_bytes() - wire_bytes, &relayed);
                progress.done_bytes.subtract(relayed.covered);
                match sent {
                    Ok(outcomes) => {
                        self.deliver(&batch, outcomes, relayed.versions);
                        kept = Some(lane);
                        break;
                    }
                    Err(_) if relayed.overtaken => {}
                    Err(error)
                        if error.is_connection_lost()
                            && lane.direct.contains(&true)
                            && options.route == Route::Auto =>
                    {
                        self.fall_back(&error);
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    fn has_quicker_route(&self, direct: [bool; 2]) -> bool {
        self.routes
            .iter()
            .zip(direct)
            .any(|(route, direct)| !direct && route.as_ref().is_some_and(DirectRoute::is_open))
    }

    fn open_lane(&self) -> Result<Lane<'a>> {
        let Transfer { pass, session, manner, .. } = *self.transfer;
        let open = |location: &'a Location, route: &Option<DirectRoute<'a>>| {
            let required = route.as_ref().filter(|_| pass.options.route == Route::Direct);
            required.map_or(Ok(()), DirectRoute::require)?;
            match route.as_ref().and_then(|route| route.port(&self.stop)) {
                Some(port) => Ok((port, true)),
                None => required
                    .map_or(Ok(()), DirectRoute::require)
                    .and_then(|()| Ok((location.port(&self.stop)?, false))),
            }
        };
        let (source, destination) =
            (open(pass.source, &self.routes[0])?, open(pass.destination, &self.routes[1])?);
        let mut lane = Lane {
            ends: Ends { source: source.0, destination: destination.0 },
            direct: [source.1, destination.1],
        };
        match lane.ends.destination.begin(session, manner) {
            Err(error)
                if error.is_connection_lost() && destination.1 && pass.options.route == Route::Auto =>
            {
                self.fall_back(&error);
                self.open_lane()
            }
            begun => begun.map(|()| lane),
        }
    }

    fn fall_back(&self, error: &Error) {
        self.broke.get_or_init(|| error.clone());
        self.routes.iter().flatten().for_each(|route| route.fail(error.to_string()));
    }

    fn send(&self, lane: &mut Lane<'_>, indices: &[usize], relayed: &mut Relayed) -> Result<Vec<Outcome>> {
        let Transfer { pass, items, manner, insist, .. } = *self.transfer;
        let batch = || indices.iter().map(|&index| &items[index]);
        let signatures = signatures(&mut lane.ends, batch(), insist)?;
        let files = batch().map(|item| item.entry.path.clone()).zip(signatures).collect();
        let targets = batch().map(|item| Target {
            path: item.entry.path.clone(),
            replaces: (!insist)
                .then(|| item.existing.map_or(Stamp::NONE, |existing| existing.status.copy_stamp())),
        });
        let listed_bytes: u64 = batch().map(|item| item.entry.size()).sum();
        let resumable = batch().all(|item| item.entry.size() >= RESUMABLE);

        let Lane { ends: Ends { source, destination }, direct } = lane;
        let mut room = pass.room();
        let outcomes = destination.write(targets.collect(), |write| {
            source.read(manner.single, files, &mut |piece| {
                self.stop.check()?;
                if let Piece::Begin(header) = &piece
                    && let Some(room) = &mut room
                {
                    let old_size = indices
                        .get(relayed.versions.len())
                        .and_then(|&index| items[index].replaced())
                        .map_or(0, Entry::size);
                    room.add(header.size.saturating_sub(old_size))?;
                }
                let covers = relayed.note(&piece, listed_bytes);
                pass.progress.done_bytes.add(covers);
                if let Piece::Data(data) = piece {
                    pass.options
                        .throttle
                        .iter()
                        .try_for_each(|throttle| throttle.take(data.len() as u64, &self.stop))?;
                    relayed.overtaken = resumable
                        && listed_bytes - relayed.covered > WORTH_DIRECT
                        && self.has_quicker_route(*direct);
                }
                if relayed.overtaken { Err(Error::cancelled()) } else { write(piece) }
            })
        })?;
        // A file that was abandoned has no version, and its failure is the source's.
        let blamed = outcomes.into_iter().zip(&relayed.versions).map(|(outcome, version)| match version {
            Some(_) => destination.blame_outcome(outcome),
            None => source.blame_outcome(outcome),
        });
        Ok(blamed.collect())
    }

    fn account(&self, lane: &Lane<'_>, wire_bytes: u64, relayed: &Relayed) {
        let (_, summary) = &mut *self.results.lock();
        summary.wire_bytes += wire_bytes;
        summary.data_bytes += relayed.data_bytes;
        let pass = self.transfer.pass;
        for (end, direct) in [pass.source, pass.destination].into_iter().zip(lane.direct) {
            summary.routes.direct |= direct;
            summary.routes.exec |= !direct && end.identity().is_some();
        }
    }

    fn deliver(&self, batch: &[usize], outcomes: Vec<Outcome>, versions: Vec<Option<Version>>) {
        let Transfer { pass, items, .. } = self.transfer;
        let (deliveries, _) = &mut *self.results.lock();
        for ((&index, outcome), version) in batch.iter().zip(outcomes).zip(versions) {
            let entry = items[index].entry;
            pass.progress.done_files.add(1);
            pass.progress.done_bytes.add(entry.size());
            deliveries[index] = Some(Delivery {
                outcome,
                version: version.unwrap_or(Version { stamp: Stamp::NONE, settled: false }),
            });
        }
    }
}

impl Lane<'_> {
    fn wire_bytes(&self) -> u64 {
        self.ends.source.wire_bytes() + self.ends.destination.wire_bytes()
    }
}

impl Relayed {
    /// Returns how many more of the `listed_bytes` the piece accounts for.
    fn note(&mut self, piece: &Piece<'_>, listed_bytes: u64) -> u64 {
        let length = match *piece {
            Piece::Data(data) => {
                self.data_bytes += data.len() as u64;
                data.len() as u64
            }
            Piece::Same { length } => length.into(),
            Piece::Hole { length } => length,
            Piece::Begin(_) => 0,
            Piece::End { version, .. } => {
                self.versions.push(Some(version));
                0
            }
            Piece::Abandon(_) => {
                self.versions.push(None);
                0
            }
        };
        let covers = length.min(listed_bytes - self.covered);
        self.covered += covers;
        covers
    }
}

/// Asks the destination what it has of each file. A small new file needs no asking.
fn signatures<'i>(
    ends: &mut Ends<'_>,
    batch: impl Iterator<Item = &'i Item<'i>>,
    insist: bool,
) -> Result<Vec<Signature>> {
    let (mut signatures, mut wanted, mut positions) = (Vec::new(), Vec::new(), Vec::new());
    for Item { entry, existing, .. } in batch {
        let reuse = match existing.filter(|existing| existing.is_file() && !insist) {
            Some(old) => shares_blocks(ends, entry, old)?,
            None => false,
        };
        if reuse || entry.size() >= RESUMABLE {
            wanted.push(Wanted { path: entry.path.clone(), size: entry.size(), reuse });
            positions.push(signatures.len());
        }
        signatures.push(Signature::default());
    }
    if !wanted.is_empty() {
        for (position, signature) in positions.into_iter().zip(ends.destination.signatures(&wanted)?) {
            signatures[position] = signature;
        }
    }
    Ok(signatures)
}

/// Retrained weights share nothing with their old version, and hashing that would be wasted.
fn shares_blocks(ends: &mut Ends<'_>, new: &Entry, old: &Entry) -> Result<bool> {
    let common = new.size().min(old.size());
    if common < WORTH_SAMPLING {
        return Ok(true);
    }
    let starts = (0..SAMPLES).map(|sample| common / SAMPLES * sample);
    let samples: Vec<_> = starts.map(|start| (new.path.clone(), start..start + SAMPLE_BYTES)).collect();
    Ok(ends.compare_ranges(&samples)?.contains(&true))
}
