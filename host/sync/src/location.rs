//! One end of a pass: a folder or single file, on the driver, on a node or in a store.

use std::ffi::OsStr;
use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;

use nodeferry_base::text::printable;
use serde::{Deserialize, Serialize};

use crate::disk::address::{Address, absolute};
use crate::disk::endpoint::{DiskEndpoint, Sessions};
use crate::endpoint::node::NodeEndpoint;
use crate::endpoint::{Abilities, Store};
use crate::kept::INCOMPLETE_FOLDER;
use crate::ledger::book::Origin;
use crate::port::{Held, Port};
use crate::threads::{in_shares, parallelism};
use crate::wire::message::first_failure;
use crate::{
    Agent, Algorithm, Cancel, Channel, ChannelKind, Digest, Entry, Error, Excludes, Finish, Hashed,
    Incarnation, Kind, Links, Listing, Manner, RelativePath, Result, Root, Shape, Step, Subtrees,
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
    Store(Arc<dyn Store>),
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

    pub fn in_store(store: Arc<dyn Store>, key: impl AsRef<Path>) -> Self {
        Self {
            machine: Machine::Store(store),
            address: Address::new(key.as_ref()),
            stands_for: None,
        }
    }

    pub(crate) fn is_driver(&self) -> bool {
        matches!(self.machine, Machine::Driver(_))
    }

    pub fn is_store(&self) -> bool {
        matches!(self.machine, Machine::Store(_))
    }

    /// None unless it is on a node.
    pub(crate) fn agent(&self) -> Option<&Agent> {
        match &self.machine {
            Machine::Node(agent, _) => Some(agent),
            Machine::Driver(_) | Machine::Store(_) => None,
        }
    }

    pub(crate) fn store(&self) -> Option<&dyn Store> {
        match &self.machine {
            Machine::Store(store) => Some(&**store),
            Machine::Driver(_) | Machine::Node(..) => None,
        }
    }

    pub(crate) fn abilities(&self) -> Abilities {
        match &self.machine {
            Machine::Driver(_) | Machine::Node(..) => Abilities::DISK,
            Machine::Store(store) => store.abilities(),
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
        Self {
            stands_for: Some(Origin::new(Some(node), path)),
            ..self
        }
    }

    pub(crate) fn is_stand_in(&self) -> bool {
        self.stands_for.is_some()
    }

    pub(crate) fn origin(&self) -> Origin {
        match (&self.stands_for, &self.machine) {
            (Some(origin), _) => origin.clone(),
            (None, Machine::Store(store)) => {
                Origin::new(None, &Path::new(&store.identity()).join(self.path()))
            }
            (None, _) => Origin::new(self.identity().cloned(), self.path()),
        }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        self.at(&self.path().join(name))
    }

    /// If this is in a store and lies inside `outer`, returns where.
    pub fn inside(&self, outer: &Self) -> Option<RelativePath> {
        let [inner, outer] = [self, outer].map(|end| end.is_store().then(|| end.origin().path));
        RelativePath::new(inner?.strip_prefix(&outer?[..])?.strip_prefix(b"/")?).ok()
    }

    /// Returns the folder that holds it. None at the top.
    pub fn above(&self) -> Option<Self> {
        self.path().parent().map(|parent| self.at(parent))
    }

    /// Removes it, if it is an empty folder.
    pub fn remove_if_empty(&self, cancel: &Cancel) -> Result<()> {
        let Some((above, name)) = self.above().zip(self.path().file_name()) else {
            return Ok(());
        };
        let mut port = above.port(cancel)?;
        port.begin(crate::random::id()?, Manner::default())?;
        first_failure(port.apply(&[Step::RemoveFolder(RelativePath::new(name.as_bytes())?)])?)
    }

    /// Moves `paths` to its own incomplete folder.
    pub fn set_aside(&self, paths: &[RelativePath], cancel: &Cancel) -> Result<()> {
        let mut port = self.port(cancel)?;
        let listing = port.scan(Some(&paths.iter().cloned().collect()), &Excludes::default())?;
        let folder = RelativePath::new(INCOMPLETE_FOLDER)?;
        let mut steps = Vec::new();
        for entry in paths.iter().filter_map(|path| listing.get(path)) {
            steps.push(Step::Preserve {
                path: entry.path.clone(),
                folder: folder.clone(),
            });
            steps.extend((!entry.is_folder()).then(|| Step::removal(entry)));
        }
        port.begin(crate::random::id()?, Manner::default())?;
        let outcomes = port.apply(&steps)?;
        port.finish(&Finish::default())?;
        first_failure(outcomes)
    }

    /// Returns where the links that are directly in it lead.
    pub fn link_targets(&self, cancel: &Cancel) -> Result<Vec<PathBuf>> {
        if self.is_driver() {
            let entries = self.path().read_dir().into_iter().flatten().flatten();
            return Ok(entries.flat_map(|entry| entry.path().read_link()).collect());
        }
        let mut port = self.port(cancel)?;
        let mut links = port.list_folder(None)?.entries().to_vec();
        links.retain(|entry| entry.target().is_some() && entry.path.parent().is_none());
        let links = port.inspect(&links)?;
        Ok(links
            .iter()
            .flatten()
            .filter_map(Entry::target)
            .map(|target| OsStr::from_bytes(target).into())
            .collect())
    }

    /// Another path on the same machine.
    pub(crate) fn at(&self, path: &Path) -> Self {
        Self {
            machine: self.machine.clone(),
            address: Address::new(path),
            stands_for: None,
        }
    }

    pub fn path(&self) -> &Path {
        self.address.as_path()
    }

    /// None unless it is on a node.
    pub fn identity(&self) -> Option<&NodeIdentity> {
        match &self.machine {
            Machine::Driver(_) | Machine::Store(_) => None,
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

    /// Returns what a file in it has within `range`. None if there is no such file.
    pub fn excerpt(
        &self,
        path: &RelativePath,
        range: Range<u64>,
        cancel: &Cancel,
    ) -> Result<Option<Vec<u8>>> {
        let mut port = self.port(cancel)?;
        if self.is_store() {
            port.list_folder(Some(&[path.clone()].into_iter().collect()))?;
        }
        port.excerpt(path, range)
    }

    /// Lists it, and reads each file that is `wanted`, side by side. One that goes meanwhile is left out.
    pub fn read_files(
        &self,
        mut wanted: impl FnMut(&Entry) -> Result<bool>,
        cancel: &Cancel,
    ) -> Result<Vec<(RelativePath, Vec<u8>)>> {
        // A store's endpoints share what they have listed only while one of them is open.
        let mut lister = self.port(cancel)?;
        let listing = lister.scan(None, &Excludes::default())?;
        let mut files = Vec::new();
        for entry in listing.entries() {
            if entry.is_file() && listing.survey.shape == Shape::Folder && wanted(entry)? {
                files.push(entry);
            }
        }
        let threads = self.abilities().files_at_once.unwrap_or(1);
        let read = in_shares(&files, threads, |share| {
            let mut port = self.port(cancel)?;
            let read = |file: &&Entry| {
                Ok(port
                    .excerpt(&file.path, 0..file.size())?
                    .map(|bytes| (file.path.clone(), bytes)))
            };
            share.iter().map(read).collect()
        })?;
        Ok(read.into_iter().flatten().collect())
    }

    /// Returns the first half of the BLAKE3 hash of each file. None for one that is missing, or too short.
    pub fn hash_files(
        &self,
        files: &[(RelativePath, u64)],
        cancel: &Cancel,
    ) -> Result<Vec<Option<Digest>>> {
        let ranges: Vec<_> = files
            .iter()
            .map(|(path, size)| (path.clone(), 0..*size))
            .collect();
        let hashed = self.digests(Algorithm::Blake3, &ranges, cancel)?;
        Ok(hashed
            .into_iter()
            .map(|hashed| Some(hashed?.digest))
            .collect())
    }

    /// Hashes on several threads.
    pub(crate) fn digests(
        &self,
        algorithm: Algorithm,
        ranges: &[(RelativePath, Range<u64>)],
        cancel: &Cancel,
    ) -> Result<Vec<Option<Hashed>>> {
        in_shares(ranges, parallelism(), |share| {
            self.port(cancel)?.digests(algorithm, share)
        })
    }

    /// Opens the direct route to this node, or says why it cannot.
    pub fn probe_direct_route(&self) -> Result<()> {
        let refusal = self
            .agent()
            .and_then(|agent| agent.direct_route(true).refusal());
        refusal.map_or(Ok(()), |cause| Err(Error::unreachable(cause)))
    }

    /// Opens a port: over exec, if this is on a node.
    pub(crate) fn port(&self, cancel: &Cancel) -> Result<Port> {
        let endpoint = match &self.machine {
            Machine::Driver(sessions) => {
                Box::new(DiskEndpoint::new(self.address.clone(), sessions.clone()))
            }
            Machine::Node(agent, _) => {
                return Ok(self.port_over(
                    agent.open(ChannelKind::Location(self.address.clone()))?,
                    cancel,
                ));
            }
            Machine::Store(store) => store.open(self.path(), cancel)?,
        };
        Ok(Port::new(
            Held::Other(endpoint),
            self.address.follow,
            cancel,
        ))
    }

    /// Opens a port to a node over a channel that has been given its `ChannelKind::Location`.
    pub(crate) fn port_over(&self, channel: Channel, cancel: &Cancel) -> Port {
        channel.close_on(cancel);
        let name = self
            .identity()
            .map(|node| node.name.clone())
            .unwrap_or_default();
        Port::new(
            Held::Node(Box::new(NodeEndpoint::new(channel)), name),
            self.address.follow,
            cancel,
        )
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.machine {
            Machine::Driver(_) => {}
            Machine::Node(_, node) => write!(formatter, "{}:", node.name)?,
            Machine::Store(store) => formatter.write_str(&store.prefix())?,
        }
        formatter.write_str(&printable(self.path().as_os_str().as_bytes()))
    }
}
