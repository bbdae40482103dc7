//! The endpoint for a node: it puts each call to the agent, which has a disk endpoint of its own.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Endpoint, Feed, Selection, one_for_each};
use crate::Digest;
use crate::entry::{Entry, Kind, Timestamp};
use crate::error::Result;
use crate::incarnation::Incarnation;
use crate::listing::Survey;
use crate::path::RelativePath;
use crate::wire::channel::Channel;
use crate::wire::message::{
    Algorithm, Finish, Hashed, Manner, MarkerAction, Operation, Order, Outcome, Piece, Signature,
    Sink, Step, Target, Wanted,
};

/// The most paths in a message. With the longest paths, two to a step, it still fits a frame.
pub(crate) const MAX_BATCH: usize = 900;
/// The most bytes of questions that may wait for their answers. A stream's window has room for so many, so
/// the host never waits to write while the agent does.
const MAX_AHEAD: usize = 1 << 20;

/// Its channel has been given a `ChannelKind::Location`.
pub(crate) struct NodeEndpoint {
    channel: Channel,
    /// How many times `begin` was called and not yet answered. Waiting for each would cost a round trip.
    unconfirmed: usize,
}

impl NodeEndpoint {
    pub(crate) fn new(channel: Channel) -> Self {
        Self {
            channel,
            unconfirmed: 0,
        }
    }

    /// Returns the channel, once the next answer on it is to the last question.
    pub(crate) fn confirmed(&mut self) -> Result<&mut Channel> {
        while self.unconfirmed > 0 {
            self.unconfirmed -= 1;
            self.channel.answer::<()>()?;
        }
        Ok(&mut self.channel)
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, operation: &Operation) -> Result<T> {
        self.channel.say(operation)?;
        self.confirmed()?.answer()
    }

    /// Asks about any number of things, in as many messages as that takes.
    fn ask_about_each<Q: Clone + Serialize, T: DeserializeOwned>(
        &mut self,
        questions: &[Q],
        operation: impl Fn(Vec<Q>) -> Operation,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::with_capacity(questions.len());
        let mut batches = questions.chunks(MAX_BATCH).peekable();
        while batches.peek().is_some() {
            let mut counts = Vec::new();
            let mut bytes = 0;
            while let Some(batch) = batches.next_if(|batch| {
                bytes += postcard::experimental::serialized_size(batch).unwrap_or(MAX_AHEAD);
                counts.is_empty() || bytes < MAX_AHEAD
            }) {
                self.channel.say(&operation(batch.to_vec()))?;
                counts.push(batch.len());
            }
            // Every answer is read, even after a failure, or the next question would get one of these.
            let channel = self.confirmed()?;
            let answered: Vec<_> = counts
                .into_iter()
                .map(|count| one_for_each(channel.answer()?, count))
                .collect();
            for batch in answered {
                answers.extend(batch?);
            }
        }
        Ok(answers)
    }

    /// Has the agent write a file from a store, and tells `progress` of the bytes as they come.
    pub(crate) fn fetch(
        &mut self,
        fetch: &Operation,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Outcome, Digest)> {
        self.channel.say(fetch)?;
        while let Some(bytes) = self.confirmed()?.receive()? {
            progress(bytes);
        }
        self.channel.answer()
    }
}

impl Endpoint for NodeEndpoint {
    fn kind(&mut self) -> Result<Option<Kind>> {
        self.ask(&Operation::Kind)
    }

    fn scan(
        &mut self,
        selection: Selection<'_>,
        sink: &mut dyn FnMut(Vec<Entry>) -> Result<()>,
    ) -> Result<Survey> {
        // With too many paths for one message, it lists everything and keeps what was asked for.
        let too_many = selection.paths.filter(|paths| paths.len() > 2 * MAX_BATCH);
        let paths = selection
            .paths
            .filter(|_| too_many.is_none())
            .map(|paths| paths.to_vec());
        self.channel.say(&Operation::Scan {
            paths,
            excludes: selection.excludes.rules(),
        })?;
        while let Some(mut batch) = self.confirmed()?.receive::<Option<Vec<Entry>>>()? {
            if let Some(paths) = too_many {
                batch.retain(|entry| {
                    paths.covers(&entry.path) || paths.leads_to_member(&entry.path)
                });
            }
            sink(batch)?;
        }
        self.channel.answer()
    }

    fn incarnation(&mut self) -> Result<Incarnation> {
        self.ask(&Operation::Incarnation)
    }

    fn reachable(&mut self, links: &[RelativePath]) -> Result<Vec<bool>> {
        self.ask_about_each(links, Operation::Reachable)
    }

    fn moved_since(&mut self, began: Timestamp, folders: &[RelativePath]) -> Result<bool> {
        // There is at least one batch, for the root.
        for start in (0..folders.len().max(1)).step_by(MAX_BATCH) {
            let batch = &folders[start..folders.len().min(start + MAX_BATCH)];
            if self.ask(&Operation::MovedSince(began, batch.to_vec()))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn digests(
        &mut self,
        algorithm: Algorithm,
        ranges: &[(RelativePath, Range<u64>)],
    ) -> Result<Vec<Option<Hashed>>> {
        self.ask_about_each(ranges, |batch| Operation::Digests(algorithm, batch))
    }

    fn writers(&mut self, files: &[RelativePath]) -> Result<Vec<bool>> {
        self.ask_about_each(files, Operation::Writers)
    }

    fn excerpt(&mut self, path: &RelativePath, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.ask(&Operation::Excerpt(path.clone(), range))
    }

    fn marker(
        &mut self,
        folder: Option<&RelativePath>,
        token: u64,
        action: MarkerAction,
    ) -> Result<bool> {
        self.ask(&Operation::Marker {
            folder: folder.cloned(),
            token,
            action,
        })
    }

    fn read(&mut self, single: bool, files: Vec<Order>, sink: &mut Sink<'_>) -> Result<()> {
        let count = files.len();
        self.channel.say(&Operation::Read { single, files })?;
        receive_files(self.confirmed()?, count, sink)
    }

    fn begin(&mut self, session: u64, manner: Manner) -> Result<()> {
        self.unconfirmed += 1;
        self.channel.say(&Operation::Begin { session, manner })
    }

    fn apply(&mut self, steps: &[Step]) -> Result<Vec<Outcome>> {
        self.ask_about_each(steps, Operation::Apply)
    }

    fn signatures(&mut self, wanted: &[Wanted]) -> Result<Vec<Signature>> {
        self.ask(&Operation::Signatures(wanted.to_vec()))
    }

    fn write(&mut self, targets: Vec<Target>, feed: &mut Feed<'_>) -> Result<Vec<Outcome>> {
        let channel = &mut self.channel;
        let mut is_broken = channel.send(&Operation::Write(targets)).is_err();
        if !is_broken {
            let fed =
                feed(&mut |piece| channel.send_piece(&piece).inspect_err(|_| is_broken = true));
            if !is_broken {
                fed?;
            }
        }
        // A node that gives up says why before it closes the channel.
        let _ = channel.flush();
        self.confirmed()?.answer()
    }

    fn finish(&mut self, finish: &Finish) -> Result<Vec<RelativePath>> {
        self.ask(&Operation::Finish(finish.clone()))
    }

    fn wire_bytes(&self) -> u64 {
        self.channel.wire_bytes()
    }
}

/// Hands on the pieces of the next `count` files.
pub(crate) fn receive_files(
    channel: &mut Channel,
    mut count: usize,
    sink: &mut Sink<'_>,
) -> Result<()> {
    while count > 0 {
        let piece: Piece<'_> = channel.receive()?;
        count -= usize::from(piece.ends_file());
        sink(piece)?;
    }
    Ok(())
}
