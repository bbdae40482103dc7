//! One thread's access to a location: the same operations, whether it is here or on a node.
//!
//! This is where a node's answers enter the host, so this is where they are checked.

use std::ops::Range;

use serde::de::DeserializeOwned;

use crate::disk::local_port::LocalPort;
use crate::listing::{MAX_ENTRIES, MAX_NAME_BYTES};
use crate::wire::message::{
    Finish, Hashed, Manner, MarkerAction, Operation, Order, Outcome, Piece, Signature, Sink, Step, Target,
    Wanted,
};
use crate::{
    Cancel, Channel, Entry, Error, Excludes, Incarnation, Kind, Listing, Location, RelativePath, Result,
    Shape, Subtrees,
};

/// The most paths in a message. With the longest paths, two to a step, it still fits a frame.
pub(crate) const MAX_BATCH: usize = 900;

pub(crate) struct Port<'a> {
    location: &'a Location,
    end: End,
    cancel: Cancel,
}

enum End {
    Driver(LocalPort),
    Node(Channel),
}

impl<'a> Port<'a> {
    pub(crate) fn driver(location: &'a Location, local: LocalPort, cancel: &Cancel) -> Self {
        Self { location, end: End::Driver(local), cancel: cancel.clone() }
    }

    /// `channel` has been given its `Request::Location`.
    pub(crate) fn node(location: &'a Location, channel: Channel, cancel: &Cancel) -> Self {
        channel.close_on(cancel);
        Self { location, end: End::Node(channel), cancel: cancel.clone() }
    }

    pub(crate) fn wire_bytes(&self) -> u64 {
        match &self.end {
            End::Driver(_) => 0,
            End::Node(channel) => channel.wire_bytes(),
        }
    }

    /// Names the node in an error. A channel that was closed by cancelling did not break.
    fn blame(&self, error: Error) -> Error {
        match self.location.identity() {
            _ if self.cancel.is_cancelled() => Error::cancelled(),
            Some(node) => error.on_node(&node.name),
            None => error,
        }
    }

    pub(crate) fn blame_outcome(&self, outcome: Outcome) -> Outcome {
        match outcome {
            Outcome::Failed(error) => Outcome::Failed(self.blame(error)),
            other => other,
        }
    }

    fn call<T: DeserializeOwned>(
        &mut self,
        here: impl FnOnce(&mut LocalPort) -> Result<T>,
        operation: impl FnOnce() -> Operation,
    ) -> Result<T> {
        self.cancel.check()?;
        let answer = match &mut self.end {
            End::Driver(local) => here(local),
            End::Node(channel) => channel.say(&operation()).and_then(|()| channel.answer()),
        };
        answer.map_err(|error| self.blame(error))
    }

    fn one_for_each<T>(&self, answers: Vec<T>, questions: usize) -> Result<Vec<T>> {
        if answers.len() == questions {
            Ok(answers)
        } else {
            Err(self.blame(Error::protocol("it miscounted its answers")))
        }
    }

    pub(crate) fn kind(&mut self) -> Result<Option<Kind>> {
        self.call(|local| local.kind(), || Operation::Kind)
    }

    pub(crate) fn incarnation(&mut self) -> Result<Incarnation> {
        self.call(|local| local.incarnation(), || Operation::Incarnation)
    }

    /// Whether each link leads to something, on the machine that it is on.
    pub(crate) fn reachable(&mut self, links: &[RelativePath]) -> Result<Vec<bool>> {
        let mut reachable = Vec::new();
        for batch in links.chunks(MAX_BATCH) {
            let answers =
                self.call(|local| local.reachable(batch), || Operation::Reachable(batch.to_vec()))?;
            reachable.extend(self.one_for_each(answers, batch.len())?);
        }
        Ok(reachable)
    }

    pub(crate) fn scan(&mut self, paths: Option<&Subtrees>, excludes: &Excludes) -> Result<Listing> {
        let (mut entries, mut name_bytes) = (Vec::new(), 0);
        let mut collect = |batch: Vec<Entry>| {
            name_bytes += batch.iter().map(name_bytes_of).sum::<usize>();
            entries.extend(batch);
            if entries.len() > MAX_ENTRIES || name_bytes > MAX_NAME_BYTES {
                return Err(Error::invalid(
                    "the folder has over 10 million entries, or 1 GiB of names; sync it in parts",
                ));
            }
            self.cancel.check()
        };
        let survey = match &mut self.end {
            End::Driver(local) => local.scan(paths, excludes, &mut collect),
            End::Node(channel) => scan_node(channel, paths, excludes, &mut collect),
        };
        let mut survey = survey.map_err(|error| self.blame(error))?;
        survey.failures = survey.failures.into_iter().map(|failure| self.blame(failure)).collect();
        // A later pass would follow such a link, and write wherever the node had pointed it.
        if survey.shape == Shape::Single
            && self.location.address.follow
            && !entries.iter().all(Entry::is_file)
        {
            return Err(self.blame(Error::protocol("it gave a link in place of the path that was asked for")));
        }
        Listing::new(entries, survey, paths, excludes).map_err(|error| self.blame(error))
    }

    /// Whether `listing` may lack something that was moved while it was made. Ask right after the scan.
    pub(crate) fn may_have_missed_a_move(&mut self, listing: &Listing) -> Result<bool> {
        if listing.survey.shifted || listing.survey.shape != Shape::Folder {
            return Ok(listing.survey.shifted);
        }
        let began = listing.survey.began;
        let folders: Vec<_> = listing
            .entries()
            .iter()
            .filter(|entry| entry.is_folder())
            .map(|entry| entry.path.clone())
            .collect();
        // At least one batch, for the root.
        for start in (0..folders.len().max(1)).step_by(MAX_BATCH) {
            let batch = &folders[start..folders.len().min(start + MAX_BATCH)];
            if self.call(
                |local| local.moved_since(began, batch),
                || Operation::MovedSince(began, batch.to_vec()),
            )? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// None for a range that cannot be read.
    pub(crate) fn digests(&mut self, ranges: &[(RelativePath, Range<u64>)]) -> Result<Vec<Option<Hashed>>> {
        let mut digests = Vec::new();
        for batch in ranges.chunks(MAX_BATCH) {
            let answers = self.call(|local| local.digests(batch), || Operation::Digests(batch.to_vec()))?;
            digests.extend(self.one_for_each(answers, batch.len())?);
        }
        Ok(digests)
    }

    pub(crate) fn marker(
        &mut self,
        folder: Option<&RelativePath>,
        token: u64,
        action: MarkerAction,
    ) -> Result<bool> {
        self.call(
            |local| local.marker(folder, token, action),
            || Operation::Marker { folder: folder.cloned(), token, action },
        )
    }

    pub(crate) fn begin(&mut self, session: u64, manner: Manner) -> Result<()> {
        self.call(|local| local.begin(session, manner), || Operation::Begin { session, manner })
    }

    pub(crate) fn apply(&mut self, steps: &[Step]) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::with_capacity(steps.len());
        for batch in steps.chunks(MAX_BATCH) {
            let answers = self.call(|local| local.apply(batch), || Operation::Apply(batch.to_vec()))?;
            outcomes.extend(
                self.one_for_each(answers, batch.len())?
                    .into_iter()
                    .map(|outcome| self.blame_outcome(outcome)),
            );
        }
        Ok(outcomes)
    }

    pub(crate) fn signatures(&mut self, wanted: &[Wanted]) -> Result<Vec<Signature>> {
        let signatures =
            self.call(|local| local.signatures(wanted), || Operation::Signatures(wanted.to_vec()))?;
        self.one_for_each(signatures, wanted.len())
    }

    /// An error of the sink's comes back as it is.
    pub(crate) fn read(&mut self, single: bool, files: Vec<Order>, sink: &mut Sink<'_>) -> Result<()> {
        let mut refused = false;
        let mut sink = |piece: Piece<'_>| sink(piece).inspect_err(|_| refused = true);
        let count = files.len();
        let read = match &mut self.end {
            End::Driver(local) => local.read(single, &files, &mut sink),
            End::Node(channel) => channel
                .say(&Operation::Read { single, files })
                .and_then(|()| Piece::receive_files(channel, count, &mut sink)),
        };
        read.map_err(|error| if refused { error } else { self.blame(error) })
    }

    /// `feed` gives the sink the pieces of each target in turn. An error of its own comes back as it is.
    pub(crate) fn write(
        &mut self,
        targets: Vec<Target>,
        feed: impl FnOnce(&mut Sink<'_>) -> Result<()>,
    ) -> Result<Vec<Outcome>> {
        let count = targets.len();
        let outcomes = match &mut self.end {
            End::Driver(local) => local.write(&targets, feed)?,
            End::Node(channel) => {
                let mut broken = false;
                let fed = channel
                    .send(&Operation::Write(targets))
                    .and_then(|()| feed(&mut |piece| channel.send(&piece).inspect_err(|_| broken = true)));
                if !broken {
                    fed?;
                }
                // A node that gives up says why before it closes the channel.
                let _ = channel.flush();
                let answer = channel.answer();
                answer.map_err(|error| self.blame(error))?
            }
        };
        self.one_for_each(outcomes, count)
    }

    /// Returns when all that was written here is on stable storage.
    pub(crate) fn make_durable(&mut self) -> Result<()> {
        self.begin(crate::random_id()?, Manner::default())?;
        self.finish(&Finish { durable: true, ..Finish::default() }).map(drop)
    }

    /// Returns the paths whose old versions were kept.
    pub(crate) fn finish(&mut self, finish: &Finish) -> Result<Vec<RelativePath>> {
        self.call(|local| local.finish(finish), || Operation::Finish(finish.clone()))
    }
}

fn name_bytes_of(entry: &Entry) -> usize {
    entry.path.as_bytes().len() + if let Kind::Link(target) = &entry.kind { target.len() } else { 0 }
}

fn scan_node(
    channel: &mut Channel,
    paths: Option<&Subtrees>,
    excludes: &Excludes,
    collect: &mut dyn FnMut(Vec<Entry>) -> Result<()>,
) -> Result<crate::Survey> {
    // Too many paths for one message: list everything, and keep what was asked for.
    let fits = paths.is_none_or(|paths| paths.len() <= 2 * MAX_BATCH);
    let asked = paths.filter(|_| fits).map(|paths| paths.to_vec());
    channel.say(&Operation::Scan { paths: asked, excludes: excludes.globs().to_vec() })?;
    while let Some(mut batch) = channel.receive::<Option<Vec<Entry>>>()? {
        if let Some(paths) = paths.filter(|_| !fits) {
            batch.retain(|entry| paths.covers(&entry.path) || paths.leads_to_member(&entry.path));
        }
        collect(batch)?;
    }
    channel.answer()
}
