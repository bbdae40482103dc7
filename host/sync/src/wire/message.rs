//! What is said on a channel. The host asks, and the agent answers.

use std::ops::Range;

use serde::{Deserialize, Serialize, Serializer};

use super::direct::{Offer, Ticket};
use super::stripes::Invitation;
use crate::disk::address::Address;
use crate::disk::blocks;
use crate::endpoint::{SignedRequest, StoreAddress};
use crate::exclude::Rules;
use crate::{Entry, Error, RelativePath, Result, Stamp, Timestamp};

/// The first message on a channel. It says what the channel is for.
#[derive(Serialize, Deserialize)]
pub enum ChannelKind {
    /// Running a command.
    Command,
    /// Any number of operations on one location.
    Location(Address),
    /// Listening on the direct route, for as long as the channel is open.
    Listen(Offer),
    /// Taking in more connections, for as long as the channel is open.
    Stripes(Invitation),
    /// Finding out whether the node can reach a store. Signed requests work only after that.
    Probe(StoreAddress),
    /// A TCP connection to this port of the node's loopback.
    Forward(u16),
    /// A stream of what changes in a location.
    Watch { address: Address, excludes: Rules },
}

pub(crate) const MOST_EXCERPT: u64 = 1 << 20;

/// Each is answered by one `Result`, after whatever it streams.
#[derive(Serialize, Deserialize)]
pub(crate) enum Operation {
    /// Streams `Some(entries)` until `None`.
    Scan {
        paths: Option<Vec<RelativePath>>,
        excludes: Rules,
    },
    Kind,
    Incarnation,
    /// Whether each of these links leads to something.
    Reachable(Vec<RelativePath>),
    /// Whether anything has been moved into the root or one of these folders.
    MovedSince(Timestamp, Vec<RelativePath>),
    Digests(Algorithm, Vec<(RelativePath, Range<u64>)>),
    /// Whether each of these files is open for writing.
    Writers(Vec<RelativePath>),
    /// What a file has within a range of at most [`MOST_EXCERPT`] bytes.
    Excerpt(RelativePath, Range<u64>),
    /// Streams the [`Piece`]s of each file, and has no other answer.
    Read {
        single: bool,
        files: Vec<Order>,
    },
    Marker {
        folder: Option<RelativePath>,
        token: u64,
        action: MarkerAction,
    },
    /// Makes the location a destination. Channels that give the same session share it.
    Begin {
        session: u64,
        manner: Manner,
    },
    Apply(Vec<Step>),
    Signatures(Vec<Wanted>),
    /// Followed by the [`Piece`]s of each file.
    Write(Vec<Target>),
    Finish(Finish),
    /// What a `Read` would begin and end the file with.
    Describe(Order),
    /// Sends a part of a file to a store. The answer is the store's tag for that part.
    Upload {
        path: RelativePath,
        range: Range<u64>,
        request: SignedRequest,
    },
    /// Writes a file from a store. It streams `Some(bytes)` that have come, until `None`.
    Fetch {
        target: Target,
        order: Order,
        header: Header,
        request: SignedRequest,
    },
    /// Lets one peer connect. If it does, it gets the data of the next `Read` or `Write`.
    Tee(Offer),
    /// Connects to a peer, for the data of the next `Write`.
    Draw(Ticket),
}

/// A file with a random name shows whether two ends see the same folder.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum MarkerAction {
    Create,
    Find,
    Remove,
}

/// How a destination is written.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Manner {
    /// The location names one file or link, which every path stands for.
    pub single: bool,
    /// Everything is on stable storage by the time that `finish` returns.
    pub durable: bool,
    /// It holds results. A file that gives way to a shorter one is kept in the private folder, and a
    /// large file, a group or a replacement is on stable storage before it gets its name.
    pub keeps_replaced: bool,
    /// The user asked for an exact copy, so what the listing hides may go as well.
    pub mirrors: bool,
    /// In a store, a link only hides the objects that it replaces.
    pub links_only_hide: bool,
    /// No node has a part in it. The hash of a file then comes from the very bytes that are written, and is not checked.
    pub is_within_host: bool,
    /// Marks this source's partial files.
    pub tag: u64,
    /// The mode for a folder that this pass makes, set before anything is in it.
    pub mode: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Finish {
    /// If given, drops every partial file that is not in use and has none of these tags.
    pub sweep_except: Option<Vec<u64>>,
    /// The mode and time for the destination folder itself.
    pub root: Option<(u32, Timestamp)>,
    /// Puts everything on stable storage, even if the manner does not ask for it.
    pub durable: bool,
}

/// A change to a destination that needs no file data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// From now on, builds this folder out of sight. A `group` appears only when it is published.
    /// Any other also appears if the pass fails, with the files that were whole by then.
    Stage { path: RelativePath, group: bool },
    /// Moves a staged folder into place, keeping whatever else is in the old one.
    Publish(RelativePath),
    /// Makes sure of a writable folder, replacing a file or link.
    MakeFolder { path: RelativePath, mode: u32 },
    /// Gives a folder its final mode and time.
    SealFolder {
        path: RelativePath,
        mode: u32,
        modified: Timestamp,
        /// Whether the source has nothing in it. None if that was not looked at.
        is_empty: Option<bool>,
    },
    Symlink {
        path: RelativePath,
        target: Box<[u8]>,
        modified: Timestamp,
    },
    /// Gives `original` a second name, if it still has this copy stamp.
    HardLink {
        path: RelativePath,
        original: RelativePath,
        stamp: Stamp,
    },
    /// Removes a file or link, if it still has this copy stamp.
    Remove { path: RelativePath, stamp: Stamp },
    /// Removes a folder, if it is empty.
    RemoveFolder(RelativePath),
    /// Removes a folder and all that is in it, at once.
    Discard(RelativePath),
    /// Keeps what is at `path` in this part of the private folder.
    Preserve {
        path: RelativePath,
        folder: RelativePath,
    },
    /// Keeps what is at the path among the bounded versions in `replaced/`.
    KeepReplaced(RelativePath),
}

impl Step {
    /// Removes a listed entry, if it is still as it was listed.
    pub fn removal(entry: &Entry) -> Self {
        let path = entry.path.clone();
        if entry.is_folder() {
            Self::RemoveFolder(path)
        } else {
            Self::Remove {
                path,
                stamp: entry.status.copy_stamp(),
            }
        }
    }
}

/// What became of a step or a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// With the copy stamp of the result, if it is a file or link.
    Done(Stamp),
    /// The destination already held these bytes, or had nothing of its own to remove.
    Unchanged(Stamp),
    /// The source no longer has the file.
    Vanished,
    /// One end changed while the work was under way, so it was dropped. Look again.
    Raced,
    /// The source's file is still being saved.
    Unfinished,
    Failed(Error),
}

impl Outcome {
    pub(crate) fn arrived(&self) -> bool {
        matches!(self, Self::Done(_) | Self::Unchanged(_))
    }

    pub fn failure(self) -> Option<Error> {
        if let Self::Failed(error) = self {
            Some(error)
        } else {
            None
        }
    }
}

/// Fails with the first of `outcomes` that is a failure.
pub(crate) fn first_failure(outcomes: Vec<Outcome>) -> Result<()> {
    match outcomes.into_iter().find_map(Outcome::failure) {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// How to hash a part of a file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Algorithm {
    Blake3,
    /// For comparing with a store's checksum.
    Md5,
    /// The digest that would end a transfer of the whole file to a destination that has none of it.
    Transfer,
}

/// Half a BLAKE3 hash, or an MD5.
pub type Digest = [u8; 16];

/// The hash of a part of a file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hashed {
    pub digest: Digest,
    pub certainty: Certainty,
}

/// A file that the source is to send.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub path: RelativePath,
    pub signature: Signature,
    /// If it is shorter than this and open for writing, it is unfinished.
    pub least_size: u64,
    /// The mode to give it if the source keeps none.
    pub usual_mode: u32,
}

/// A file that the destination is about to receive.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wanted {
    pub path: RelativePath,
    pub size: u64,
    pub reuse: Reuse,
    /// The source's version, if the source cannot check blocks. Only a part of that very version is offered.
    pub only_part_of: Option<Stamp>,
}

/// Which file of the destination is worth hashing, for the blocks that it may share with a new one.
#[derive(Clone, Serialize, Deserialize)]
pub enum Reuse {
    Nothing,
    /// The old version, apart from its first `trusted` bytes.
    Old {
        trusted: u64,
    },
    Other(Address, RelativePath),
}

/// The blocks that a destination already has. All but the last are whole.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Signature {
    /// Blocks are this many doublings larger than the smallest.
    pub scale: u8,
    pub length: u64,
    pub blocks: Vec<Digest>,
    /// These first bytes of a log are not hashed. They count as the same if all the later blocks are.
    pub trusted: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    pub path: RelativePath,
    /// The copy stamp of what may be replaced. None allows anything.
    pub replaces: Option<Stamp>,
    pub keep: Keep,
    /// If given, a disk refuses a file with another hash.
    pub hash: Option<Digest>,
}

/// When a destination of results keeps the old version of a file. It never does if that only grew.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    #[default]
    IfLonger,
    /// Also if the new version is open for writing: the old one was a finished save.
    IfLongerOrOpen,
    Always,
    /// The source has kept it, and sends it apart.
    Never,
}

impl Keep {
    /// Whether a version of `old_size` bytes is kept when `new` replaces it.
    pub fn applies(self, old_size: u64, new: &Header) -> bool {
        match self {
            Self::IfLonger => old_size > new.size,
            Self::IfLongerOrOpen => old_size > new.size || new.is_open,
            Self::Always => true,
            Self::Never => false,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Header {
    pub size: u64,
    pub mode: u32,
    pub modified: Timestamp,
    pub sparse: bool,
    pub is_open: bool,
}

/// A file is `Begin`, its content in order, and `End`. `Abandon` may cut it short at any point.
#[derive(Clone, Serialize, Deserialize)]
pub enum Piece<'a> {
    Begin(Header),
    Data(#[serde(serialize_with = "as_bytes")] &'a [u8]),
    /// The block at this offset is the one in the signature.
    Same {
        length: u32,
    },
    Hole {
        length: u64,
    },
    End {
        digest: Digest,
        version: Version,
    },
    Abandon(Outcome),
    /// The bytes that the signature takes on trust.
    Trusted {
        length: u64,
    },
    /// Stands for `Data` that goes from node to node.
    Passed {
        length: u32,
        digest: Digest,
    },
}

impl Piece<'_> {
    /// Returns how many bytes of the file it stands for.
    pub(crate) fn length(&self) -> u64 {
        match *self {
            Self::Data(data) => data.len() as u64,
            Self::Same { length } | Self::Passed { length, .. } => length.into(),
            Self::Hole { length } | Self::Trusted { length } => length,
            Self::Begin(_) | Self::End { .. } | Self::Abandon(_) => 0,
        }
    }

    pub(crate) fn ends_file(&self) -> bool {
        matches!(self, Self::End { .. } | Self::Abandon(_))
    }

    /// Returns what a node needs from the host if it gets the data from a peer.
    pub(crate) fn outline(&self) -> Piece<'static> {
        match *self {
            Self::Data(data) => Piece::Passed {
                length: data.len() as u32,
                digest: blocks::digest(data),
            },
            Self::Begin(header) => Piece::Begin(header),
            Self::Same { length } => Piece::Same { length },
            Self::Hole { length } => Piece::Hole { length },
            Self::End { digest, version } => Piece::End { digest, version },
            Self::Abandon(ref outcome) => Piece::Abandon(outcome.clone()),
            Self::Trusted { length } => Piece::Trusted { length },
            Self::Passed { length, digest } => Piece::Passed { length, digest },
        }
    }
}

pub type Sink<'a> = dyn FnMut(Piece<'_>) -> Result<()> + 'a;

/// The version of a source file that was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub stamp: Stamp,
    pub certainty: Certainty,
}

/// Whether a file can change without changing its stamp. Stored: add cases only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Certainty {
    /// It can: it was written within a tick of the clock, or its copy is in doubt.
    Recent,
    Settled,
    /// It can: it was open for writing, and may be mapped.
    Open,
}

impl Version {
    /// Whether `entry` is sure to have the content that was read.
    pub(crate) fn vouches_for(&self, entry: &Entry) -> bool {
        self.certainty == Certainty::Settled && self.stamp == entry.stamp()
    }
}

impl From<&Entry> for Version {
    fn from(entry: &Entry) -> Self {
        let certainty = if entry.settled {
            Certainty::Settled
        } else {
            Certainty::Recent
        };
        Self {
            stamp: entry.stamp(),
            certainty,
        }
    }
}

/// For `serialize_with`: serde would otherwise write a slice one byte at a time.
pub(crate) fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}
