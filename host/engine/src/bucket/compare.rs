//! Decides whether a path needs copying. Only a proof of sameness spares it.

use std::fmt::Write;

use md5::{Digest, Md5};
use nodeferry_sync::{Entry, RelativePath};

use super::error::Result;
use super::parts::{PART, cut};
use super::reading::Content;
use super::record::{Delivery, End};
use super::round::Round;
use super::store::Object;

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
        let (holds, verdict) = match (self.file(path), self.survey.objects.get(path)) {
            (Some(file), Some(object)) => (self.is_same(file, object)?, Verdict::Same),
            (Some(file), None) => match pruned_from(End::Bucket) {
                Some(delivery) => (self.is_as_delivered(file, &delivery)?, Verdict::Pruned),
                None => return Ok(Verdict::Differs),
            },
            (None, Some(object)) => {
                (pruned_from(End::Driver).is_some_and(|delivery| is_of(&delivery, object)), Verdict::Pruned)
            }
            (None, None) => return Ok(Verdict::Differs),
        };
        Ok(if holds { verdict } else { Verdict::Differs })
    }

    fn is_same(&self, file: &Entry, object: &Object) -> Result<bool> {
        match self.record.get(&file.path).filter(|delivery| is_of(delivery, object)) {
            _ if file.size() != object.size => Ok(false),
            Some(delivery) => self.is_as_delivered(file, &delivery),
            None => self.matches_e_tag(file, object),
        }
    }

    /// Whether another pass has just copied this very state of the file.
    pub(super) fn is_current(&self, file: &Entry, object: &Object) -> bool {
        let delivery = self.record.get(&file.path);
        delivery.is_some_and(|delivery| is_of(&delivery, object) && delivery.stamp == Some(file.stamp()))
    }

    fn is_as_delivered(&self, file: &Entry, delivery: &Delivery) -> Result<bool> {
        let stamps = [file.stamp(), file.status.copy_stamp()];
        if file.size() != delivery.size {
            return Ok(false);
        } else if !self.pass.options.checksum && delivery.stamp.is_some_and(|stamp| stamps.contains(&stamp)) {
            return Ok(true);
        }
        let Some(content) = self.read(file, |_| {})?.filter(|content| content.hash == delivery.hash) else {
            return Ok(false);
        };
        self.record.change(&file.path, |current| match current {
            Some(current) if current.hash == content.hash => {
                Some(Delivery { stamp: content.stamp, ..current })
            }
            other => other,
        })?;
        Ok(true)
    }

    /// An ETag need not be an MD5, so a mismatch proves nothing. But a match does not happen by chance.
    fn matches_e_tag(&self, file: &Entry, object: &Object) -> Result<bool> {
        let Some(mut e_tag) = ETag::like(object) else { return Ok(false) };
        let Some(content) = self.read(file, |bytes| e_tag.update(bytes))? else { return Ok(false) };
        let same = e_tag.finish() == object.version.as_str();
        if same {
            self.record.set(&file.path, Some(content.delivered_as(object.version.clone())))?;
        }
        Ok(same)
    }

    /// None if the file is gone or changed meanwhile.
    fn read(&self, file: &Entry, inspect: impl FnMut(&[u8])) -> Result<Option<Content>> {
        match self.open(file)? {
            Some(reading) => reading.read_through(inspect),
            None => Ok(None),
        }
    }
}

fn is_of(delivery: &Delivery, object: &Object) -> bool {
    !object.version.as_str().is_empty() && delivery.version == object.version && delivery.size == object.size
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
