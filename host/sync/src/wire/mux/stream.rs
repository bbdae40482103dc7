//! One stream, and its window: the bytes that it may have in flight.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::Arc;

use super::stripe::{Kind, MAX_PACKET};
use super::{FAR, Shared, State};
use crate::cancel::Interrupt;
use crate::wire::channel::{Carrier, Speed};

const FIRST_WINDOW: usize = 2 << 20;
/// All the windows of a connection together grow by no more than this, which bounds the agent's memory.
const MOST_GROWTH: usize = 14 << 20;
/// Windows grow until they could carry this many bytes a second.
const AIMED_RATE: f64 = 250e6;
/// Credit is given back in steps of this size.
const CREDIT_STEP: usize = FIRST_WINDOW / 4;
/// The bytes that may wait for the transport. Credit alone is no bound: a peer can give it unread.
const MAX_QUEUED: usize = 512 << 10;
/// Smaller packets are joined as they wait, since each costs an allocation.
const SMALL_PACKET: usize = 4 << 10;

pub(super) struct Slot {
    incoming: VecDeque<VecDeque<u8>>,
    unread: usize,
    /// Bytes that were read, and not yet given back as credit.
    consumed: usize,
    /// What this end has added to the peer's window.
    growth: usize,
    credit: usize,
    pub(super) is_closed_by_peer: bool,
}

impl Slot {
    pub(super) fn new() -> Self {
        Self {
            incoming: VecDeque::new(),
            unread: 0,
            consumed: 0,
            growth: 0,
            credit: FIRST_WINDOW,
            is_closed_by_peer: false,
        }
    }

    /// Returns false if the peer had no credit for it.
    pub(super) fn receive(&mut self, data: Vec<u8>) -> bool {
        self.unread += data.len();
        match self.incoming.back_mut() {
            Some(last) if last.len().max(data.len()) < SMALL_PACKET => last.extend(data),
            _ => self
                .incoming
                .extend((!data.is_empty()).then(|| data.into())),
        }
        self.unread + self.consumed <= FIRST_WINDOW + self.growth
    }

    /// Returns false if no window is that large.
    pub(super) fn add_credit(&mut self, credit: usize) -> bool {
        self.credit += credit;
        self.credit <= FIRST_WINDOW + MOST_GROWTH
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self
            .incoming
            .front_mut()
            .map_or(Ok(0), |first| first.read(buffer))?;
        self.incoming.pop_front_if(|first| first.is_empty());
        self.unread -= count;
        self.consumed += count;
        Ok(count)
    }
}

impl State {
    /// Returns how much more the windows may grow on this link.
    fn room_to_grow(&self) -> usize {
        let in_flight = (self.round_trip().as_secs_f64() * AIMED_RATE) as usize;
        let grown = self.streams.values().map(|slot| slot.growth).sum();
        in_flight
            .clamp(FIRST_WINDOW, MOST_GROWTH)
            .saturating_sub(grown)
    }
}

/// Dropping it closes it in both directions, after what was written.
pub(crate) struct Stream {
    shared: Arc<Shared>,
    id: u32,
}

impl Stream {
    pub(super) fn new(shared: &Arc<Shared>, id: u32) -> Self {
        Self {
            shared: shared.clone(),
            id,
        }
    }

    /// Gives back what was read. The window grows too if the reader keeps up, since then the link is the limit.
    fn give_credit(&self, state: &mut State) -> io::Result<()> {
        let room = state.room_to_grow();
        let slot = state.streams.get_mut(&self.id).ok_or_else(closed)?;
        let growth = if slot.unread < FIRST_WINDOW {
            room.min(2 * CREDIT_STEP)
        } else {
            0
        };
        slot.growth += growth;
        let credit = std::mem::take(&mut slot.consumed) + growth;
        self.shared.signal(state, Kind::Credit, self.id, credit);
        Ok(())
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the stream is closed")
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.shared.state.lock();
        loop {
            let slot = state.streams.get_mut(&self.id).ok_or_else(closed)?;
            if slot.unread == 0 && !slot.is_closed_by_peer {
                self.shared.wait(&mut state)?;
                continue;
            }
            let count = slot.read(buffer)?;
            if slot.consumed >= CREDIT_STEP {
                self.give_credit(&mut state)?;
            }
            return Ok(count);
        }
    }
}

impl Write for &Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let mut state = self.shared.state.lock();
        loop {
            self.shared.check(&mut state)?;
            let has_room = state.departures.bytes < MAX_QUEUED;
            let slot = state.streams.get_mut(&self.id);
            let slot = slot
                .filter(|slot| !slot.is_closed_by_peer)
                .ok_or_else(closed)?;
            if slot.credit == 0 || !has_room {
                self.shared.wait(&mut state)?;
                continue;
            }
            let count = data.len().min(slot.credit).min(MAX_PACKET);
            slot.credit -= count;
            state
                .departures
                .push(Kind::Data, self.id, count, &data[..count]);
            self.shared.queued.notify_one();
            return Ok(count);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Interrupt for Stream {
    fn interrupt(&self) {
        let mut state = self.shared.state.lock();
        if state.streams.remove(&self.id).is_some() {
            self.shared.signal(&mut state, Kind::Close, self.id, 0);
            self.shared.changed.notify_all();
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.interrupt();
    }
}

impl Carrier for Stream {
    fn read_exact(&self, buffer: &mut [u8]) -> io::Result<()> {
        Read::read_exact(&mut &*self, buffer)
    }

    fn write_all(&self, data: &[u8]) -> io::Result<()> {
        Write::write_all(&mut &*self, data)
    }

    fn speed(&self) -> Speed {
        if self.shared.state.lock().round_trip() >= FAR {
            Speed::Slow
        } else {
            Speed::Medium
        }
    }
}
