//! One line of a plan: a path, and what is to be done with it.

use crate::wire::message::{Keep, Version};
use crate::{Entry, Kind, RelativePath};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict<'a> {
    /// It differs, or is missing.
    Copy,
    /// Only its content can tell whether it differs.
    Compare,
    /// It is a second name for this file.
    Twin(&'a RelativePath),
    /// The folder is there, and needs its mode and time.
    Seal,
    /// It is only at the destination, which is the item's entry.
    Remove,
    /// The source's record of it has no more use.
    Forget,
    /// A living node owns the path. If the content is the same, it is shared; if not, diverted.
    Contest,
    Share,
    Divert,
    /// A living node is about to write the path.
    Wait,
}

pub(super) struct Item<'a> {
    pub(super) entry: &'a Entry,
    pub(super) existing: Option<&'a Entry>,
    pub(super) verdict: Verdict<'a>,
    /// Whose version is at the destination, if it must be kept when this item overwrites it.
    pub(super) displaced: Option<Displaced>,
    /// For a file that replaces this source's own earlier one. The destination decides, since only it
    /// sees the sizes as they are at that moment.
    pub(super) keep: Keep,
    /// What to record of the source, if no transfer tells better.
    pub(super) version: Version,
    /// Whether it commits its group, and so is written last.
    pub(super) is_marker: bool,
    /// Whether it is left from an earlier save of a checkpoint, and goes as the new one is committed.
    pub(super) is_superseded: bool,
    /// How much of a log's copy is not to be compared with the source.
    pub(super) trusted: u64,
    /// A file of the destination that may share blocks with it.
    pub(super) like: Option<RelativePath>,
}

pub(super) enum Displaced {
    Node(Box<str>),
    Unknown,
    /// The source's own earlier version, which a link or a folder is about to replace.
    Earlier,
}

impl<'a> Item<'a> {
    pub(super) fn new(entry: &'a Entry, existing: Option<&'a Entry>, verdict: Verdict<'a>) -> Self {
        Self {
            entry,
            existing,
            verdict,
            displaced: None,
            keep: Keep::default(),
            version: entry.into(),
            is_marker: false,
            is_superseded: false,
            trusted: 0,
            like: None,
        }
    }

    pub(super) fn superseded(copy: &'a Entry) -> Self {
        Self {
            is_superseded: true,
            ..Self::new(copy, Some(copy), Verdict::Remove)
        }
    }

    /// What is at the destination now, and will be kept nowhere once this is written.
    pub(super) fn replaced(&self) -> Option<&Entry> {
        self.existing.filter(|_| self.displaced.is_none())
    }

    pub(super) fn writes(&self) -> bool {
        matches!(
            self.verdict,
            Verdict::Copy | Verdict::Compare | Verdict::Twin(_)
        )
    }

    /// A folder's record says that the source has a part in it, and goes only with that part.
    pub(super) fn follows_deletion(&self) -> bool {
        (self.verdict == Verdict::Remove && !self.is_superseded)
            || (self.verdict == Verdict::Forget && self.entry.is_folder())
    }

    pub(super) fn carries_data(&self) -> bool {
        self.entry.is_file() && matches!(self.verdict, Verdict::Copy | Verdict::Compare)
    }

    /// Whether its group is incomplete until it has been delivered.
    pub(super) fn needs_delivery(&self) -> bool {
        match self.entry.kind {
            _ if self.verdict == Verdict::Wait => true,
            Kind::File => self.writes(),
            Kind::Link(_) => self.verdict == Verdict::Copy,
            Kind::Folder => false,
        }
    }
}
