//! The endpoint for a node: it puts each call to the agent, which has a disk endpoint of its own.

use std::ops::Range;

use serde::de::DeserializeOwned;

use super::{Endpoint, Feed, Selection, one_for_each};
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
const MAX_BATCH: usize = 900;

/// Its channel has been given a `ChannelKind::Location`.
pub(crate) struct NodeEndpoint(pub(crate) Channel);

impl NodeEndpoint {
    fn ask<T: DeserializeOwned>(&mut self, operation: &Operation) -> Result<T> {
        self.0.say(operation)?;
        self.0.answer()
    }

    /// Asks about any number of things, a message at a time.
    fn ask_about_each<Q: Clone, T: DeserializeOwned>(
        &mut self,
        questions: &[Q],
        operation: impl Fn(Vec<Q>) -> Operation,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::with_capacity(questions.len());
        for batch in questions.chunks(MAX_BATCH) {
            answers.extend(one_for_each(
                self.ask(&operation(batch.to_vec()))?,
                batch.len(),
            )?);
        }
        Ok(answers)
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
        self.0.say(&Operation::Scan {
            paths,
            excludes: selection.excludes.globs().to_vec(),
        })?;
        while let Some(mut batch) = self.0.receive::<Option<Vec<Entry>>>()? {
            if let Some(paths) = too_many {
                batch.retain(|entry| {
                    paths.covers(&entry.path) || paths.leads_to_member(&entry.path)
                });
            }
            sink(batch)?;
        }
        self.0.answer()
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
        self.0.say(&Operation::Read { single, files })?;
        receive_files(&mut self.0, count, sink)
    }

    fn begin(&mut self, session: u64, manner: Manner) -> Result<()> {
        self.ask(&Operation::Begin { session, manner })
    }

    fn apply(&mut self, steps: &[Step]) -> Result<Vec<Outcome>> {
        self.ask_about_each(steps, Operation::Apply)
    }

    fn signatures(&mut self, wanted: &[Wanted]) -> Result<Vec<Signature>> {
        self.ask(&Operation::Signatures(wanted.to_vec()))
    }

    fn write(&mut self, targets: Vec<Target>, feed: &mut Feed<'_>) -> Result<Vec<Outcome>> {
        let channel = &mut self.0;
        let mut is_broken = channel.send(&Operation::Write(targets)).is_err();
        if !is_broken {
            let fed = feed(&mut |piece| channel.send(&piece).inspect_err(|_| is_broken = true));
            if !is_broken {
                fed?;
            }
        }
        // A node that gives up says why before it closes the channel.
        let _ = channel.flush();
        channel.answer()
    }

    fn finish(&mut self, finish: &Finish) -> Result<Vec<RelativePath>> {
        self.ask(&Operation::Finish(finish.clone()))
    }

    fn wire_bytes(&self) -> u64 {
        self.0.wire_bytes()
    }
}

/// Hands on the pieces of the next `count` files.
pub(crate) fn receive_files(
    channel: &mut Channel,
    mut count: usize,
    sink: &mut Sink<'_>,
) -> Result<()> {
    while count > 0 {
        let piece = channel.receive()?;
        count -= usize::from(matches!(piece, Piece::End { .. } | Piece::Abandon(_)));
        sink(piece)?;
    }
    Ok(())
}
