//! The threads of a transfer. Each relay takes batches from the queue, and carries their pieces from port to port.
//!
//! A relay holds one piece at a time, so memory does not grow with the files. It changes route by
//! dropping its ports and sending the batch again: a large file then resumes where it was.

use std::sync::OnceLock;
use std::thread;

use parking_lot::Mutex;

use super::context::Pass;
use super::item::Item;
use super::options::Route;
use super::queue::Queue;
use super::route::DirectRoute;
use super::signatures::signatures;
use super::transfer::{Delivery, DirectRoutes, Transfer, WORTH_DIRECT};
use super::trees::Ends;
use crate::disk::blocks::RESUMABLE;
use crate::ledger::book::{Record, Role, content_stamp};
use crate::wire::message::{Certainty, Outcome, Piece, Target, Version};
use crate::{Cancel, Entry, Error, Location, Result, Stamp, Summary, Throttle};

impl<'a> Transfer<'a> {
    /// Even if it fails, `deliveries` and `summary` tell what it did.
    pub(super) fn run(
        &self,
        files: Vec<usize>,
        DirectRoutes {
            direct: routes,
            stop,
        }: DirectRoutes<'a>,
        deliveries: &mut [Option<Delivery>],
        summary: &mut Summary,
    ) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let progress = self.pass.progress;
        progress.total_files.add(files.len() as u64);
        progress.total_bytes.add(self.bytes(&files));

        let sizes = files
            .iter()
            .map(|&index| (index, self.items[index].entry.size()));
        let queue = Queue::new(sizes, self.files_at_once());
        let relays = queue.relays();
        let queue = Mutex::new(queue);
        let results = Mutex::new((deliveries, summary));
        let shared = Shared {
            transfer: self,
            routes,
            queue,
            results,
            stop,
            broke: OnceLock::new(),
        };
        // After a lost connection each relay ends by itself, once it has written what it had received.
        // Stopping it would throw that away, to be sent again.
        let stop_others = |error: &Error| {
            if !error.is_connection_lost() {
                shared.stop.cancel();
            }
        };
        let ended: Vec<_> = thread::scope(|scope| {
            let relay = || shared.work().inspect_err(stop_others);
            let others: Vec<_> = (1..relays).map(|_| scope.spawn(relay)).collect();
            [relay()]
                .into_iter()
                .chain(others.into_iter().map(crate::threads::join))
                .collect()
        });
        // What was not delivered is counted again by the pass that takes it up.
        for &index in files
            .iter()
            .filter(|&&index| shared.results.lock().0[index].is_none())
        {
            progress.total_files.subtract(1);
            progress
                .total_bytes
                .subtract(self.items[index].entry.size());
        }
        // The relays that were only stopped have nothing to tell.
        if let Some(error) = ended
            .into_iter()
            .filter_map(Result::err)
            .min_by_key(Error::is_cancelled)
        {
            return Err(error);
        }
        let warning =
            |error| format!("the direct route broke, so the rest went over exec ({error})");
        shared
            .results
            .lock()
            .1
            .warnings
            .extend(shared.broke.get().map(warning));
        Ok(())
    }
}

/// What the relays of one transfer share.
struct Shared<'a> {
    transfer: &'a Transfer<'a>,
    routes: [Option<DirectRoute<'a>>; 2],
    queue: Mutex<Queue>,
    results: Mutex<(&'a mut [Option<Delivery>], &'a mut Summary)>,
    /// Raised when a relay fails, to stop the others.
    stop: Cancel,
    /// Why the direct route was given up.
    broke: OnceLock<Error>,
}

/// A relay's ports, and for each end whether its port is on the direct route.
struct Relay {
    ends: Ends,
    direct: [bool; 2],
    /// The limit on bandwidth, unless an end keeps to it by itself.
    throttle: Option<Throttle>,
}

/// What one attempt at a batch has relayed.
#[derive(Default)]
struct Relayed {
    /// For each file that has ended: its version and its content stamp, or None if it was abandoned.
    versions: Vec<Option<(Version, Stamp)>>,
    /// The mode of the file that is on its way.
    mode: u32,
    data_bytes: u64,
    /// The bytes of the files that are accounted for, sent or not.
    covered: u64,
    /// Whether the attempt was dropped because a quicker route opened.
    overtaken: bool,
}

impl<'a> Shared<'a> {
    fn work(&self) -> Result<()> {
        let Pass {
            options, progress, ..
        } = self.transfer.pass;
        let mut kept = None;
        let is_dialing = || self.routes.iter().flatten().any(DirectRoute::is_dialing);
        while let Some(batch) = { self.queue.lock().take(is_dialing()) } {
            loop {
                let mut relay = match kept
                    .take()
                    .filter(|relay: &Relay| !self.has_quicker_route(relay.direct))
                {
                    Some(relay) => relay,
                    None => self.open_relay()?,
                };
                let wire_bytes = relay.wire_bytes();
                let mut relayed = Relayed::default();
                let sent = self.send(&mut relay, &batch, &mut relayed);
                self.account(&relay, relay.wire_bytes() - wire_bytes, &relayed);
                progress.done_bytes.subtract(relayed.covered);
                match sent {
                    Ok(outcomes) => {
                        self.deliver(&batch, outcomes, relayed.versions)?;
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

    fn open_relay(&self) -> Result<Relay> {
        let Transfer {
            pass,
            session,
            manner,
            ..
        } = *self.transfer;
        let open = |location: &'a Location, route: &Option<DirectRoute<'a>>| {
            if let Some(port) = route.as_ref().and_then(|route| route.port(&self.stop)) {
                return Ok((port, true));
            }
            if pass.options.route == Route::Direct {
                route.iter().try_for_each(DirectRoute::require)?;
            }
            location.port(&self.stop).map(|port| (port, false))
        };
        let source = open(pass.source, &self.routes[0])?;
        let destination = open(pass.destination, &self.routes[1])?;
        let mut relay = Relay {
            ends: Ends {
                source: source.0,
                destination: destination.0,
            },
            direct: [source.1, destination.1],
            throttle: pass.options.throttle.clone(),
        };
        let Ends {
            source: from,
            destination: to,
        } = &mut relay.ends;
        relay
            .throttle
            .take_if(|throttle| from.pace(throttle) || to.pace(throttle));
        match relay.ends.destination.begin(session, manner) {
            Err(error)
                if error.is_connection_lost()
                    && destination.1
                    && pass.options.route == Route::Auto =>
            {
                self.fall_back(&error);
                self.open_relay()
            }
            begun => begun.map(|()| relay),
        }
    }

    fn fall_back(&self, error: &Error) {
        self.broke.get_or_init(|| error.clone());
        self.routes
            .iter()
            .flatten()
            .for_each(|route| route.fail(error.to_string()));
    }

    fn send(
        &self,
        relay: &mut Relay,
        indices: &[usize],
        relayed: &mut Relayed,
    ) -> Result<Vec<Outcome>> {
        let Transfer {
            pass,
            items,
            manner,
            insist,
            ..
        } = *self.transfer;
        let batch = || indices.iter().map(|&index| &items[index]);
        let signatures = signatures(pass, &mut relay.ends, batch(), insist)?;
        let order =
            |(item, signature): (&Item<'_>, _)| pass.order(self.transfer.trees, item, signature);
        let mut files: Vec<_> = batch().zip(signatures).map(order).collect();
        let targets = batch().map(|item| Target {
            path: item.entry.path.clone(),
            replaces: (!insist).then(|| {
                item.existing
                    .map_or(Stamp::NONE, |existing| existing.status.copy_stamp())
            }),
            keep: item.keep,
        });
        let listed_bytes: u64 = batch().map(|item| item.entry.size()).sum();
        let resumable = batch().all(|item| item.entry.size() >= RESUMABLE);

        let Relay {
            ends: Ends {
                source,
                destination,
            },
            direct,
            throttle,
        } = relay;
        let mut room = pass.room();
        let outcomes = destination.write(targets.collect(), &mut |write| {
            source.read(manner.single, std::mem::take(&mut files), &mut |piece| {
                self.stop.check()?;
                if let Piece::Begin(header) = &piece
                    && let Some(room) = &mut room
                {
                    let item = indices
                        .get(relayed.versions.len())
                        .map(|&index| &items[index]);
                    let old_size = item.and_then(Item::replaced).map_or(0, Entry::size);
                    let is_old_kept = manner.keeps_replaced && old_size > header.size;
                    let old_size = if is_old_kept { 0 } else { old_size };
                    room.add(header.size.saturating_sub(old_size))?;
                }
                let covers = relayed.note(&piece, listed_bytes);
                pass.progress.done_bytes.add(covers);
                if let Piece::Data(data) = piece {
                    if let Some(throttle) = throttle {
                        throttle.take(data.len() as u64, &self.stop)?;
                    }
                    relayed.overtaken = resumable
                        && listed_bytes - relayed.covered > WORTH_DIRECT
                        && self.has_quicker_route(*direct);
                }
                if relayed.overtaken {
                    Err(Error::cancelled())
                } else {
                    write(piece)
                }
            })
        })?;
        relayed.versions.resize(outcomes.len(), None);
        // A file that was abandoned has no version, and its failure is the source's.
        let blamed = outcomes
            .into_iter()
            .zip(&relayed.versions)
            .map(|(outcome, version)| match version {
                Some(_) => destination.blame_outcome(outcome),
                None => source.blame_outcome(outcome),
            });
        Ok(blamed.collect())
    }

    fn account(&self, relay: &Relay, wire_bytes: u64, relayed: &Relayed) {
        let (_, summary) = &mut *self.results.lock();
        summary.wire_bytes += wire_bytes;
        summary.data_bytes += relayed.data_bytes;
        let pass = self.transfer.pass;
        for (end, direct) in [pass.source, pass.destination]
            .into_iter()
            .zip(relay.direct)
        {
            summary.routes.direct |= direct;
            summary.routes.exec |= !direct && end.identity().is_some();
        }
    }

    fn deliver(
        &self,
        batch: &[usize],
        outcomes: Vec<Outcome>,
        versions: Vec<Option<(Version, Stamp)>>,
    ) -> Result<()> {
        let Transfer {
            pass, items, trees, ..
        } = self.transfer;
        let unread = (
            Version {
                stamp: Stamp::NONE,
                certainty: Certainty::Recent,
            },
            Stamp::NONE,
        );
        for ((&index, outcome), version) in batch.iter().zip(outcomes).zip(versions) {
            let entry = items[index].entry;
            pass.progress.done_files.add(1);
            pass.progress.done_bytes.add(entry.size());
            let (version, content) = version.unwrap_or(unread);
            let content = if trees.has_store {
                content
            } else {
                Stamp::NONE
            };
            // After a kill, a store may have no way to show that it holds this.
            if let (Outcome::Done(copy), true) =
                (&outcome, trees.has_store && entry.size() >= RESUMABLE)
            {
                pass.ledger.update(|book| {
                    let source = book.add_source(&pass.source.origin());
                    book.set(
                        &entry.path,
                        Record {
                            version,
                            content,
                            ..Record::new(source, Role::Owner, entry, *copy)
                        },
                    );
                })?;
            }
            self.results.lock().0[index] = Some(Delivery {
                outcome,
                version,
                content,
            });
        }
        Ok(())
    }
}

impl Relay {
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
            Piece::Begin(header) => {
                self.mode = header.mode;
                0
            }
            Piece::End { version, digest } => {
                self.versions
                    .push(Some((version, content_stamp(&digest, self.mode))));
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
