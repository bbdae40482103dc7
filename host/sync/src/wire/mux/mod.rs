//! Many streams over the one that a transport gives, or over several of those.
//!
//! Each stream has its own credit, so a stalled one blocks no other and no reader thread waits for
//! a consumer. Both ends send heartbeats: they keep proxies from dropping a quiet connection, and
//! their absence is the only sure sign of a dead one.

mod stream;
mod stripe;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use self::stream::Slot;
pub(crate) use self::stream::Stream;
use self::stripe::{Arrivals, Departures, Kind, Packet};

const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// From this round trip on, the link limits a transfer, and not the processor.
const FAR: Duration = Duration::from_millis(15);
/// The round trip is the quickest of this many, since a busy machine delays some answers.
const PINGS: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// Opens streams. The other end cannot.
    Host,
    Agent,
}

/// Dropping it ends the connection.
pub(crate) struct Mux(Arc<Shared>);

struct Shared {
    role: Role,
    state: Mutex<State>,
    /// Wakes the users of streams, and readers that have come too far ahead.
    changed: Condvar,
    /// Wakes a writer thread.
    queued: Condvar,
}

struct State {
    streams: HashMap<u32, Slot>,
    next_id: u32,
    unaccepted: VecDeque<u32>,
    departures: Departures,
    arrivals: Arrivals,
    last_heard: Instant,
    /// When the ping that is on its way was sent.
    pinged: Option<Instant>,
    pongs_sent: u32,
    round_trips: Vec<Duration>,
    /// Why the connection ended.
    ended: Option<String>,
}

impl State {
    fn round_trip(&self) -> Duration {
        self.round_trips.iter().copied().min().unwrap_or_default()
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
            departures: Departures::default(),
            arrivals: Arrivals::default(),
            last_heard: Instant::now(),
            pinged: None,
            pongs_sent: 0,
            round_trips: Vec::new(),
            ended: None,
        };
        let mux = Self(Arc::new(Shared {
            role,
            state: Mutex::new(state),
            changed: Condvar::new(),
            queued: Condvar::new(),
        }));
        mux.0.ping(&mut mux.0.state.lock());
        mux.add_stripe(reader, writer).map(|()| mux)
    }

    /// Spreads the packets over one more connection to the same peer. If that breaks, all do.
    pub(crate) fn add_stripe(
        &self,
        reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let reading = self.0.clone();
        let writing = self.0.clone();
        thread::Builder::new()
            .name("mux-read".into())
            .spawn(move || reading.end(reading.read_all(reader)))?;
        thread::Builder::new()
            .name("mux-write".into())
            .spawn(move || writing.end(writing.write_all(writer)))?;
        Ok(())
    }

    pub(crate) fn open(&self) -> Stream {
        let mut state = self.0.state.lock();
        let id = state.next_id;
        state.next_id = id.wrapping_add(1);
        state.streams.insert(id, Slot::new());
        self.0.signal(&mut state, Kind::Open, id, 0);
        Stream::new(&self.0, id)
    }

    pub(crate) fn accept(&self) -> io::Result<Stream> {
        let mut state = self.0.state.lock();
        loop {
            match state.unaccepted.pop_front() {
                Some(id) => return Ok(Stream::new(&self.0, id)),
                None => self.0.wait(&mut state)?,
            }
        }
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.0.check(&mut self.0.state.lock()).is_ok()
    }

    /// Zero until the peer has answered once.
    pub(crate) fn round_trip(&self) -> Duration {
        self.0.state.lock().round_trip()
    }

    pub(crate) fn is_far(&self) -> bool {
        self.round_trip() >= FAR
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

    /// Waiters watch for silence themselves, since every thread may be stuck in the transport.
    fn wait(&self, state: &mut MutexGuard<'_, State>) -> io::Result<()> {
        self.check(state)?;
        let deadline = state.last_heard + SILENCE_LIMIT;
        self.changed.wait_until(state, deadline);
        Ok(())
    }

    /// Queues a packet that has no data.
    fn signal(&self, state: &mut State, kind: Kind, id: u32, number: usize) {
        state.departures.push(kind, id, number, &[]);
        self.queued.notify_one();
    }

    fn ping(&self, state: &mut State) {
        state.pinged = Some(Instant::now());
        self.signal(state, Kind::Ping, 0, 0);
    }

    /// Acts on the packet that is next in order.
    fn take_in(&self, state: &mut State, packet: Packet) -> io::Result<()> {
        let Packet {
            kind,
            id,
            number,
            data,
        } = packet;
        state.last_heard = Instant::now();
        let is_allowed = match (kind, state.streams.get_mut(&id)) {
            // A stream that this end has closed may still have packets on their way.
            (Kind::Heartbeat, _) | (Kind::Data | Kind::Credit | Kind::Close, None) => true,
            (Kind::Open, None) if self.role == Role::Agent => {
                state.streams.insert(id, Slot::new());
                state.unaccepted.push_back(id);
                true
            }
            (Kind::Open, _) => false,
            (Kind::Data, Some(slot)) => slot.receive(data),
            (Kind::Credit, Some(slot)) => slot.add_credit(number),
            (Kind::Close, Some(slot)) => {
                slot.is_closed_by_peer = true;
                true
            }
            (Kind::Ping, _) => {
                state.pongs_sent += 1;
                self.signal(state, Kind::Pong, 0, 0);
                state.pongs_sent <= PINGS
            }
            (Kind::Pong, _) => {
                let pinged = state.pinged.take();
                state.round_trips.extend(pinged.map(|time| time.elapsed()));
                if state.round_trips.len() < PINGS as usize {
                    self.ping(state);
                }
                pinged.is_some()
            }
        };
        if is_allowed {
            Ok(())
        } else {
            Err(damaged("a packet breaks the protocol"))
        }
    }
}

fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}
