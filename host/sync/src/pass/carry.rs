//! Moves a batch as pieces, from the source's port to the destination's. It holds one piece at a time, so memory does
//! not grow with the files. In a [chain](super::chain), the data goes from node to node, and only its outline passes here.

use std::sync::atomic::Ordering;

use super::chain::Link;
use super::item::Item;
use super::relay::{Attempt, Carrier, MOST_PEER_FAILURES, Relay, Shared};
use super::signatures::signatures;
use super::transfer::{Transfer, WORTH_DIRECT};
use super::trees::Ends;
use crate::disk::blocks::RESUMABLE;
use crate::ledger::book::content_stamp;
use crate::{Agent, Certainty, Entry, Error, Order, Outcome, Piece, Result, Sink, Stamp};

impl Shared<'_> {
    pub(super) fn carry(
        &self,
        relay: &mut Relay,
        indices: &[usize],
        attempt: &mut Attempt,
    ) -> Result<Vec<Outcome>> {
        let transfer @ Transfer {
            pass,
            items,
            manner,
            insist,
            trees,
            ..
        } = self.transfer;
        let batch = || indices.iter().map(|&index| &items[index]);
        let signatures = signatures(pass, &mut relay.ends, batch(), *insist)?;
        let mut files: Vec<_> = batch()
            .zip(signatures)
            .map(|(item, signature)| pass.order(trees, item, signature))
            .collect();
        let link = self.link_up(&mut relay.ends, &files, attempt)?;
        let Relay {
            ends: Ends {
                source,
                destination,
            },
            direct,
            throttle,
        } = relay;
        let over_exec = [pass.source, pass.destination]
            .into_iter()
            .zip(*direct)
            .filter(|(_, direct)| !direct);
        if self.ways.wants_stripes && attempt.carrier == Carrier::Host {
            over_exec
                .filter_map(|(end, _)| end.agent())
                .for_each(Agent::stripe);
        }
        let listed_bytes = transfer.bytes(indices);
        let may_start_again = link.is_none() && batch().all(|item| item.entry.size() >= RESUMABLE);
        let mut room = pass.room();
        let mut tally = Tally {
            attempt,
            listed_bytes,
            mode: 0,
            is_read_whole: true,
        };
        let mut link = link.unwrap_or_default();
        let outcomes = destination.write(
            batch().map(|item| transfer.target(item)).collect(),
            &mut |write| {
                let read = |sink: &mut Sink<'_>| {
                    source.read(manner.single, std::mem::take(&mut files), sink)
                };
                link.feed(indices.len(), read, &mut |piece| {
                    self.stop.check()?;
                    if let Piece::Begin(header) = &piece
                        && let Some(room) = &mut room
                    {
                        let item = indices
                            .get(tally.attempt.versions.len())
                            .map(|&index| &items[index]);
                        let old_size = item.and_then(Item::replaced).map_or(0, Entry::size);
                        let is_old_kept = manner.keeps_replaced && old_size > header.size;
                        room.add(header.size.saturating_sub(if is_old_kept {
                            0
                        } else {
                            old_size
                        }))?;
                    }
                    pass.progress.done_bytes.add(tally.note(&piece));
                    if let Piece::Data(data) = piece {
                        if let Some(throttle) = throttle {
                            throttle.take(data.len() as u64, &self.stop)?;
                        }
                        tally.attempt.overtaken = may_start_again
                            && listed_bytes - tally.attempt.covered > WORTH_DIRECT
                            && (self.has_quicker_route(*direct) || self.can_bypass(indices[0]));
                    }
                    if tally.attempt.overtaken {
                        Err(Error::cancelled())
                    } else {
                        write(piece)
                    }
                })
            },
        )?;
        attempt.versions.resize(outcomes.len(), None);
        // A file that was abandoned has no version, and its failure is the source's.
        let blamed = outcomes
            .into_iter()
            .zip(&attempt.versions)
            .map(|(outcome, version)| match version {
                Some(_) => destination.blame_outcome(outcome),
                None => source.blame_outcome(outcome),
            });
        Ok(blamed.collect())
    }

    /// Takes the destination's place in the chain for `files`, and connects it to its neighbours. None if there is no chain.
    fn link_up(
        &self,
        ends: &mut Ends,
        files: &[Order],
        attempt: &mut Attempt,
    ) -> Result<Option<Link>> {
        let pass = self.transfer.pass;
        let Some((member, agent)) = self.ways.member.as_ref().zip(pass.destination.agent()) else {
            return Ok(None);
        };
        if !agent.may_reach_peers()
            || self.peer_failures.load(Ordering::Relaxed) >= MOST_PEER_FAILURES
        {
            member.leave();
            return Ok(None);
        }
        let mut link = member.meet(files, &self.stop)?;
        attempt.carrier = Carrier::Peer;
        if !link.connect(ends, pass.source.agent(), agent)? {
            attempt.carrier = Carrier::Host;
        }
        Ok(Some(link).filter(|link| attempt.carrier == Carrier::Peer || link.has_followers()))
    }
}

/// Keeps an attempt's figures as its pieces pass.
struct Tally<'a> {
    attempt: &'a mut Attempt,
    listed_bytes: u64,
    /// Of the file that is on its way.
    mode: u32,
    is_read_whole: bool,
}

impl Tally<'_> {
    /// Returns how many more of the listed bytes the piece accounts for.
    fn note(&mut self, piece: &Piece<'_>) -> u64 {
        let attempt = &mut *self.attempt;
        match *piece {
            Piece::Begin(header) => {
                self.mode = header.mode;
                self.is_read_whole = true;
            }
            Piece::Data(_) | Piece::Passed { .. } => attempt.data_bytes += piece.length(),
            Piece::Trusted { .. } => self.is_read_whole = false,
            Piece::Same { .. } | Piece::Hole { .. } => {}
            Piece::End { version, digest } if self.is_read_whole => {
                attempt
                    .versions
                    .push(Some((version, content_stamp(&digest, self.mode))));
            }
            // No record may vouch for what was taken on trust, so the next flush compares all of it.
            Piece::End { mut version, .. } => {
                if version.certainty == Certainty::Settled {
                    version.certainty = Certainty::Recent;
                }
                attempt.versions.push(Some((version, Stamp::NONE)));
            }
            Piece::Abandon(_) => attempt.versions.push(None),
        }
        let covers = piece.length().min(self.listed_bytes - attempt.covered);
        attempt.covered += covers;
        covers
    }
}
