//! One pass: makes a destination hold what a source holds.
//!
//! The host does all the deciding. A round scans both ends ([`trees`]), plans ([`plan`], [`layout`])
//! and acts ([`round`], [`lanes`]). Whatever changed under its hands gets another round.

mod lanes;
mod layout;
mod plan;
mod prune;
mod round;
mod route;
mod trees;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::plan::{Item, Plan, Planner, Verdict};
use self::round::Round;
use self::trees::{Ends, Trees};
use crate::ledger::book::{Book, Record, Role, SourceId};
use crate::wire::message::{Finish, Manner};
use crate::{
    CONFLICTS_FOLDER, Cancel, Change, Entry, Error, ErrorKind, Excludes, Holds, INCOMPLETE_FOLDER, Ledger,
    Location, NodeIdentity, PRIVATE_FOLDER, Progress, RelativePath, Result, Shape, Stamp, Subtrees, Summary,
    Throttle, Timestamp,
};

const ROUNDS: u32 = 5;
/// How long a path waits for another node that is writing it, before it counts as a conflict.
const CLAIM_PATIENCE: Duration = Duration::from_secs(10);

/// What carries file data to or from a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// Starts on exec, moves to direct if that connects, and back if it breaks.
    #[default]
    Auto,
    /// The transport's own stream. The agent opens no port.
    Exec,
    /// TLS straight to the node, or an error.
    Direct,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub excludes: Excludes,
    /// Removes from the destination what the source does not have.
    pub delete: bool,
    /// Compares content, even where the stamps say that nothing changed.
    pub checksum: bool,
    /// Returns only when the destination, with all that earlier passes wrote, is on stable storage.
    pub fsync: bool,
    pub route: Route,
    pub throttle: Option<Throttle>,
    /// The living nodes, if many feed this destination. Each path then has an owner: another
    /// node's version goes to the conflicts folder, and `delete` removes only the source's own.
    pub peers: Option<Vec<NodeIdentity>>,
}

/// The part of the source that a pass is about.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Each stands for all that is in it, and need not exist. None is everything.
    pub paths: Option<Vec<RelativePath>>,
    /// Folders that are finished, whatever the holds say. Each appears all at once.
    pub groups: Vec<RelativePath>,
    pub holds: Holds,
    /// Copies the folders that are still held to `.nodeferry/incomplete/`.
    pub salvage: bool,
}

impl Scope {
    /// The paths to scan: a folder that moves only whole is scanned whole.
    pub fn widened(&self) -> Option<Subtrees> {
        self.paths.as_ref().map(|paths| self.holds.widen(paths, &self.groups))
    }
}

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
    /// The mode and time for the destination, if this pass made it.
    root: Option<(u32, Timestamp)>,
}

impl Pass<'_> {
    /// A path that cannot be copied stops no other: the error lists it at the end.
    pub fn run(&self) -> Result<Summary> {
        let mut report = Report::default();
        match self.run_rounds(&mut report) {
            Err(error) => Err(error.after(report.summary)),
            Ok(()) if report.failures.is_empty() => Ok(report.summary),
            Ok(()) => Err(Error::incomplete(&report.failures, report.summary)),
        }
    }

    fn run_rounds(&self, report: &mut Report) -> Result<()> {
        let mut ends = Ends::open(self)?;
        let mut paths = self.scope.widened();
        let patience = Instant::now() + CLAIM_PATIENCE;
        for round in 1..=ROUNDS {
            let trees = Trees::scan(self, &mut ends, paths.as_ref())?;
            if round == 1 && trees.are_one(self, &mut ends)? {
                let warning = format!(
                    "{} and {} are the same, so there is nothing to copy",
                    self.source, self.destination
                );
                report.summary.warnings.push(warning);
                return Ok(());
            }
            self.round(&mut ends, &trees, paths.is_none(), round == ROUNDS, report)?;

            let again = self.scope.holds.widen(&std::mem::take(&mut report.again), &self.scope.groups);
            if again.is_empty() {
                break;
            } else if round == ROUNDS {
                self.give_up(&again, &trees, report);
            } else {
                self.wait_for_claims(&again, patience)?;
                paths = Some(again);
            }
        }

        if self.scope.salvage && !report.summary.held.is_empty() {
            let salvaged = self.aside(
                INCOMPLETE_FOLDER,
                report.summary.held.clone(),
                Shape::Folder,
                self.options.peers.clone(),
            )?;
            report.summary.absorb(salvaged);
        }
        Ok(())
    }

    /// What [`Self::run`] would change, were nothing held. It changes nothing itself.
    pub fn outstanding(&self) -> Result<Vec<Change>> {
        let mut ends = Ends::open(self)?;
        let trees = Trees::scan(self, &mut ends, self.scope.widened().as_ref())?;
        let origin = self.source.origin();
        let mut items = self
            .ledger
            .update(false, |book| Planner::new(&trees, self.options, book, &origin, true).plan().items)?;
        if trees.look_identical() {
            return Ok(Vec::new());
        }
        settle_by_content(&mut ends, &mut items, |item| {
            matches!(item.verdict, Verdict::Compare | Verdict::Contest)
        })?;
        let change = |item: &Item<'_>| match item.verdict {
            Verdict::Remove => Some(Change::removal(item.entry)),
            _ => self.differs(item, &items).then(|| Change::copy(item.entry)),
        };
        Ok(items.iter().filter_map(change).collect())
    }

    /// For an item whose content has been compared.
    fn differs(&self, item: &Item<'_>, items: &[Item<'_>]) -> bool {
        let Item { entry, existing, .. } = item;
        match item.verdict {
            Verdict::Compare | Verdict::Share | Verdict::Forget => false,
            Verdict::Seal => {
                self.options.peers.is_none()
                    && existing.is_some_and(|folder| folder.status.mode != entry.status.mode)
            }
            Verdict::Twin(original) => {
                let original =
                    items.binary_search_by(|item| item.entry.path.cmp(original)).map(|index| &items[index]);
                existing.is_none_or(|copy| copy.status.twin.is_none())
                    || original.is_ok_and(|original| self.differs(original, items))
            }
            _ => true,
        }
    }

    fn round(
        &self,
        ends: &mut Ends<'_>,
        trees: &Trees,
        everything: bool,
        last: bool,
        report: &mut Report,
    ) -> Result<()> {
        let origin = self.source.origin();
        let (source, mut held, plan) = self.ledger.update(false, |book| {
            let source = book.add_source(&origin);
            let mut plan = Planner::new(trees, self.options, book, &origin, !last).plan();
            let held: Vec<_> =
                plan.items.extract_if(.., |item| trees.folders.held.covers(&item.entry.path)).collect();
            if everything {
                forget_unlisted(book, source, trees, plan.records_seen);
            }
            self.claim(book, source, &plan.items);
            (source, held, plan)
        })?;
        self.note_findings(trees, &plan, report);
        let mut items = plan.items;
        settle_by_content(ends, &mut items, |item| {
            item.verdict == Verdict::Contest || item.verdict == Verdict::Compare && item.rival.is_some()
        })?;
        settle_by_content(ends, &mut held, |item| item.verdict == Verdict::Compare)?;
        let unsent = held
            .iter()
            .filter(|item| self.differs(item, &held))
            .filter_map(|item| trees.folders.held.around(&item.entry.path));
        report.summary.held.extend_from_slice(&unsent.cloned().collect::<Subtrees>());

        let shape = trees.source.survey.shape;
        let destination = &trees.destination.survey;
        if destination.shape == Shape::Missing && shape == Shape::Folder {
            // Its owner keeps the right to write, since every later pass needs it.
            report.root = Some((trees.source.survey.root.mode | 0o700, trees.source.survey.root.modified));
        }
        let is_idle = items.is_empty()
            && destination.shape != Shape::Missing
            && !destination.leftovers
            && !self.options.fsync;
        let session = crate::random_id()?;
        let manner = Manner {
            single: shape == Shape::Single,
            durable: self.options.fsync,
            tag: tag(origin.node.as_ref()),
        };
        let mut round = Round::new(self, trees, &items, report);
        let ran = if is_idle {
            Ok(())
        } else {
            ends.destination.begin(session, manner).and_then(|()| round.run(ends, session, manner, last))
        };
        let recorded = self.ledger.update(false, |book| round.record(book, source));
        if is_idle {
            return recorded;
        }

        // Partial files are dropped only when this source has nothing left to resume.
        let complete = everything && ran.is_ok() && report.again.is_empty();
        let others = self
            .options
            .peers
            .iter()
            .flatten()
            .map(|peer| tag(Some(peer)))
            .filter(|other| *other != manner.tag);
        let finished = ends
            .destination
            .finish(&Finish { sweep_except: complete.then(|| others.collect()), root: report.root });
        ran.and(recorded).and(finished)?;
        self.divert(&items, source, shape, report)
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
            if Instant::now() >= deadline || !self.ledger.update(false, is_claimed)? {
                return Ok(());
            }
        }
    }

    fn note_findings(&self, trees: &Trees, plan: &Plan<'_>, report: &mut Report) {
        let (source, destination) = (&trees.source.survey, &trees.destination.survey);
        report.failures.extend(source.failures.iter().chain(&destination.failures).cloned());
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

    /// Copies the versions that lost their path to the conflicts folder.
    fn divert(&self, items: &[Item<'_>], source: SourceId, shape: Shape, report: &mut Report) -> Result<()> {
        let diverted: Vec<&Item<'_>> = items.iter().filter(|item| item.verdict == Verdict::Divert).collect();
        if diverted.is_empty() {
            return Ok(());
        }
        let folder = format!(
            "{CONFLICTS_FOLDER}/{}",
            self.source.origin().node.map_or("driver".into(), |node| node.name)
        );
        let paths = diverted.iter().map(|item| item.entry.path.clone()).collect();
        report.summary.absorb(self.aside(&folder, paths, shape, None)?);
        self.ledger.update(false, |book| {
            for Item { entry, rival, .. } in diverted {
                let is_news = book.record(&entry.path, source).is_none_or(|own| own.role != Role::Diverted);
                report.summary.warnings.extend(rival.iter().filter(|_| is_news).map(|rival| {
                    format!("conflict: \"{}\" belongs to {rival}; the version in {} goes to {PRIVATE_FOLDER}/{folder}/", entry.path, self.source)
                }));
                book.set(&entry.path, Record::new(source, Role::Diverted, entry, Stamp::NONE));
            }
        })
    }

    /// Copies `paths` into a part of the destination's private folder, by a pass of their own.
    fn aside(
        &self,
        folder: &str,
        paths: Vec<RelativePath>,
        shape: Shape,
        peers: Option<Vec<NodeIdentity>>,
    ) -> Result<Summary> {
        let path = self.destination.path();
        let destination = self.destination.at(&match (shape, path.file_name()) {
            (Shape::Single, Some(name)) => path.with_file_name(PRIVATE_FOLDER).join(folder).join(name),
            _ => path.join(PRIVATE_FOLDER).join(folder),
        });
        let options = &Options { delete: false, peers, ..self.options.clone() };
        let scope = &Scope { paths: Some(paths), ..Scope::default() };
        Pass {
            destination: &destination,
            ledger: &self.ledger.beside(&destination)?,
            options,
            scope,
            ..*self
        }
        .run()
    }
}

/// Hashes the chosen files at both ends, and gives each the verdict that follows.
fn settle_by_content(
    ends: &mut Ends<'_>,
    items: &mut [Item<'_>],
    chosen: impl Fn(&Item<'_>) -> bool,
) -> Result<()> {
    let doubtful: Vec<_> = items.iter_mut().filter(|item| item.entry.is_file() && chosen(item)).collect();
    let same = ends.compare(doubtful.iter().map(|item| item.entry))?;
    for (item, same) in doubtful.into_iter().zip(same) {
        match (item.verdict, same) {
            (Verdict::Contest, true) => item.verdict = Verdict::Share,
            (Verdict::Contest, false) => item.verdict = Verdict::Divert,
            (_, true) => item.rival = None,
            (_, false) => item.verdict = Verdict::Copy,
        }
    }
    Ok(())
}

/// Drops the source's records of paths that neither end has any more.
fn forget_unlisted(book: &mut Book, source: SourceId, trees: &Trees, records_seen: usize) {
    let is_whole = trees.source.survey.failures.is_empty() && trees.destination.survey.failures.is_empty();
    if is_whole && book.paths_of(source).count() != records_seen {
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
