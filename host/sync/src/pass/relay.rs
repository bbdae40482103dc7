//! The threads of a transfer. Each relay takes batches from the queue, and has each moved by the shortest way that
//! is open: by a store itself (`bypass`), or as pieces (`carry`).
//!
//! A relay changes its way by dropping its ports and starting the batch again: a large file then resumes where it was.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;

use parking_lot::Mutex;

use super::options::Route;
use super::queue::Queue;
use super::transfer::{Delivery, Transfer, Ways};
use super::trees::Ends;
use crate::agent::DirectRoute;
use crate::disk::blocks::RESUMABLE;
use crate::ledger::book::{Record, Role};
use crate::threads::Slots;
use crate::wire::message::{Certainty, Outcome, Version};
use crate::{
    Agent, Cancel, ChannelKind, Error, ErrorKind, Location, Result, Stamp, Summary, Throttle,
};

/// After so many failures of its peers, a node gets the rest from the host.
pub(super) const MOST_PEER_FAILURES: u32 = 2;
/// The parts that one node sends to a store at once.
pub(super) const PARTS_AT_ONCE: usize = 8;

impl Transfer<'_> {
    /// `ends` have begun the session. Even if it fails, `deliveries` and `summary` tell what it did.
    pub(super) fn run(
        &self,
        files: Vec<usize>,
        ways: Ways,
        ends: &mut Ends,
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
        let queue = Queue::new(sizes, self.batching(&ways));
        let relays = queue.relays();
        let shared = Shared {
            transfer: self,
            ways,
            queue: Mutex::new(queue),
            results: Mutex::new((deliveries, summary)),
            stop: self.pass.cancel.child(),
            peer_failures: AtomicU32::new(0),
            has_copy_failed: AtomicBool::new(false),
            parts: Slots::new(PARTS_AT_ONCE),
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
        // The relays' ports are still open. Were they the session's only ones, it would end with them.
        let confirmed = ends.destination.confirm();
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
        let failure = ended
            .into_iter()
            .filter_map(Result::err)
            .min_by_key(Error::is_cancelled);
        failure.map_or(confirmed, Err)
    }
}

/// What the relays of one transfer share.
pub(super) struct Shared<'a> {
    pub(super) transfer: &'a Transfer<'a>,
    pub(super) ways: Ways,
    queue: Mutex<Queue>,
    results: Mutex<(&'a mut [Option<Delivery>], &'a mut Summary)>,
    /// Raised when a relay fails, to stop the others.
    pub(super) stop: Cancel,
    pub(super) peer_failures: AtomicU32,
    /// Whether the destination's store has refused to copy from the source's.
    pub(super) has_copy_failed: AtomicBool,
    pub(super) parts: Slots,
}

/// A relay's ports, and for each end whether its port is on the direct route.
pub(super) struct Relay {
    pub(super) ends: Ends,
    pub(super) direct: [bool; 2],
    /// The limit on bandwidth, unless an end keeps to it by itself.
    pub(super) throttle: Option<Throttle>,
}

/// Who moves the bytes of a batch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Carrier {
    #[default]
    Host,
    /// The destination gets them from another node.
    Peer,
    /// The end that is a node makes signed requests.
    Signed,
    /// The store copies them.
    Store,
}

/// What one attempt at a batch has done.
#[derive(Default)]
pub(super) struct Attempt {
    pub(super) carrier: Carrier,
    /// For each file that has ended: its version and its content stamp, or None if it was abandoned.
    pub(super) versions: Vec<Option<(Version, Stamp)>>,
    pub(super) data_bytes: u64,
    /// The bytes of the files that are accounted for, sent or not.
    pub(super) covered: u64,
    /// Whether it was dropped because a quicker way opened.
    pub(super) overtaken: bool,
}

impl Shared<'_> {
    /// Returns its last ports.
    fn work(&self) -> Result<Option<Relay>> {
        let mut kept = None;
        while let Some(batch) = { self.queue.lock().take(self.may_soon_be_quicker()) } {
            loop {
                let mut relay = match kept
                    .take()
                    .filter(|relay: &Relay| !self.has_quicker_route(relay.direct))
                {
                    Some(relay) => relay,
                    None => self.open_relay()?,
                };
                let wire_bytes = relay.wire_bytes();
                let mut attempt = Attempt::default();
                let sent = match batch[..] {
                    [index] if self.can_bypass(index) => {
                        self.bypass(&mut relay.ends, index, &mut attempt)
                    }
                    _ => self.carry(&mut relay, &batch, &mut attempt),
                };
                self.account(relay.direct, relay.wire_bytes() - wire_bytes, &attempt);
                match sent {
                    Ok(outcomes) => {
                        self.deliver(&batch, outcomes, attempt.versions)?;
                        kept = Some(relay);
                        break;
                    }
                    Err(_) if attempt.overtaken => {}
                    Err(error) => self.give_up_way(error, attempt.carrier, relay.direct)?,
                }
            }
        }
        Ok(kept)
    }

    /// Short batches pay only near by, where they cost no round trip to speak of.
    fn may_soon_be_quicker(&self) -> bool {
        let is_dialing = self
            .ways
            .direct
            .iter()
            .flatten()
            .any(|route| route.is_dialing());
        is_dialing && self.ways.member.is_none() && !self.transfer.pass.agents().any(Agent::is_far)
    }

    pub(super) fn has_quicker_route(&self, direct: [bool; 2]) -> bool {
        let mut routes = self.ways.direct.iter().zip(direct);
        routes.any(|(route, direct)| !direct && route.as_ref().is_some_and(|route| route.is_open()))
    }

    fn open_relay(&self) -> Result<Relay> {
        let Transfer {
            pass,
            session,
            manner,
            ..
        } = *self.transfer;
        let open = |end: &Location, route: &Option<Arc<DirectRoute>>| match route
            .as_ref()
            .and_then(|route| route.open(&ChannelKind::Location(end.address.clone())))
        {
            Some(channel) => Ok((end.port_over(channel, &self.stop), true)),
            None => end.port(&self.stop).map(|port| (port, false)),
        };
        let source = open(pass.source, &self.ways.direct[0])?;
        let destination = open(pass.destination, &self.ways.direct[1])?;
        self.transfer.require_direct(&self.ways.direct)?;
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
            Ok(()) => Ok(relay),
            Err(error) => self
                .give_up_way(error, Carrier::Host, relay.direct)
                .and_then(|()| self.open_relay()),
        }
    }

    /// Closes the way that is to blame for `error`. Fails if there is none, and so no other way to try.
    fn give_up_way(&self, error: Error, carrier: Carrier, direct: [bool; 2]) -> Result<()> {
        let is_unreachable = error.kind() == ErrorKind::Unreachable;
        let may_leave_direct =
            direct.contains(&true) && self.transfer.pass.options.route == Route::Auto;
        let warning = match carrier {
            _ if error.is_cancelled() => return Err(error),
            _ if error.is_connection_lost() && may_leave_direct => {
                self.ways
                    .direct
                    .iter()
                    .flatten()
                    .for_each(|route| route.fail(error.to_string()));
                "the direct route broke, so the rest went over exec"
            }
            // Whatever else is wrong shows again without the peers.
            Carrier::Peer => {
                self.peer_failures.fetch_add(1, Ordering::Relaxed);
                return Ok(());
            }
            Carrier::Signed if is_unreachable => {
                self.ways
                    .store
                    .iter()
                    .for_each(|way| way.close(error.to_string()));
                "a signed request failed, so the rest went through the driver"
            }
            Carrier::Store if is_unreachable => {
                self.has_copy_failed.store(true, Ordering::Relaxed);
                return Ok(());
            }
            _ => return Err(error),
        };
        let warnings = &mut self.results.lock().1.warnings;
        if !warnings.iter().any(|earlier| earlier.starts_with(warning)) {
            warnings.push(format!("{warning} ({error})"));
        }
        Ok(())
    }

    fn account(&self, direct: [bool; 2], wire_bytes: u64, attempt: &Attempt) {
        let pass = self.transfer.pass;
        pass.progress.done_bytes.subtract(attempt.covered);
        let (_, summary) = &mut *self.results.lock();
        summary.wire_bytes += wire_bytes;
        summary.data_bytes += attempt.data_bytes;
        match attempt.carrier {
            Carrier::Host => {
                for (end, direct) in [pass.source, pass.destination].into_iter().zip(direct) {
                    summary.routes.direct |= direct;
                    summary.routes.exec |= !direct && end.identity().is_some();
                }
            }
            Carrier::Peer => summary.routes.peer |= attempt.data_bytes > 0,
            Carrier::Signed => summary.routes.signed |= attempt.data_bytes > 0,
            Carrier::Store => {}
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
    fn wire_bytes(&mut self) -> u64 {
        self.ends.source.wire_bytes() + self.ends.destination.wire_bytes()
    }
}
