//! One end of a pass: a folder or single file, on the driver or on a node.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::disk::address::{Address, absolute};
use crate::disk::local_port::{LocalPort, Sessions};
use crate::disk::watch::LocalWatcher;
use crate::ledger::book::Origin;
use crate::port::Port;
use crate::{
    Agent, Cancel, Channel, Excludes, Incarnation, Kind, Links, Listing, RelativePath, Request, Result, Root,
    Subtrees, Touched, printable,
};

/// Tells nodes apart, even when a new one has an old one's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeIdentity {
    pub name: String,
    pub instance: String,
}

#[derive(Clone)]
pub struct Location {
    pub(crate) machine: Machine,
    pub(crate) address: Address,
    stands_for: Option<Origin>,
}

#[derive(Clone)]
pub(crate) enum Machine {
    Driver(Sessions),
    Node(Agent, NodeIdentity),
}

impl Location {
    pub fn driver(path: impl AsRef<Path>) -> Self {
        Self {
            machine: Machine::Driver(Sessions::default()),
            address: Address::new(&absolute(path.as_ref())),
            stands_for: None,
        }
    }

    /// A relative path, or one that starts with `~`, starts at the node's home.
    pub fn node(agent: Agent, identity: NodeIdentity, path: impl AsRef<Path>) -> Self {
        Self {
            machine: Machine::Node(agent, identity),
            address: Address::new(path.as_ref()),
            stands_for: None,
        }
    }

    /// If the path is itself a link, this location is that link and not its target.
    pub fn unfollowed(mut self) -> Self {
        self.address.follow = false;
        self
    }

    /// With [`Links::Follow`], every link in this source stands for what it leads to on its machine.
    pub fn following(mut self, links: Links) -> Self {
        if links == Links::Follow {
            self.address.follow = true;
            self.address.dereference = true;
        }
        self
    }

    /// For a temporary copy of a node's path: the ledger takes it for that path itself.
    pub fn on_behalf_of(self, node: NodeIdentity, path: &Path) -> Self {
        Self { stands_for: Some(Origin::new(Some(node), path)), ..self }
    }

    pub(crate) fn is_stand_in(&self) -> bool {
        self.stands_for.is_some()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.stands_for.clone().unwrap_or_else(|| Origin::new(self.identity().cloned(), self.path()))
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        self.at(&self.path().join(name))
    }

    /// Another path on the same machine.
    pub(crate) fn at(&self, path: &Path) -> Self {
        Self { machine: self.machine.clone(), address: Address::new(path), stands_for: None }
    }

    pub fn path(&self) -> &Path {
        self.address.as_path()
    }

    /// None on the driver.
    pub fn identity(&self) -> Option<&NodeIdentity> {
        match &self.machine {
            Machine::Driver(_) => None,
            Machine::Node(_, identity) => Some(identity),
        }
    }

    /// What is there, or None.
    pub fn kind(&self) -> Result<Option<Kind>> {
        self.port(&Cancel::new())?.kind()
    }

    pub fn incarnation(&self, cancel: &Cancel) -> Result<Incarnation> {
        self.port(cancel)?.incarnation()
    }

    /// Opens a location on the driver, to read its files.
    pub fn root(&self) -> Result<Arc<Root>> {
        Root::existing(&self.address)
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind(), Ok(Some(Kind::Folder)))
    }

    /// With `paths`, lists only those, all that is in them, and the folders above them.
    pub fn scan(&self, paths: Option<&[RelativePath]>, excludes: &Excludes) -> Result<Listing> {
        let paths: Option<Subtrees> = paths.map(|paths| paths.iter().cloned().collect());
        self.port(&Cancel::new())?.scan(paths.as_ref(), excludes)
    }

    /// The location need not exist yet, and may be removed and made again.
    pub fn watch(&self, excludes: &Excludes) -> Result<Watcher> {
        let (address, stop) = (self.address.clone(), Cancel::new());
        let source = match &self.machine {
            Machine::Driver(_) => Events::Driver(LocalWatcher::new(address, excludes.clone(), stop.clone())?),
            Machine::Node(agent, identity) => {
                let mut channel =
                    agent.open(Request::Watch { address, excludes: excludes.globs().to_vec() })?;
                channel.close_on(&stop);
                channel.flush()?;
                Events::Node { channel, name: identity.name.clone(), _agent: agent.clone() }
            }
        };
        Ok(Watcher { source, stop })
    }

    /// Opens a port: over exec, if this is a node.
    pub(crate) fn port(&self, cancel: &Cancel) -> Result<Port<'_>> {
        match &self.machine {
            Machine::Driver(sessions) => {
                Ok(Port::driver(self, LocalPort::new(self.address.clone(), sessions.clone()), cancel))
            }
            Machine::Node(agent, _) => {
                Ok(Port::node(self, agent.open(Request::Location(self.address.clone()))?, cancel))
            }
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity().map_or(Ok(()), |node| write!(formatter, "{}:", node.name))?;
        formatter.write_str(&printable(self.path().as_os_str().as_bytes()))
    }
}

pub struct Watcher {
    source: Events,
    stop: Cancel,
}

enum Events {
    Driver(LocalWatcher),
    Node { channel: Channel, name: String, _agent: Agent },
}

impl Watcher {
    /// Waits for a change. The first answer is `Everything`, as soon as the location is watched.
    #[allow(clippy::should_implement_trait, reason = "it never ends, so it is no iterator")]
    pub fn next(&mut self) -> Result<Touched> {
        let touched = match &mut self.source {
            Events::Driver(watcher) => watcher.next(),
            Events::Node { channel, name, .. } => channel.receive().map_err(|error| error.on_node(name)),
        };
        self.stop.check().and(touched)
    }

    /// Cancelling it makes `next` return.
    pub fn stopper(&self) -> Cancel {
        self.stop.clone()
    }
}
