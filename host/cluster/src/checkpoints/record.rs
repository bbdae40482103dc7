//! The record of a checkpoint, which its destination keeps as `.nodeferry/checkpoints/PATH`.

use std::time::SystemTime;

use nodeferry_base::state::Record;
use nodeferry_runtime::policy::JobPath;
use nodeferry_sync::{Digest, Entry, RelativePath};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A bucket may be several saves behind the driver, and each must still be found in the record.
const MOST_SAVES: usize = 8;

/// The saves that one name has had, newest first. A record is written before its save appears, so the one
/// that is there now may be any of them.
#[derive(Default, Serialize, Deserialize)]
pub struct Saves {
    pub saves: Vec<Save>,
}

impl Record for Saves {
    const VERSION: u32 = 1;
}

impl Saves {
    pub fn add(&mut self, save: Save) {
        self.saves.insert(0, save);
        self.saves.truncate(MOST_SAVES);
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "CheckpointState")]
pub enum State {
    /// It only stood still, as a save that crashed does too, or fewer nodes wrote it than the one before.
    Unproven,
    Whole,
}

impl std::fmt::Display for State {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::Unproven => "unproven",
            Self::Whole => "whole",
        })
    }
}

/// One commit. It names no folder above the checkpoint, so it holds wherever that is copied to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Save {
    /// Among the checkpoints of its folder.
    pub series: String,
    pub step: Vec<u64>,
    pub state: State,
    /// In milliseconds since the Unix epoch, as each file's time is.
    pub committed: u64,
    pub nodes: Vec<String>,
    pub files: Vec<SavedFile>,
    /// The names of checkpoints beside it.
    pub refers_to: Vec<String>,
    pub is_pointer: bool,
    /// The policy's own.
    pub note: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedFile {
    /// Inside the checkpoint, and written as the contract writes a path. It is empty if the file is the checkpoint.
    pub path: String,
    pub size: u64,
    pub modified: u64,
    /// The first 16 bytes of the hash, in hex. None for a link.
    pub blake3: Option<String>,
}

impl Save {
    pub fn bytes(&self) -> u64 {
        self.files
            .iter()
            .fold(0, |sum, file| sum.saturating_add(file.size))
    }

    pub fn committed_at(&self) -> SystemTime {
        // Later dates cannot be printed.
        SystemTime::UNIX_EPOCH
            + std::time::Duration::from_millis(self.committed.min(253_402_300_799_000))
    }

    pub fn is_single(&self) -> bool {
        matches!(&self.files[..], [only] if only.path.is_empty())
    }
}

impl SavedFile {
    pub fn new(checkpoint: &RelativePath, entry: &Entry, hash: Option<Digest>) -> Self {
        let inside = entry
            .path
            .as_bytes()
            .get(checkpoint.as_bytes().len() + 1..)
            .unwrap_or_default();
        Self {
            path: JobPath::from_bytes(inside)
                .map(|path| path.encode())
                .unwrap_or_default(),
            size: entry.size(),
            modified: entry.status.modified.as_millis(),
            blake3: hash.map(|hash| format!("{:032x}", u128::from_be_bytes(hash))),
        }
    }

    /// None if the record is damaged.
    pub fn within(&self, checkpoint: &RelativePath) -> Option<RelativePath> {
        if self.path.is_empty() {
            return Some(checkpoint.clone());
        }
        checkpoint
            .join(self.path.parse::<JobPath>().ok()?.as_bytes())
            .ok()
    }

    pub fn hash(&self) -> Option<Digest> {
        u128::from_str_radix(self.blake3.as_deref()?, 16)
            .ok()
            .map(u128::to_be_bytes)
    }

    /// Whether `entry` may be this file, as far as a listing tells.
    pub fn fits(&self, entry: &Entry) -> bool {
        !entry.is_folder() && entry.is_file() == self.blake3.is_some() && entry.size() == self.size
    }

    pub fn has_time_of(&self, entry: &Entry) -> bool {
        entry.status.modified.as_millis() == self.modified
    }
}
