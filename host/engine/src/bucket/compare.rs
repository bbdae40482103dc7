//! Decides whether a path needs copying. Only a proof of sameness spares it.

use std::fmt::Write;

use md5::{Digest, Md5};
use nodeferry_sync::{Entry, RelativePath};

use super::Direction;
use super::delivery::{Author, Delivery, End};
use super::download::default_mode;
use super::error::Result;
use super::layout::Form;
use super::parts::{PART, cut};
use super::reading::{Content, inline_content};
use super::round::Round;
use super::store::Object;
use super::survey::Stored;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Same,
    /// One end lacks it on purpose, and it has not changed at the other since.
    Pruned,
    Differs,
}

impl Round<'_> {
    pub(super) fn compare(&self, path: &RelativePath) -> Result<Verdict> {
        let pruned_from = |end| self.record.get(path).filter(|delivery| delivery.pruned == Some(end));
        let (holds, verdict) = match (self.survey.driver.get(path), self.survey.objects.get(path)) {
            (Some(entry), Some(stored)) => (self.is_same(entry, stored)?, Verdict::Same),
            (Some(entry), None) => match pruned_from(End::Bucket) {
                Some(delivery) => (self.is_as_delivered(entry, &delivery)?, Verdict::Pruned),
                None => return Ok(Verdict::Differs),
            },
            (None, Some(stored)) => {
                (pruned_from(End::Driver).is_some_and(|delivery| delivery.is_of(stored)), Verdict::Pruned)
            }
            (None, None) => return Ok(Verdict::Differs),
        };
        Ok(if holds { verdict } else { Verdict::Differs })
    }

    fn is_same(&self, entry: &Entry, stored: &Stored) -> Result<bool> {
        if (Form::of(entry), object_size(entry)) != (stored.form, stored.object.size) {
            return Ok(false);
        }
        let Some(delivery) = self.record.get(&entry.path).filter(|delivery| delivery.is_of(stored)) else {
            return self.adopt(entry, stored);
        };
        let may_have_new_mode = match self.pass.direction {
            Direction::Upload => delivery.mode.is_some_and(|mode| mode != entry.status.mode),
            Direction::Download => delivery.written_at.is_some_and(|time| time != stored.object.written_at()),
        };
        if may_have_new_mode || !self.is_as_delivered(entry, &delivery)? {
            return Ok(false);
        }
        if delivery.author == Author::Unconfirmed {
            let author = Author::Us(self.pass.destination());
            let mode = Some(entry.status.mode);
            self.record.change(&entry.path, |current| Some(Delivery { author, mode, ..current? }))?;
        }
        Ok(true)
    }

    /// Whether another pass has just copied this very state of the file.
    pub(super) fn is_current(&self, file: &Entry, stored: &Stored) -> bool {
        let delivery = self.record.get(&file.path);
        delivery.is_some_and(|delivery| delivery.is_of(stored) && delivery.stamp == Some(file.stamp()))
    }

    /// Whether the driver's `entry` has the content that was copied.
    pub(super) fn is_as_delivered(&self, entry: &Entry, delivery: &Delivery) -> Result<bool> {
        if (Form::of(entry), object_size(entry)) != (delivery.form, delivery.size) {
            return Ok(false);
        }
        let stamps = [entry.stamp(), entry.status.copy_stamp()];
        let has_stamp = delivery.stamp.is_some_and(|stamp| stamps.contains(&stamp));
        // An upload goes by the stamp even then: what a power cut left must not replace the object.
        let mount = self.survey.driver.survey.mount;
        let may_have_lost_power = delivery.cached_in.is_some_and(|then| then != mount);
        let is_suspect = self.pass.direction == Direction::Download && may_have_lost_power;
        if has_stamp && !is_suspect && !self.pass.options.checksum {
            return Ok(true);
        }
        let Some(content) = self.read(entry, |_| {})?.filter(|content| content.hash == delivery.hash) else {
            return Ok(false);
        };
        let is_on_disk = has_stamp && delivery.cached_in != Some(mount);
        let cached_in = (!is_on_disk).then_some(mount);
        self.record.change(&entry.path, |current| match current {
            Some(current) if current.hash == content.hash => Some(Delivery {
                stamp: content.stamp,
                cached_in,
                folder: self.survey.driver.survey.incarnation.folder,
                ..current
            }),
            other => other,
        })?;
        Ok(true)
    }

    /// Records an object that the record does not know, if its ETag shows that it has the same content.
    /// An ETag need not be an MD5, so a mismatch proves nothing. But a match does not happen by chance.
    fn adopt(&self, entry: &Entry, stored: &Stored) -> Result<bool> {
        let Some(mut e_tag) = ETag::like(&stored.object) else { return Ok(false) };
        let Some(content) = self.read(entry, |bytes| e_tag.update(bytes))? else { return Ok(false) };
        if e_tag.finish() != stored.object.version.as_str() {
            return Ok(false);
        }
        let mut delivery = self.delivery(content, stored.form, stored.object.version.clone(), Author::Other);
        if self.pass.direction == Direction::Download {
            delivery.written_at = Some(stored.object.written_at());
        } else if self.pass.removes_only_its_own() || entry.status.mode != default_mode(stored.form) {
            let Some(found) = self.workers.wait(self.store.head(&stored.key))? else { return Ok(false) };
            if found.metadata.mode.is_some_and(|mode| mode != entry.status.mode) {
                return Ok(false);
            }
            // A process that was killed has not recorded its last uploads.
            if found.metadata.writer.is_some() && found.metadata.writer == self.record.writer() {
                delivery.author = Author::Us(End::Bucket);
            }
        }
        // Another pass may have recorded its own upload of it meanwhile.
        self.record.change(&entry.path, |current| {
            current.filter(|current| current.is_of(stored)).or(Some(delivery))
        })?;
        Ok(true)
    }

    /// None if the file is gone or changed meanwhile.
    fn read(&self, entry: &Entry, mut inspect: impl FnMut(&[u8])) -> Result<Option<Content>> {
        if let Some(bytes) = inline_content(entry) {
            inspect(bytes);
            return Ok(Some(Content::inline(entry, bytes)));
        }
        match self.open(entry)? {
            Some(reading) => reading.read_through(inspect),
            None => Ok(None),
        }
    }
}

fn object_size(entry: &Entry) -> u64 {
    inline_content(entry).map_or(entry.size(), |bytes| bytes.len() as u64)
}

/// Works out the ETag that S3 gives an unencrypted object: its MD5, or the MD5 of its parts' MD5s.
struct ETag {
    /// None for an object that was sent whole.
    part_size: Option<u64>,
    filled: u64,
    current: Md5,
    parts: Vec<u8>,
}

impl ETag {
    /// None if the object's ETag has no form that could match.
    fn like(object: &Object) -> Option<Self> {
        let e_tag = object.version.as_str();
        let (digest, part_size) = match e_tag.split_once('-') {
            None => (e_tag, None),
            Some((digest, count)) if count.parse() == Ok(cut(object.size).len()) => {
                (digest, Some(cut(object.size).next().map_or(PART, |first| first.end)))
            }
            Some(_) => return None,
        };
        (digest.len() == 32).then(|| Self { part_size, filled: 0, current: Md5::new(), parts: Vec::new() })
    }

    fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = self.part_size.unwrap_or(u64::MAX) - self.filled;
            let (now, later) = bytes.split_at(room.min(bytes.len() as u64) as usize);
            self.current.update(now);
            self.filled += now.len() as u64;
            if Some(self.filled) == self.part_size {
                self.end_part();
            }
            bytes = later;
        }
    }

    fn end_part(&mut self) {
        self.parts.extend(self.current.finalize_reset());
        self.filled = 0;
    }

    fn finish(mut self) -> String {
        if self.part_size.is_none() {
            return hex(&self.current.finalize());
        }
        if self.filled > 0 {
            self.end_part();
        }
        format!("{}-{}", hex(&Md5::digest(&self.parts)), self.parts.len() / 16)
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
