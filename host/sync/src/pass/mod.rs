//! One pass: makes a destination hold what a source holds.
//!
//! The host does all the deciding. A round scans both ends ([`trees`]), plans ([`plan`], [`layout`])
//! and acts ([`round`], [`transfer`]). Whatever changed under its hands gets another round, and so
//! does whatever was [`moved`]. A job's deletions are a step of their own ([`delete`]).

mod aside;
mod delete;
mod layout;
mod moved;
mod options;
mod plan;
mod preview;
mod prune;
mod queue;
mod relay;
mod round;
mod route;
mod signatures;
mod transfer;
mod trees;

use std::time::{Duration, Instant};

use self::moved::Sighting;
pub use self::options::{Options, Purpose, Route, Scope};
use self::plan::{Item, Plan, Planner, Verdict};
use self::preview::settle_by_content;
use self::round::Round;
use self::trees::{Ends, Trees};
use crate::ledger::book::{Book, Record, Role, SourceId};
use crate::wire::message::{Finish, Manner};
use crate::{
    Cancel, Entry, Error, ErrorKind, Ledger, Links, Listing, Location, NodeIdentity, PRIVATE_FOLDER,
    Progress, REPLACED_FOLDER, RelativePath, Result, Room, Shape, Space, Stamp, Subtrees, Summary, Timestamp,
};

const ROUNDS: u32 = 5;
/// How long a path waits for another node that is writing it, before it counts as a conflict.
const CLAIM_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

/// If the source is a single file, the destination names its copy.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub source: &'a Location,
    pub destination: &'a Location,
    /// The destination's.
    pub ledger: &'a Ledger,
    pub options: &'a Options,
    pub scope: &'a Scope,
    pub progress: &'a Progress,
    pub cancel: &'a Cancel,
}

/// What the rounds so far have come to.
#[derive(Default)]
struct Report {
    summary: Summary,
    failures: Vec<Error>,
    /// The paths that need another round.
    again: Vec<RelativePath>,
    /// Whether deletions were put off until the whole scope has been scanned again.
    rescan: bool,
    /// The files that the current round found gone.
    vanished: Vec<RelativePath>,
    sightings: Vec<Sighting>,
    /// The mode and time for the destination, if this pass made it.
    root: Option<(u32, Timestamp)>,
}

impl Pass<'_> {
    /// A path that cannot be copied stops no other: the error lists it at the end.
    pub fn run(&self) -> Result<Summary> {
        self.reporting(|report| self.run_to_end(report))
    }

    fn reporting(&self, work: impl FnOnce(&mut Report) -> Result<()>) -> Result<Summary> {
        let mut report = Report::default();
        match work(&mut report) {
            Err(error) => Err(error.after(report.summary)),
            Ok(()) if report.failures.is_empty() => Ok(report.summary),
            Ok(()) => Err(Error::incomplete(&report.failures, report.summary)),
        }
    }

    /// An empty booking, if the destination's disk is limited.
    fn room(&self) -> Option<Room> {
        self.options.space.as_ref().filter(|_| self.destination.identity().is_none()).map(Space::room)
    }

    fn run_to_end(&self, report: &mut Report) -> Result<()> {
        let mut ends = Ends::open(self)?;
        self.run_rounds(&mut ends, self.scope.widened(), report)?;
        for sweep in 1..=ROUNDS {
            let Some(moved) = self.find_moved(&mut ends, report)? else { break };
            if sweep == ROUNDS {
                let message =
                    format!("files in {} kept being moved; try again when it is at rest", self.source);
                report.failures.push(Error::new(ErrorKind::Disk, message));
            } else if !moved.is_empty() {
                self.run_rounds(&mut ends, Some(self.scope.holds.widen(&moved, &self.scope.groups)), report)?;
            }
        }
        if let Some(Sighting { listing, .. }) = report.sightings.first() {
            report.summary.incarnation = Some(listing.survey.incarnation);
            if self.options.links == Links::Check && self.scope.paths.is_none() {
                match self.options.purpose {
                    Purpose::Copy => report.failures.extend(self.dangling_links(listing)?),
                    Purpose::Job | Purpose::Results => {
                        report.summary.warnings.extend(self.source.links_left_behind(listing)?)
                    }
                }
            }
        }
        report.summary.drop_repeats();
        Ok(())
    }

    fn run_rounds(
        &self,
        ends: &mut Ends<'_>,
        mut paths: Option<Subtrees>,
        report: &mut Report,
    ) -> Result<()> {
        let patience = Instant::now() + CLAIM_PATIENCE;
        let mut shape = Shape::Folder;
        for round in 1..=ROUNDS {
            let trees = Trees::scan(self, ends, paths.as_ref())?;
            if report.sightings.is_empty() && trees.are_one(self, ends)? {
                let (from, to) = (self.source, self.destination);
                report
                    .summary
                    .warnings
                    .push(format!("{from} and {to} are the same, so there is nothing to copy"));
                return Ok(());
            }
            shape = trees.source.survey.shape;
            let last = round == ROUNDS;
            let (source, items) = self.plan(ends, &trees, last, report)?;
            self.act(ends, &trees, &items, source, last, report)?;
            self.divert(&items, source, shape, report)?;

            let again = self.scope.holds.widen(&std::mem::take(&mut report.again), &self.scope.groups);
            let is_done = again.is_empty() && !report.rescan;
            if last && !is_done {
                self.give_up(&again, &trees, report);
            }
            self.note_sighting(trees.source, report);
            if is_done || last {
                break;
            }
            self.wait_for_claims(&again, patience)?;
            paths = if std::mem::take(&mut report.rescan) { self.scope.widened() } else { Some(again) };
        }
        report.summary.drop_repeats();
        self.salvage(shape, report)
    }

    fn note_sighting(&self, listing: Listing, report: &mut Report) {
        let vanished: Subtrees = report.vanished.drain(..).collect();
        let warning = |path| format!("\"{path}\" vanished from {} before it was read", self.source);
        report.summary.warnings.extend(vanished.iter().map(warning));
        report.sightings.push(Sighting { listing, vanished });
    }

    /// The relative links that work at the source and not in the copy.
    fn dangling_links(&self, listing: &Listing) -> Result<Vec<Error>> {
        let mut links = self.source.links_out_of(listing)?;
        // The user's own link may find its target beside the copy too. A node's is never followed there.
        if self.source.origin().node.is_none() {
            links = self.destination.sift(links, false)?;
        }
        Ok(links.into_iter().map(|link| self.source.dangling(link)).collect())
    }

    /// Decides on every path, and claims those to be written. The `last` round waits for nobody.
    fn plan<'t>(
        &self,
        ends: &mut Ends<'_>,
        trees: &'t Trees,
        last: bool,
        report: &mut Report,
    ) -> Result<(SourceId, Vec<Item<'t>>)> {
        let origin = self.source.origin();
        let (source, mut held, mut plan) = self.ledger.update(|book| {
            let source = book.add_source(&origin);
            trees.note_restarts(self, book, Some(source));
            let mut plan = Planner::new(trees, self.options, book, &origin, !last).plan();
            let held: Vec<_> =
                plan.items.extract_if(.., |item| trees.folders.held.covers(&item.entry.path)).collect();
            forget_unlisted(book, source, trees, plan.records_seen);
            self.claim(book, source, &plan.items);
            (source, held, plan)
        })?;
        self.note_findings(trees, &plan, report);
        if self.options.purpose != Purpose::Copy {
            report.summary.has_deletions |=
                plan.items.extract_if(.., |item| item.follows_deletion()).count() > 0;
        }

        settle_by_content(ends, &mut plan.items, |item| {
            item.verdict == Verdict::Contest || item.verdict == Verdict::Compare && item.displaced.is_some()
        })?;
        settle_by_content(ends, &mut held, |item| item.verdict == Verdict::Compare)?;
        let unsent = held.iter().filter(|item| self.differs(item, &held));
        let folders: Subtrees =
            unsent.filter_map(|item| trees.folders.held.around(&item.entry.path)).cloned().collect();
        report.summary.held.extend_from_slice(&folders);
        Ok((source, plan.items))
    }

    /// Opens the destination, runs a round in it, and closes it however that went.
    fn act(
        &self,
        ends: &mut Ends<'_>,
        trees: &Trees,
        items: &[Item<'_>],
        source: SourceId,
        last: bool,
        report: &mut Report,
    ) -> Result<()> {
        let (from, to) = (&trees.source.survey, &trees.destination.survey);
        let is_new = to.shape == Shape::Missing;
        let durable =
            self.options.fsync || trees.everything && self.ledger.update(|book| book.is_flush_due())?;
        if items.is_empty() && !is_new && !to.leftovers && !durable {
            let idle = Round::new(self, trees, items, report);
            return self.ledger.update(|book| idle.record(book, source));
        }
        if is_new && from.shape == Shape::Folder {
            // Its owner keeps the right to write, since every later pass needs it.
            report.root = Some((from.root.mode | 0o700, from.root.modified));
        }
        let manner = Manner {
            single: from.shape == Shape::Single,
            durable: self.options.fsync,
            keeps_replaced: self.options.purpose == Purpose::Results,
            tag: tag(self.source.origin().node.as_ref()),
            mode: report.root.map(|(mode, _)| mode),
        };
        let session = crate::random_id()?;
        let mut round = Round::new(self, trees, items, report);
        let ran = round.run(ends, session, manner, last);
        let recorded = self.ledger.update(|book| {
            round.record(book, source);
            durable.then(|| book.begin_flush()).flatten()
        });

        // Partial files are dropped only when this source has nothing left to resume.
        let complete = trees.everything && ran.is_ok() && report.again.is_empty();
        let peers = self.options.peers.iter().flatten().map(|peer| tag(Some(peer)));
        let sweep_except = complete.then(|| peers.filter(|other| *other != manner.tag).collect());
        let finished = ends.destination.finish(&Finish { sweep_except, root: report.root, durable });
        let kept = |path| {
            format!(
                "the earlier version of \"{path}\" is kept in {PRIVATE_FOLDER}/{REPLACED_FOLDER}/ of {}",
                self.destination
            )
        };
        report.summary.warnings.extend(finished.iter().flatten().map(kept));
        ran?;
        let period = recorded?;
        finished?;
        period.map_or(Ok(()), |period| self.ledger.update(|book| book.flushed(period)))
    }

    /// Tells the other nodes' passes which paths this one is about to take.
    fn claim(&self, book: &mut Book, source: SourceId, items: &[Item<'_>]) {
        for Item { entry, .. } in items.iter().filter(|item| self.options.peers.is_some() && item.writes()) {
            if !book.record(&entry.path, source).is_some_and(Record::owns) {
                book.set(&entry.path, Record::new(source, Role::Claimed, entry, Stamp::NONE));
            }
        }
    }

    fn wait_for_claims(&self, paths: &Subtrees, deadline: Instant) -> Result<()> {
        let is_claimed = |book: &mut Book| {
            paths.iter().flat_map(|path| book.records(path)).any(|record| record.role == Role::Claimed)
        };
        loop {
            self.cancel.sleep(Duration::from_millis(10))?;
            if Instant::now() >= deadline || !self.ledger.update(is_claimed)? {
                return Ok(());
            }
        }
    }

    fn note_findings(&self, trees: &Trees, plan: &Plan<'_>, report: &mut Report) {
        let source = &trees.source.survey;
        report.failures.extend(trees.failures().cloned());
        let warnings = &mut report.summary.warnings;
        warnings.extend(
            source
                .skipped
                .iter()
                .map(|path| format!("skipped \"{path}\" in {}: it is a socket, FIFO or device", self.source)),
        );
        if !self.options.delete || self.options.peers.is_some() {
            return;
        }
        if source.empty && !trees.destination.entries().is_empty() {
            warnings.push(format!("deleted nothing, because {} is empty", self.source));
        }
        if plan.spared > 0 {
            warnings.push(format!(
                "kept {} files in {} that came from another node",
                plan.spared, self.destination
            ));
        }
    }

    /// A group that never holds still is not finished after all. Anything else is a failure.
    fn give_up(&self, paths: &Subtrees, trees: &Trees, report: &mut Report) {
        if report.rescan {
            report.summary.warnings.push(format!("deleted nothing, because {} kept changing", self.source));
        }
        for path in paths.iter() {
            let message = format!("\"{path}\" in {} changed each time that it was read", self.source);
            if trees.folders.finished.covers(path) {
                report.summary.held.push(path.clone());
                report.summary.warnings.push(message);
            } else {
                report.failures.push(Error::new(ErrorKind::Disk, message + "; try again when it is at rest"));
            }
        }
    }
}

/// Drops the source's records of paths that neither end has any more.
fn forget_unlisted(book: &mut Book, source: SourceId, trees: &Trees, records_seen: usize) {
    if trees.everything && trees.failures().next().is_none() && book.paths_of(source).count() != records_seen
    {
        let listed = |path: &RelativePath| -> Option<&Entry> {
            trees.source.get(path).or(trees.destination.get(path))
        };
        let unlisted: Vec<_> = book.paths_of(source).filter(|path| listed(path).is_none()).cloned().collect();
        unlisted.iter().for_each(|path| book.forget(path, source));
    }
}

/// Marks the partial files of one source.
fn tag(node: Option<&NodeIdentity>) -> u64 {
    node.map_or(0, |node| crc32fast::hash(format!("{}/{}", node.name, node.instance).as_bytes()).into())
}
