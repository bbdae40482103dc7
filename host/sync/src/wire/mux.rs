//! Many streams over the one that a transport gives.
//!
//! Each stream has its own credit, so a stalled one blocks no other and the reader thread never
//! waits for a consumer. Both ends send heartbeats: they keep proxies from dropping a quiet
//! connection, and their absence is the only sure sign of a dead one.
//!
//! A packet is a kind byte, a stream id and a number, both `u32`. For data, that many bytes follow.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::cancel::Interrupt;

/// The bytes that one stream may have in flight.
const WINDOW: usize = 4 << 20;
const MAX_PACKET: usize = 256 << 10;
/// The bytes that may wait for the transport. Credit alone is no bound: a peer can give it unread.
const MAX_QUEUED: usize = 512 << 10;
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

const HEARTBEAT: u8 = 0;
const OPEN: u8 = 1;
const DATA: u8 = 2;
const CREDIT: u8 = 3;
const CLOSE: u8 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// Opens streams. The other end cannot.
    Host,
    Agent,
}

/// Dropping it ends the connection.
pub(crate) struct Mux(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Wakes the users of streams.
    changed: Condvar,
    /// Wakes the writer thread.
    queued: Condvar,
}

struct State {
    streams: HashMap<u32, Slot>,
    next_id: u32,
    unaccepted: VecDeque<u32>,
    outgoing: Vec<u8>,
    last_heard: Instant,
    /// Why the connection ended.
    ended: Option<String>,
}

struct Slot {
    incoming: VecDeque<u8>,
    /// Bytes that were read, and not yet given back as credit.
    consumed: usize,
    credit: usize,
    closed_by_peer: bool,
}

impl Slot {
    fn new() -> Self {
        Self {
            incoming: VecDeque::new(),
            consumed: 0,
            credit: WINDOW,
            closed_by_peer: false,
        }
    }
}

impl Mux {
    pub(crate) fn start(
        role: Role,
        reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
    ) -> io::Result<Self> {
        let state = State {
            streams: HashMap::new(),
            next_id: 0,
            unaccepted: VecDeque::new(),
            outgoing: Vec::new(),
            last_heard: Instant::now(),
            ended: None,
        };
        let mux = Self(Arc::new(Shared {
            state: Mutex::new(state),
            changed: Condvar::new(),
            queued: Condvar::new(),
        }));
        let reading = mux.0.clone();
        let writing = mux.0.clone();
        thread::Builder::new()
            .name("mux-read".into())
            .spawn(move || reading.end(reading.read_all(role, reader)))?;
        thread::Builder::new()
            .name("mux-write".into())
            .spawn(move || writing.end(writing.write_all(writer)))?;
        Ok(mux)
    }

    pub(crate) fn open(&self) -> Stream {
        let mut state = self.0.state.lock();
        let id = state.next_id;
        state.next_id = id.wrapping_add(1);
        state.streams.insert(id, Slot::new());
        self.0.queue(&mut state, OPEN, id, 0);
        Stream {
            shared: self.0.clone(),
            id,
        }
    }

    pub(crate) fn accept(&self) -> io::Result<Stream> {
        let mut state = self.0.state.lock();
        loop {
            match state.unaccepted.pop_front() {
                Some(id) => {
                    return Ok(Stream {
                        shared: self.0.clone(),
                        id,
                    });
                }
                None => self.0.wait(&mut state)?,
            }
        }
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.0.check(&mut self.0.state.lock()).is_ok()
    }
}

impl Drop for Mux {
    fn drop(&mut self) {
        self.0.end(Ok(()));
    }
}

impl Shared {
    fn end(&self, result: io::Result<()>) {
        let reason = match result {
            Ok(()) => "it was closed".to_owned(),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                "the other end went away".to_owned()
            }
            Err(error) => error.to_string(),
        };
        self.end_locked(&mut self.state.lock(), reason);
    }

    fn end_locked(&self, state: &mut State, reason: String) {
        state.ended.get_or_insert(reason);
        self.changed.notify_all();
        self.queued.notify_all();
    }

    fn check(&self, state: &mut State) -> io::Result<()> {
        if state.ended.is_none() && state.last_heard.elapsed() >= SILENCE_LIMIT {
            self.end_locked(
                state,
                format!("nothing was heard for {} s", SILENCE_LIMIT.as_secs()),
            );
        }
        match &state.ended {
            Some(reason) => Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                reason.clone(),
            )),
            None => Ok(()),
        }
    }

    /// Waiters watch for silence themselves, since both threads may be stuck in the transport.
    fn wait(&self, state: &mut MutexGuard<'_, State>) -> io::Result<()> {
        self.check(state)?;
        let deadline = state.last_heard + SILENCE_LIMIT;
        self.changed.wait_until(state, deadline);
        Ok(())
    }

    fn queue(&self, state: &mut State, kind: u8, id: u32, number: usize) {
        state.outgoing.push(kind);
        state.outgoing.extend(id.to_le_bytes());
        state.outgoing.extend((number as u32).to_le_bytes());
        self.queued.notify_one();
    }

    fn write_all(&self, mut writer: impl Write) -> io::Result<()> {
        let mut sending = Vec::new();
        loop {
            let mut state = self.state.lock();
            let idle = |state: &mut State| state.outgoing.is_empty() && state.ended.is_none();
            if self
                .queued
                .wait_while_for(&mut state, idle, HEARTBEAT_EVERY)
                .timed_out()
            {
                self.queue(&mut state, HEARTBEAT, 0, 0);
            }
            if state.outgoing.is_empty() {
                return Ok(());
            }
            std::mem::swap(&mut state.outgoing, &mut sending);
            drop(state);
            self.changed.notify_all();
            writer.write_all(&sending)?;
            writer.flush()?;
            sending.clear();
        }
    }

    fn read_all(&self, role: Role, mut reader: impl Read) -> io::Result<()> {
        let damaged = |what| Err(io::Error::new(io::ErrorKind::InvalidData, what));
        let mut data = Vec::new();
        loop {
            let mut header = [0; 9];
            reader.read_exact(&mut header)?;
            let [kind, a, b, c, d, number @ ..] = header;
            let id = u32::from_le_bytes([a, b, c, d]);
            let number = u32::from_le_bytes(number) as usize;
            if kind == DATA {
                if number > MAX_PACKET {
                    return damaged("a packet is over the limit of 256 KiB");
                }
                data.resize(number.max(data.len()), 0);
                self.read_data(&mut reader, &mut data[..number])?;
            }

            let state = &mut *self.state.lock();
            self.check(state)?;
            state.last_heard = Instant::now();
            match (kind, state.streams.get_mut(&id)) {
                // A stream that this end has closed may still have packets on their way.
                (HEARTBEAT, _) | (DATA | CREDIT | CLOSE, None) => continue,
                (OPEN, None) if role == Role::Agent => {
                    state.streams.insert(id, Slot::new());
                    state.unaccepted.push_back(id);
                }
                (DATA, Some(slot)) if slot.incoming.len() + slot.consumed + number <= WINDOW => {
                    slot.incoming.extend(&data[..number]);
                }
                (CREDIT, Some(slot)) if number <= WINDOW - slot.credit => slot.credit += number,
                (CLOSE, Some(slot)) => slot.closed_by_peer = true,
                _ => return damaged("a packet breaks the protocol"),
            }
            self.changed.notify_all();
        }
    }

    /// On a slow link one packet can take longer than the silence limit, so any byte counts as life.
    fn read_data(&self, reader: &mut impl Read, data: &mut [u8]) -> io::Result<()> {
        data.chunks_mut(32 << 10).try_for_each(|part| {
            reader.read_exact(part)?;
            self.state.lock().last_heard = Instant::now();
            Ok(())
        })
    }
}

/// One stream. Dropping it closes it in both directions, after what was written.
pub(crate) struct Stream {
    shared: Arc<Shared>,
    id: u32,
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the stream is closed")
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.shared.state.lock();
        loop {
            let slot = state.streams.get_mut(&self.id).ok_or_else(closed)?;
            if slot.incoming.is_empty() && !slot.closed_by_peer {
                self.shared.wait(&mut state)?;
                continue;
            }
            let count = slot.incoming.read(buffer)?;
            slot.consumed += count;
            if slot.consumed >= WINDOW / 4 {
                let credit = std::mem::take(&mut slot.consumed);
                self.shared.queue(&mut state, CREDIT, self.id, credit);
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
            let has_room = state.outgoing.len() < MAX_QUEUED;
            let slot = state
                .streams
                .get_mut(&self.id)
                .filter(|slot| !slot.closed_by_peer)
                .ok_or_else(closed)?;
            if slot.credit == 0 || !has_room {
                self.shared.wait(&mut state)?;
                continue;
            }
            let count = data.len().min(slot.credit).min(MAX_PACKET);
            slot.credit -= count;
            self.shared.queue(&mut state, DATA, self.id, count);
            state.outgoing.extend_from_slice(&data[..count]);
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
            self.shared.queue(&mut state, CLOSE, self.id, 0);
            self.shared.changed.notify_all();
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.interrupt();
    }
}

impl super::channel::Carrier for Stream {
    fn read_exact(&self, buffer: &mut [u8]) -> io::Result<()> {
        Read::read_exact(&mut &*self, buffer)
    }

    fn write_all(&self, data: &[u8]) -> io::Result<()> {
        Write::write_all(&mut &*self, data)
    }
}
