//! Opens the direct route to one node in the background, so that no relay ever waits for it.

use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex};

use crate::location::Machine;
use crate::port::Port;
use crate::wire::direct::Dialer;
use crate::{Agent, Cancel, Channel, ChannelKind, Error, ErrorKind, Location, Result};

/// Dropping it makes the agent stop listening.
pub(super) struct DirectRoute<'a> {
    location: &'a Location,
    state: Arc<(Mutex<State>, Condvar)>,
    closed: Cancel,
}

enum State {
    Dialing,
    Open {
        dialer: Arc<Dialer>,
        spare: Option<Box<Channel>>,
    },
    Failed(String),
}

impl<'a> DirectRoute<'a> {
    /// None for the driver, which needs no route.
    pub(super) fn start(location: &'a Location, cancel: &Cancel) -> Option<Self> {
        let Machine::Node(agent, _) = &location.machine else {
            return None;
        };
        let route = Self {
            location,
            state: Arc::new((Mutex::new(State::Dialing), Condvar::new())),
            closed: cancel.child(),
        };
        let agent = agent.clone();
        let state = route.state.clone();
        let closed = route.closed.clone();
        let started = thread::Builder::new()
            .name("direct-dial".into())
            .spawn(move || {
                let set = |new| {
                    *state.0.lock() = new;
                    state.1.notify_all();
                };
                let cause = negotiate(agent, &closed).and_then(|(open, mut listening)| {
                    set(open);
                    // A frozen agent's kernel keeps its sockets alive. Only exec's heartbeats can tell.
                    listening
                        .receive::<bool>()
                        .map_err(|error| error.to_string())
                });
                set(State::Failed(cause.err().unwrap_or_default()));
                closed.cancel();
            });
        if let Err(cause) = started {
            route.fail(cause.to_string());
        }
        Some(route)
    }

    pub(super) fn is_dialing(&self) -> bool {
        matches!(*self.state.0.lock(), State::Dialing)
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(*self.state.0.lock(), State::Open { .. })
    }

    /// Waits until the route is open, for a user who will have no other.
    pub(super) fn require(&self) -> Result<()> {
        let mut state = self.state.0.lock();
        self.state
            .1
            .wait_while(&mut state, |state| matches!(state, State::Dialing));
        let State::Failed(cause) = &*state else {
            return Ok(());
        };
        Err(Error::new(
            ErrorKind::Unreachable,
            format!(
                "no direct route to {}: {cause}; open the network to the node, or use the route auto or exec",
                self.location
            ),
        ))
    }

    /// None unless the route is open.
    pub(super) fn port(&self, cancel: &Cancel) -> Option<Port> {
        let (dialer, spare) = match &mut *self.state.0.lock() {
            State::Open { dialer, spare, .. } => (dialer.clone(), spare.take()),
            _ => return None,
        };
        let dialed = spare.map_or_else(|| dialer.dial(), |spare| Ok(*spare));
        let mut channel = dialed.map_err(|cause| self.fail(cause.to_string())).ok()?;
        channel.close_on(&self.closed);
        channel
            .send(&ChannelKind::Location(self.location.address.clone()))
            .ok()?;
        Some(self.location.port_over(channel, cancel))
    }

    /// Gives up the route. The agent then closes its connections, and lets go of their files.
    pub(super) fn fail(&self, cause: String) {
        *self.state.0.lock() = State::Failed(cause);
        self.closed.cancel();
    }
}

impl Location {
    /// Opens the direct route to this node and closes it again, or says why it cannot.
    pub fn probe_direct_route(&self) -> Result<()> {
        let Machine::Node(agent, _) = &self.machine else {
            return Ok(());
        };
        let closed = Cancel::new();
        let opened = negotiate(agent.clone(), &closed).map(drop);
        closed.cancel();
        opened.map_err(|cause| Error::new(ErrorKind::Unreachable, cause))
    }
}

impl Drop for DirectRoute<'_> {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

/// Also returns the channel that keeps the agent listening.
fn negotiate(agent: Agent, closed: &Cancel) -> Result<(State, Channel), String> {
    let addresses = agent.direct_addresses.clone();
    if addresses.is_empty() {
        return Err("the node has no address to dial".into());
    }
    let mut listening = None;
    let negotiated = Dialer::negotiate(&addresses, |offer| {
        let channel = listening.insert(agent.open(ChannelKind::Listen(offer))?);
        // A dial that hangs must not keep the connection open.
        drop(agent);
        channel.close_on(closed);
        channel.flush()?;
        channel.answer()
    });
    let (dialer, first) = negotiated
        .map_err(|cause| nodeferry_base::text::printable(cause.to_string().as_bytes()))?;
    let open = State::Open {
        dialer: Arc::new(dialer),
        spare: Some(Box::new(first)),
    };
    Ok((open, listening.ok_or("the agent was never asked")?))
}
