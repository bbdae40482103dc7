//! What a scan learns about one path.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use crate::RelativePath;

/// The permission bits that are copied: all but setuid and setgid.
pub(crate) const MODE_BITS: u32 = 0o1777;

const NANOSECONDS: u32 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
// Without padding, since a listing has two for each entry.
#[repr(Rust, packed(4))]
pub struct Timestamp {
    /// Since the Unix epoch.
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// Zero for a time before the epoch.
    pub fn as_millis(self) -> u64 {
        u64::try_from(self.as_nanos().max(0) / 1_000_000).unwrap_or(u64::MAX)
    }

    pub(crate) fn earlier_by(self, time: Duration) -> Self {
        let nanos = self.as_nanos() - time.as_nanos().cast_signed();
        let second = i128::from(NANOSECONDS);
        Self {
            seconds: nanos.div_euclid(second) as i64,
            nanoseconds: nanos.rem_euclid(second) as u32,
        }
    }

    fn as_nanos(self) -> i128 {
        i128::from(self.seconds) * i128::from(NANOSECONDS) + i128::from(self.nanoseconds)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(UNIX_EPOCH).unwrap_or(Duration::ZERO);
        Self {
            seconds: since.as_secs().cast_signed(),
            nanoseconds: since.subsec_nanos(),
        }
    }
}

/// Stands for one version of a file, and is compared only for equality: clocks may disagree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp(#[serde(with = "postcard::fixint::le")] pub u64);

impl Stamp {
    /// Matches no file.
    pub const NONE: Self = Self(0);

    pub fn of(bytes: &[u8]) -> Self {
        bytes
            .iter()
            .fold(Self::NONE, |stamp, &byte| stamp.with(byte.into()))
    }

    /// Ledgers store the result, so this must never change.
    pub(crate) fn with(self, word: u64) -> Self {
        let mixed = (self.0 ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(mixed ^ (mixed >> 31))
    }

    fn with_time(self, time: Timestamp) -> Self {
        self.with(time.seconds.cast_unsigned())
            .with(time.nanoseconds.into())
    }
}

/// The parts of `stat` that sync uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub mode: u32,
    pub size: u64,
    pub modified: Timestamp,
    pub(crate) changed: Timestamp,
    pub(crate) inode: u64,
    /// Equal for hard links to one file. None if it has only one name.
    pub(crate) twin: Option<NonZeroU64>,
    #[serde(skip)]
    pub(crate) medium: Medium,
}

/// What an entry is kept in, which decides how much of its status is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Medium {
    #[default]
    Disk,
    /// An object as a listing shows it: with no mode, and with the time of its upload.
    Object,
    /// An object whose own mode and time have been read.
    DescribedObject,
    /// A folder that only the objects in it stand for.
    Implied,
}

impl Status {
    /// For something that is not on a disk.
    pub fn new(mode: u32, size: u64, modified: Timestamp) -> Self {
        Self {
            mode,
            size,
            modified,
            ..Self::default()
        }
    }

    /// For an object in a store. `version` changes with its content, and `mode` is only a guess.
    pub fn of_object(mode: u32, size: u64, version: Stamp, written: Timestamp) -> Self {
        Self {
            changed: written,
            inode: version.0,
            medium: Medium::Object,
            ..Self::new(mode, size, written)
        }
    }

    /// For a folder in a store that has no object of its own.
    pub fn of_implied_folder(mode: u32) -> Self {
        Self {
            mode,
            medium: Medium::Implied,
            ..Self::default()
        }
    }

    /// Adds the mode and time that an object carries. Its stamps stay the same.
    #[must_use]
    pub fn described(self, mode: u32, modified: Timestamp) -> Self {
        Self {
            mode,
            modified,
            medium: Medium::DescribedObject,
            ..self
        }
    }

    /// Whether the mode and the time are the entry's own.
    pub(crate) fn has_metadata(&self) -> bool {
        matches!(self.medium, Medium::Disk | Medium::DescribedObject)
    }

    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::from(&rustix::fs::fstat(file)?))
    }

    /// Changes whenever the file does, even if its modification time is put back.
    pub fn stamp(&self) -> Stamp {
        self.copy_stamp().with_time(self.changed)
    }

    /// For a file that nodeferry wrote: this one survives being renamed into place.
    pub fn copy_stamp(&self) -> Stamp {
        let content = Stamp::NONE.with(self.size).with(self.inode);
        match self.medium {
            Medium::Disk => content.with(self.mode.into()).with_time(self.modified),
            // The answer to an upload tells no more than this.
            Medium::Object | Medium::DescribedObject | Medium::Implied => content,
        }
    }

    /// Whether any write after `now` is sure to change the stamp. Within one tick of the file
    /// system's clock it is not, and a long `write` goes on after it has set the time.
    pub fn is_settled(&self, now: Timestamp) -> bool {
        let seconds = if self.changed.nanoseconds == 0 { 3 } else { 1 };
        now.as_nanos() - self.changed.as_nanos() > i128::from(NANOSECONDS) * seconds
    }
}

impl From<&Stat> for Status {
    #[allow(
        clippy::unnecessary_cast,
        reason = "the fields' types differ between platforms"
    )]
    fn from(stat: &Stat) -> Self {
        let identity = Stamp::NONE
            .with(stat.st_dev as u64)
            .with(stat.st_ino as u64);
        Self {
            mode: stat.st_mode as u32 & MODE_BITS,
            size: stat.st_size as u64,
            modified: Timestamp {
                seconds: stat.st_mtime as i64,
                nanoseconds: stat.st_mtime_nsec as u32,
            },
            changed: Timestamp {
                seconds: stat.st_ctime as i64,
                nanoseconds: stat.st_ctime_nsec as u32,
            },
            inode: stat.st_ino as u64,
            twin: NonZeroU64::new(identity.0).filter(|_| stat.st_nlink > 1),
            medium: Medium::Disk,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Folder,
    /// A symbolic link, with its target.
    Link(LinkTarget),
}

/// Where a symbolic link leads. It takes one word, which every entry has to make room for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkTarget(Box<Box<[u8]>>);

impl LinkTarget {
    pub fn new(bytes: impl Into<Box<[u8]>>) -> Self {
        Self(Box::new(bytes.into()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub path: RelativePath,
    pub kind: Kind,
    pub status: Status,
    /// Whether the stamp can be trusted to change with the content. If not, compare by hash.
    pub settled: bool,
}

impl Entry {
    pub fn stamp(&self) -> Stamp {
        self.status.stamp()
    }

    pub fn is_file(&self) -> bool {
        self.kind == Kind::File
    }

    pub fn is_folder(&self) -> bool {
        self.kind == Kind::Folder
    }

    /// Returns where it leads, if it is a link.
    pub fn target(&self) -> Option<&[u8]> {
        match &self.kind {
            Kind::Link(target) => Some(target.as_bytes()),
            Kind::File | Kind::Folder => None,
        }
    }

    /// The bytes of content: zero for all but files.
    pub fn size(&self) -> u64 {
        if self.is_file() { self.status.size } else { 0 }
    }
}
