//! What a pass needs of each of its ends: a disk, a node or a bucket.
//!
//! An endpoint decides nothing. It lists, reads, writes and removes as it is told, and says in its
//! [`Abilities`] what it cannot do. The one planner in [`crate::pass`] does the rest.

mod bypass;
pub(crate) mod node;

use std::ops::Range;
use std::path::Path;

pub use self::bypass::{
    Bypass, Download, PartUpload, SignedRequest, StoreAddress, StoredObject, Uploader,
};
use crate::cancel::Cancel;
use crate::entry::{Entry, Kind, Timestamp};
use crate::error::{Error, Result};
use crate::exclude::Excludes;
use crate::incarnation::Incarnation;
use crate::listing::{Shape, Survey};
use crate::path::{RelativePath, Subtrees};
use crate::throttle::Throttle;
use crate::wire::message::{
    Algorithm, Digest, Finish, Hashed, Manner, MarkerAction, Order, Outcome, Signature, Sink, Step,
    Target, Wanted,
};

/// What one kind of endpoint can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// It can build a folder out of sight and show it by one rename. Without that, a folder is
    /// committed by writing its marker last.
    pub rename: bool,
    /// It can hash and reuse the blocks of a file. Without that, files are compared whole before the
    /// transfer, and sent whole.
    pub blocks: bool,
    pub hard_links: bool,
    /// A folder is a thing of its own. Without that, most folders are only implied by what is in them.
    pub folders: bool,
    /// How many files to move at once, if each one costs a round trip. None if they travel in batches.
    pub files_at_once: Option<usize>,
}

impl Abilities {
    pub const DISK: Self = Self {
        rename: true,
        blocks: true,
        hard_links: true,
        folders: true,
        files_at_once: None,
    };
}

/// What to list.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    /// These, all that is in them, and the folders above them. None is everything.
    pub paths: Option<&'a Subtrees>,
    pub excludes: &'a Excludes,
    /// The shape of the source, if this is a destination in a store. One name in a store can stand for
    /// both a file and a folder.
    pub expected: Option<Shape>,
}

/// A store's own checksum of a file: the MD5 of all of it, or the MD5 of its parts' MD5s.
#[derive(PartialEq, Eq)]
pub enum Checksum {
    Whole(Digest),
    OfParts(Vec<Range<u64>>, Digest),
}

/// Gives a sink the pieces of some files, one file after another.
pub type Feed<'a> = dyn FnMut(&mut Sink<'_>) -> Result<()> + 'a;

/// One thread's way to a location. Every call blocks.
///
/// A call that takes a list gives one answer for each item, in order. A fault of one path is an
/// [`Outcome`], and an error ends the pass.
pub trait Endpoint: Send {
    /// Returns what is at the location itself.
    fn kind(&mut self) -> Result<Option<Kind>>;

    /// Gives `sink` the selected entries, in any order.
    fn scan(
        &mut self,
        selection: Selection<'_>,
        sink: &mut dyn FnMut(Vec<Entry>) -> Result<()>,
    ) -> Result<Survey>;

    /// Completes entries whose mode, time or target a listing leaves out. None for one that has gone.
    fn inspect(&mut self, entries: &[Entry]) -> Result<Vec<Option<Entry>>> {
        Ok(entries.iter().cloned().map(Some).collect())
    }

    fn incarnation(&mut self) -> Result<Incarnation> {
        Ok(Incarnation::default())
    }

    /// Returns whether each link leads to something at this end.
    fn reachable(&mut self, links: &[RelativePath]) -> Result<Vec<bool>>;

    /// Returns whether anything was moved into the root or one of these folders since `began`.
    fn moved_since(&mut self, _began: Timestamp, _folders: &[RelativePath]) -> Result<bool> {
        Ok(false)
    }

    /// Hashes parts of files. None for a part that cannot be read, or only at the cost of a transfer.
    fn digests(
        &mut self,
        _algorithm: Algorithm,
        ranges: &[(RelativePath, Range<u64>)],
    ) -> Result<Vec<Option<Hashed>>> {
        Ok(vec![None; ranges.len()])
    }

    /// Returns whether each file is open for writing.
    fn writers(&mut self, files: &[RelativePath]) -> Result<Vec<bool>> {
        Ok(vec![false; files.len()])
    }

    /// Returns what a file has within `range`. None if there is no such file. A store must have listed it.
    fn excerpt(&mut self, path: &RelativePath, range: Range<u64>) -> Result<Option<Vec<u8>>>;

    /// Returns the checksum that a store keeps of a listed file, if it has one of a known form.
    fn checksum(&mut self, _path: &RelativePath) -> Option<Checksum> {
        None
    }

    /// Makes, finds or removes a file with a random name, and returns whether that succeeded.
    fn marker(
        &mut self,
        _folder: Option<&RelativePath>,
        _token: u64,
        _action: MarkerAction,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Gives `sink` one version of each file, or abandons it. `single` is what the scan found.
    fn read(&mut self, single: bool, files: Vec<Order>, sink: &mut Sink<'_>) -> Result<()>;

    /// Makes the location a destination. Endpoints that give the same session share it. Its failure may show only in
    /// the next call.
    fn begin(&mut self, session: u64, manner: Manner) -> Result<()>;

    /// Takes the steps in order. A removal happens only if the path still has the expected version.
    fn apply(&mut self, steps: &[Step]) -> Result<Vec<Outcome>>;

    /// Returns what the destination already has of each file, for the `write` that follows.
    fn signatures(&mut self, wanted: &[Wanted]) -> Result<Vec<Signature>> {
        Ok(wanted
            .iter()
            .map(|wanted| Signature::empty_for(wanted.size))
            .collect())
    }

    /// Stages each file that `feed` gives, and commits it once all of it has come. It need not call
    /// `feed` if it knows already that it will take none of them.
    fn write(&mut self, targets: Vec<Target>, feed: &mut Feed<'_>) -> Result<Vec<Outcome>>;

    /// Ends the session. Returns the paths whose old versions were kept.
    fn finish(&mut self, finish: &Finish) -> Result<Vec<RelativePath>>;

    /// Returns a store's ways to move a file that spare the host its bytes.
    fn bypass(&mut self) -> Option<&mut dyn Bypass> {
        None
    }

    /// Offers a limit on bandwidth. True if the endpoint holds its own requests to it.
    fn pace(&mut self, _throttle: &Throttle) -> bool {
        false
    }

    /// Returns what it has sent and received so far.
    fn wire_bytes(&self) -> u64 {
        0
    }
}

/// A place that is no file system, such as a bucket. Its paths are keys.
///
/// Endpoints that one store opens share what they have listed, since a key must be listed to be read.
pub trait Store: Send + Sync {
    fn abilities(&self) -> Abilities;

    /// What a user writes before a key, such as `s3://results/`.
    fn prefix(&self) -> String;

    /// Tells it from every other store, even one of the same name on another server.
    fn identity(&self) -> String;

    /// Returns where signed requests go.
    fn address(&self, cancel: &Cancel) -> Result<StoreAddress>;

    fn open(&self, key: &Path, cancel: &Cancel) -> Result<Box<dyn Endpoint>>;
}

/// Refuses a node's answer that is not one for each question.
pub(crate) fn one_for_each<T>(answers: Vec<T>, questions: usize) -> Result<Vec<T>> {
    if answers.len() == questions {
        Ok(answers)
    } else {
        Err(Error::protocol("it miscounted its answers"))
    }
}
