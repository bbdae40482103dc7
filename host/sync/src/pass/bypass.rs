//! Moves one file to or from a store without the host carrying it.
//!
//! A node gets no key. It downloads by a request that is good for one version of one object. It uploads in parts, each
//! by a request that is good only for the bytes that it has announced, and only the host can make an object of those.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use super::item::Item;
use super::queue::WORTH_SIGNING;
use super::relay::{Attempt, Carrier, PARTS_AT_ONCE, Shared};
use super::signatures::signatures;
use super::trees::Ends;
use crate::endpoint::{Download, PartUpload, Uploader};
use crate::ledger::book::content_stamp;
use crate::port::Port;
use crate::threads::in_shares;
use crate::wire::message::Operation;
use crate::{
    Algorithm, Certainty, Digest, Error, Header, Order, Outcome, Result, Signature, Stamp, Version,
};

/// The longest tag of a part that a node may report.
const LONGEST_TAG: usize = 256;

impl Shared<'_> {
    pub(super) fn can_bypass(&self, index: usize) -> bool {
        let pass = self.transfer.pass;
        if pass.source.is_store() && pass.destination.is_store() {
            return !self.has_copy_failed.load(Ordering::Relaxed);
        }
        // What a log has gained is little, and the store copies the rest.
        let Item { entry, trusted, .. } = self.transfer.items[index];
        entry.size() >= WORTH_SIGNING
            && trusted == 0
            && self
                .ways
                .store
                .as_ref()
                .is_some_and(|way| way.get().is_some())
    }

    pub(super) fn bypass(
        &self,
        ends: &mut Ends,
        index: usize,
        attempt: &mut Attempt,
    ) -> Result<Vec<Outcome>> {
        let pass = self.transfer.pass;
        let item = &self.transfer.items[index];
        attempt.carrier = if pass.agents().next().is_some() {
            Carrier::Signed
        } else {
            Carrier::Store
        };
        let (outcome, version) = match attempt.carrier {
            Carrier::Store => self.copy(ends, item)?,
            _ if pass.source.is_store() => self.download(ends, item, attempt)?,
            _ => self.upload(ends, item, attempt)?,
        };
        attempt.versions.push(version);
        Ok(vec![outcome])
    }

    fn copy(&self, ends: &mut Ends, item: &Item<'_>) -> Result<Moved> {
        let single = self.transfer.manner.single;
        let Some(object) = ends
            .source
            .bypass()?
            .source_of_copy(single, &item.entry.path)?
        else {
            return Ok((Outcome::Vanished, None));
        };
        let outcome = ends
            .destination
            .bypass()?
            .copy_from(&self.transfer.target(item), &object)?;
        Ok((outcome, Some((item.entry.into(), Stamp::NONE))))
    }

    fn download(&self, ends: &mut Ends, item: &Item<'_>, attempt: &mut Attempt) -> Result<Moved> {
        let transfer = self.transfer;
        let pass = transfer.pass;
        let signature = signatures(pass, ends, [item].into_iter(), transfer.insist)?
            .pop()
            .unwrap_or_default();
        let order = pass.order(transfer.trees, item, signature);
        let signed = ends
            .source
            .bypass()?
            .sign_download(transfer.manner.single, &order)?;
        let Download { header, request } = match signed {
            Ok(download) => download,
            Err(outcome) => return Ok((outcome, None)),
        };
        let fetch = Operation::Fetch {
            target: transfer.target(item),
            order,
            header,
            request,
        };
        let (outcome, digest) = ends.destination.on_node(|node| {
            node.fetch(&fetch, &mut |bytes| {
                let covers = bytes.min(item.entry.size() - attempt.covered);
                attempt.covered += covers;
                attempt.data_bytes += covers;
                pass.progress.done_bytes.add(covers);
            })
        })?;
        let content = content_stamp(&digest, header.mode);
        Ok((
            ends.destination.blame_outcome(outcome),
            Some((item.entry.into(), content)),
        ))
    }

    fn upload(&self, ends: &mut Ends, item: &Item<'_>, attempt: &mut Attempt) -> Result<Moved> {
        let transfer = self.transfer;
        let mut file = NodeFile {
            shared: self,
            port: &mut ends.source,
            order: transfer
                .pass
                .order(transfer.trees, item, Signature::default()),
            version: None,
            covered: AtomicU64::new(0),
            sent: AtomicU64::new(0),
        };
        let outcome = ends
            .destination
            .bypass()?
            .upload_from(&transfer.target(item), &mut file);
        attempt.covered = file.covered.into_inner();
        attempt.data_bytes = file.sent.into_inner();
        Ok((outcome?, file.version.map(|version| (version, Stamp::NONE))))
    }
}

/// What became of a file, and the version and content stamp of what was read.
type Moved = (Outcome, Option<(Version, Stamp)>);

/// A file that its node sends to a store.
struct NodeFile<'a, 's> {
    shared: &'a Shared<'s>,
    port: &'a mut Port,
    order: Order,
    version: Option<Version>,
    covered: AtomicU64,
    sent: AtomicU64,
}

impl Uploader for NodeFile<'_, '_> {
    fn open(&mut self) -> Result<Result<Header, Outcome>> {
        Ok(self.describe()?.and_then(|(header, version)| {
            self.version = Some(version);
            // An upload in parts cannot be empty.
            if header.size == 0 {
                Err(Outcome::Raced)
            } else {
                Ok(header)
            }
        }))
    }

    fn send(&mut self, upload: &dyn PartUpload) -> Result<Result<(), Outcome>> {
        let Some(sent) = self.send_parts(upload)? else {
            return Ok(Err(Outcome::Raced));
        };
        let now = match self.describe()? {
            Ok((_, now)) => now,
            Err(outcome) => return Ok(Err(outcome)),
        };
        let Some(version) = self
            .version
            .as_mut()
            .filter(|read| **read != now || now.certainty != Certainty::Settled)
        else {
            return Ok(Ok(()));
        };
        // It may have been written meanwhile. If it still has the bytes that were sent, they are a true prefix of it.
        if version.stamp == now.stamp && version.certainty != Certainty::Open {
            version.certainty = now.certainty;
        }
        let ranges: Vec<_> = upload
            .parts()
            .iter()
            .map(|part| (self.order.path.clone(), part.clone()))
            .collect();
        let again =
            self.shared
                .transfer
                .pass
                .source
                .digests(Algorithm::Md5, &ranges, &self.shared.stop)?;
        let is_same = sent
            .into_iter()
            .all(|(index, md5)| again[index].is_some_and(|hashed| hashed.digest == md5));
        Ok(if is_same { Ok(()) } else { Err(Outcome::Raced) })
    }
}

impl NodeFile<'_, '_> {
    fn describe(&mut self) -> Result<Result<(Header, Version), Outcome>> {
        let describe = Operation::Describe(self.order.clone());
        match self
            .port
            .on_node(|node| node.ask::<Result<_, Outcome>>(&describe))?
        {
            Err(outcome) if outcome.arrived() => Err(Error::protocol("it vouched for a file")),
            described => Ok(described.map_err(|outcome| self.port.blame_outcome(outcome))),
        }
    }

    /// Returns the index and the MD5 of each part. None if the file changed under them.
    fn send_parts(&self, upload: &dyn PartUpload) -> Result<Option<Vec<(usize, Digest)>>> {
        let Self {
            shared,
            order,
            covered,
            sent,
            ..
        } = self;
        let pass = shared.transfer.pass;
        let parts = upload.parts();
        let next = AtomicUsize::new(0);
        let send = |port: &mut Port, index: usize, range: &Range<u64>| {
            let length = range.end - range.start;
            let hash = |port: &mut Port| {
                let hashed =
                    port.digests(Algorithm::Md5, &[(order.path.clone(), range.clone())])?;
                Ok::<_, Error>(hashed[0].map(|hashed| hashed.digest))
            };
            let Some(md5) = hash(port)? else {
                return Ok(None);
            };
            if let Some(request) = upload.sign(index, md5)? {
                let operation = Operation::Upload {
                    path: order.path.clone(),
                    range: range.clone(),
                    request,
                };
                match port.on_node(|node| node.ask::<String>(&operation)) {
                    Ok(tag) if tag.len() <= LONGEST_TAG => upload.sent(index, md5, tag),
                    Ok(_) => return Err(Error::protocol("a part's tag is too long")),
                    // The store refuses bytes other than those announced.
                    Err(_) if hash(port)? != Some(md5) => return Ok(None),
                    Err(error) => return Err(error),
                }
                sent.fetch_add(length, Ordering::Relaxed);
            }
            covered.fetch_add(length, Ordering::Relaxed);
            pass.progress.done_bytes.add(length);
            Ok(Some((index, md5)))
        };
        let senders = vec![(); PARTS_AT_ONCE.min(parts.len())];
        let results = in_shares(&senders, senders.len(), |_| {
            let mut results = Vec::new();
            // A port is a thread on the node, so it is opened only with a slot.
            while let _slot = shared.parts.take()
                && let index = next.fetch_add(1, Ordering::Relaxed)
                && let Some(range) = parts.get(index)
            {
                let result = pass
                    .source
                    .port(&shared.stop)
                    .and_then(|mut port| send(&mut port, index, range));
                if !matches!(result, Ok(Some(_))) {
                    next.store(parts.len(), Ordering::Relaxed);
                }
                results.push(result?);
            }
            Ok(results)
        })?;
        Ok(results.into_iter().collect())
    }
}
