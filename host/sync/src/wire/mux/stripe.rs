//! The threads of one connection, and the order of packets across all of them.
//!
//! One TCP connection cannot fill a link that is both fast and long. So whichever writer is free takes the next packets,
//! and the readers put them back in order.
//!
//! A packet is a kind byte, and three `u32`: its place in the order, a stream's id, and a number. For data, that
//! many bytes follow.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use super::{Shared, State, damaged};

pub(super) const MAX_PACKET: usize = 256 << 10;
const HEADER: usize = 13;
/// Packets share one write up to this size.
const SHARED_WRITE: usize = 64 << 10;
/// The most that may wait for an earlier packet. Beyond it, only that one's connection is read.
const MAX_EARLY: usize = 16 << 20;
/// About what it costs to hold a packet, besides its data.
const OVERHEAD: usize = 128;
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Heartbeat,
    Open,
    Data,
    Credit,
    Close,
    Ping,
    Pong,
}

impl Kind {
    const ALL: [Self; 7] = [
        Self::Heartbeat,
        Self::Open,
        Self::Data,
        Self::Credit,
        Self::Close,
        Self::Ping,
        Self::Pong,
    ];
}

pub(super) struct Packet {
    pub(super) kind: Kind,
    pub(super) id: u32,
    pub(super) number: usize,
    pub(super) data: Vec<u8>,
}

/// The packets that wait for a writer.
#[derive(Default)]
pub(super) struct Departures {
    writes: VecDeque<Vec<u8>>,
    pub(super) bytes: usize,
    next: u32,
}

impl Departures {
    pub(super) fn push(&mut self, kind: Kind, id: u32, number: usize, data: &[u8]) {
        let shared = self.writes.pop_back_if(|last| last.len() < SHARED_WRITE);
        let mut write = shared.unwrap_or_default();
        write.reserve(HEADER + data.len());
        write.push(kind as u8);
        write.extend(
            [self.next, id, number as u32]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        write.extend_from_slice(data);
        self.writes.push_back(write);
        self.bytes += HEADER + data.len();
        self.next = self.next.wrapping_add(1);
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        self.writes
            .pop_front()
            .inspect(|write| self.bytes -= write.len())
    }
}

/// The packets that have overtaken an earlier one.
#[derive(Default)]
pub(super) struct Arrivals {
    early: HashMap<u32, Packet>,
    bytes: usize,
    next: u32,
}

impl Arrivals {
    fn push(&mut self, place: u32, packet: Packet) -> io::Result<()> {
        self.bytes += OVERHEAD + packet.data.len();
        match self.early.insert(place, packet) {
            Some(_) => Err(damaged("a packet came twice")),
            None => Ok(()),
        }
    }

    fn pop(&mut self) -> Option<Packet> {
        let packet = self.early.remove(&self.next)?;
        self.bytes -= OVERHEAD + packet.data.len();
        self.next = self.next.wrapping_add(1);
        Some(packet)
    }
}

impl Shared {
    pub(super) fn write_all(&self, mut writer: impl Write) -> io::Result<()> {
        loop {
            let mut state = self.state.lock();
            let is_idle = |state: &mut State| state.departures.bytes == 0 && state.ended.is_none();
            if self
                .queued
                .wait_while_for(&mut state, is_idle, HEARTBEAT_EVERY)
                .timed_out()
            {
                state.departures.push(Kind::Heartbeat, 0, 0, &[]);
            }
            let Some(write) = state.departures.pop() else {
                return Ok(());
            };
            drop(state);
            self.changed.notify_all();
            writer.write_all(&write)?;
            writer.flush()?;
        }
    }

    pub(super) fn read_all(&self, mut reader: impl Read) -> io::Result<()> {
        loop {
            let (place, packet) = self.read_packet(&mut reader)?;
            let mut state = self.state.lock();
            while place != state.arrivals.next && state.arrivals.bytes > MAX_EARLY {
                self.wait(&mut state)?;
            }
            self.check(&mut state)?;
            state.arrivals.push(place, packet)?;
            while let Some(packet) = state.arrivals.pop() {
                self.take_in(&mut state, packet)?;
            }
            self.changed.notify_all();
        }
    }

    /// Also returns its place in the order.
    fn read_packet(&self, reader: &mut impl Read) -> io::Result<(u32, Packet)> {
        let mut header = [0; HEADER];
        reader.read_exact(&mut header)?;
        let words = header[1..].as_chunks().0;
        let [place, id, number] = std::array::from_fn(|index| u32::from_le_bytes(words[index]));
        let number = number as usize;
        let kind = *Kind::ALL
            .get(usize::from(header[0]))
            .ok_or_else(|| damaged("a packet is of no known kind"))?;
        let length = if kind == Kind::Data { number } else { 0 };
        if length > MAX_PACKET {
            return Err(damaged("a packet is over the limit of 256 KiB"));
        }
        let mut data = vec![0; length];
        for part in data.chunks_mut(32 << 10) {
            reader.read_exact(part)?;
            // On a slow link one packet can take longer than the silence limit, so any byte of it counts as life.
            let mut state = self.state.lock();
            if place == state.arrivals.next {
                state.last_heard = Instant::now();
            }
        }
        Ok((
            place,
            Packet {
                kind,
                id,
                number,
                data,
            },
        ))
    }
}
