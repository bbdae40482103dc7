//! Sends one batch to several nodes, each of which passes the data on to the next as it arrives.
//!
//! The first node's relay reads the source, once. Every node gets the outline of each file from the host: its header, and
//! the hash of each block. So a peer can delay a node, and can change nothing that it writes.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use super::trees::Ends;
use crate::port::Port;
use crate::wire::direct::Ticket;
use crate::wire::message::Operation;
use crate::{Agent, Error, ErrorKind, Piece, Result, Sink};

/// A relay that falls this many pieces behind the first is dropped.
const MOST_BEHIND: usize = 4096;
/// How long a relay waits for its neighbour's node to answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// One relay's place in a chain. The default is a chain of one.
#[derive(Default)]
pub(super) struct Link {
    before: Option<Before>,
    after: Option<After>,
    /// Only the first has any.
    followers: Vec<SyncSender<Piece<'static>>>,
}

struct Before {
    ticket: Receiver<Ticket>,
    /// Dropped once the ticket has been tried.
    tried: Option<SyncSender<()>>,
    outline: Receiver<Piece<'static>>,
}

struct After {
    ticket: SyncSender<Ticket>,
    tried: Receiver<()>,
}

/// Returns the links of a chain, in order.
pub(super) fn chain(length: usize) -> Vec<Link> {
    let mut links: Vec<_> = (0..length).map(|_| Link::default()).collect();
    for index in 1..length {
        let ticket = mpsc::sync_channel(1);
        let tried = mpsc::sync_channel(0);
        let outline = mpsc::sync_channel(MOST_BEHIND);
        links[index - 1].after = Some(After {
            ticket: ticket.0,
            tried: tried.1,
        });
        links[index].before = Some(Before {
            ticket: ticket.1,
            tried: Some(tried.0),
            outline: outline.1,
        });
        links[0].followers.push(outline.0);
    }
    links
}

impl Link {
    pub(super) fn has_followers(&self) -> bool {
        !self.followers.is_empty()
    }

    /// Connects the destination to the nodes beside it, or the first one to the source. Returns whether it will get
    /// its data that way.
    pub(super) fn connect(
        &mut self,
        ends: &mut Ends,
        source: Option<&Agent>,
        destination: &Agent,
    ) -> Result<bool> {
        let after = self.after.take();
        let tried = after.and_then(|after| {
            after
                .ticket
                .send(tee(&mut ends.destination, destination)?)
                .ok()?;
            Some(after.tried)
        });
        let ticket = match &self.before {
            Some(before) => before.ticket.recv_timeout(PATIENCE).ok(),
            None => source.and_then(|source| tee(&mut ends.source, source)),
        };
        let drawn = ticket.map(|ticket| {
            ends.destination
                .on_node(|node| node.ask::<()>(&Operation::Draw(ticket)))
        });
        let is_connected = match drawn {
            Some(Err(error)) if error.kind() == ErrorKind::Unreachable => {
                destination.note_cut_off();
                false
            }
            drawn => drawn.transpose()?.is_some(),
        };
        if self
            .before
            .as_mut()
            .and_then(|before| before.tried.take())
            .is_some()
            && !is_connected
        {
            return Err(broken());
        }
        // A node passes its data on only if its peer has come by the time that it begins to write.
        let _ = tried.map(|tried| tried.recv_timeout(PATIENCE));
        Ok(is_connected)
    }

    /// Gives `sink` the pieces of `count` files: those that `read` gives the first relay.
    pub(super) fn feed(
        &mut self,
        mut count: usize,
        read: impl FnOnce(&mut Sink<'_>) -> Result<()>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let Some(before) = &self.before else {
            return read(&mut |piece| {
                if self.has_followers() {
                    let outline = piece.outline();
                    self.followers
                        .retain(|follower| follower.try_send(outline.clone()).is_ok());
                }
                sink(piece)
            });
        };
        while count > 0 {
            let piece = before.outline.recv().map_err(|_| broken())?;
            count -= usize::from(piece.ends_file());
            sink(piece)?;
        }
        Ok(())
    }
}

/// Has a node listen for one peer. None if it cannot.
fn tee(port: &mut Port, agent: &Agent) -> Option<Ticket> {
    let addresses = Some(&agent.direct_addresses).filter(|addresses| !addresses.is_empty())?;
    Ticket::negotiate(addresses, |offer| {
        port.on_node(|node| node.ask(&Operation::Tee(offer)))
    })
    .ok()
}

fn broken() -> Error {
    Error::unreachable("the chain of nodes broke")
}
