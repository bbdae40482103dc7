//! One thread of a transfer: takes batches from the queue, and carries their pieces from port to port.
//!
//! A relay holds one piece at a time, so memory does not grow with the files. It changes route by
//! dropping its ports and sending the batch again: a large file then resumes where it was.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::plan::Item;
use super::queue::Queue;
use super::route::DirectRoute;
use super::signatures::signatures;
use super::transfer::{Delivery, Transfer, WORTH_DIRECT};
use super::trees::Ends;
use super::{Pass, Route};
use crate::disk::basis::RESUMABLE;
use crate::wire::message::{Certainty, Order, Outcome, Piece, Target, Version};
use crate::{Cancel, Entry, Error, Location, Result, Stamp, Summary};

/// What the relays of one transfer share.
pub(super) struct Shared<'a> {
    pub(super) transfer: &'a Transfer<'a>,
    pub(super) routes: [Option<DirectRoute<'a>>; 2],
    pub(super) queue: Mutex<Queue>,
    pub(super) results: Mutex<(&'a mut [Option<Delivery>], &'a mut Summary)>,
    /// Raised when a relay fails, to stop the others.
    pub(super) stop: Cancel,
    /// Why the direct route was given up.
    pub(super) broke: OnceLock<Error>,
}

/// A relay's ports, and for each end whether its port is on the direct route.
struct Relay<'a> {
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
    pub(super) fn work(&self) -> Result<()> {
        let Pass { options, progress, .. } = self.transfer.pass;
        let mut kept = None;
        let is_dialing = || self.routes.iter().flatten().any(DirectRoute::is_dialing);
        while let Some(batch) = { self.queue.lock().take(is_dialing()) } {
            loop {
                let mut relay =
                    match kept.take().filter(|relay: &Relay<'_>| !self.has_quicker_route(relay.direct)) {
                        Some(relay) => relay,
                        None => self.open_relay()?,
                    };
                let (wire_bytes, mut relayed) = (relay.wire_bytes(), Relayed::default());
                let sent = self.send(&mut relay, &batch, &mut relayed);
                self.account(&relay, relay.wire_bytes() - wire_bytes, &relayed);
                progress.done_bytes.subtract(relayed.covered);
                match sent {
                    Ok(outcomes) => {
                        self.deliver(&batch, outcomes, relayed.versions);
                        kept = Some(relay);
                        break;
                    }
                    Err(_) if relayed.overtaken => {}
                    Err(error)
                        if error.is_connection_lost()
                            && relay.direct.contains(&true)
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

    fn open_relay(&self) -> Result<Relay<'a>> {
        let Transfer { pass, session, manner, .. } = *self.transfer;
        let open = |location: &'a Location, route: &Option<DirectRoute<'a>>| {
            if let Some(port) = route.as_ref().and_then(|route| route.port(&self.stop)) {
                return Ok((port, true));
            }
            if pass.options.route == Route::Direct {
                route.iter().try_for_each(DirectRoute::require)?;
            }
            location.port(&self.stop).map(|port| (port, false))
        };
        let (source, destination) =
            (open(pass.source, &self.routes[0])?, open(pass.destination, &self.routes[1])?);
        let mut relay = Relay {
            ends: Ends { source: source.0, destination: destination.0 },
            direct: [source.1, destination.1],
        };
        match relay.ends.destination.begin(session, manner) {
            Err(error)
                if error.is_connection_lost() && destination.1 && pass.options.route == Route::Auto =>
            {
                self.fall_back(&error);
                self.open_relay()
            }
            begun => begun.map(|()| relay),
        }
    }

    fn fall_back(&self, error: &Error) {
        self.broke.get_or_init(|| error.clone());
        self.routes.iter().flatten().for_each(|route| route.fail(error.to_string()));
    }

    fn send(&self, relay: &mut Relay<'_>, indices: &[usize], relayed: &mut Relayed) -> Result<Vec<Outcome>> {
        let Transfer { pass, items, manner, insist, .. } = *self.transfer;
        let batch = || indices.iter().map(|&index| &items[index]);
        let signatures = signatures(&mut relay.ends, batch(), insist)?;
        let order = |(item, signature): (&Item<'_>, _)| Order {
            path: item.entry.path.clone(),
            signature,
            least_size: self.transfer.least_size(item),
        };
        let files = batch().zip(signatures).map(order).collect();
        let targets = batch().map(|item| Target {
            path: item.entry.path.clone(),
            replaces: (!insist)
                .then(|| item.existing.map_or(Stamp::NONE, |existing| existing.status.copy_stamp())),
            keep: item.keep,
        });
        let listed_bytes: u64 = batch().map(|item| item.entry.size()).sum();
        let resumable = batch().all(|item| item.entry.size() >= RESUMABLE);

        let Relay { ends: Ends { source, destination }, direct } = relay;
        let mut room = pass.room();
        let outcomes = destination.write(targets.collect(), |write| {
            source.read(manner.single, files, &mut |piece| {
                self.stop.check()?;
                if let Piece::Begin(header) = &piece
                    && let Some(room) = &mut room
                {
                    let item = indices.get(relayed.versions.len()).map(|&index| &items[index]);
                    let old_size = item.and_then(Item::replaced).map_or(0, Entry::size);
                    let is_old_kept = manner.keeps_replaced && old_size > header.size;
                    let old_size = if is_old_kept { 0 } else { old_size };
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

    fn account(&self, relay: &Relay<'_>, wire_bytes: u64, relayed: &Relayed) {
        let (_, summary) = &mut *self.results.lock();
        summary.wire_bytes += wire_bytes;
        summary.data_bytes += relayed.data_bytes;
        let pass = self.transfer.pass;
        for (end, direct) in [pass.source, pass.destination].into_iter().zip(relay.direct) {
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
                version: version.unwrap_or(Version { stamp: Stamp::NONE, certainty: Certainty::Recent }),
            });
        }
    }
}

impl Relay<'_> {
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
