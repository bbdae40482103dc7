//! Moves the file data of one round: opens its routes, and runs a few relays over one queue.

use std::sync::OnceLock;
use std::thread;

use parking_lot::Mutex;

use super::plan::Item;
use super::queue::Queue;
use super::relay::Shared;
use super::route::DirectRoute;
use super::trees::Trees;
use super::{Pass, Purpose, Route};
use crate::wire::message::{Manner, Outcome, Version};
use crate::{Cancel, Entry, Error, Result, Summary, is_log};

/// Less than this is over before a direct route could open.
pub(super) const WORTH_DIRECT: u64 = 1 << 20;
/// What became of one item.
#[derive(Clone)]
pub(super) struct Delivery {
    pub(super) outcome: Outcome,
    pub(super) version: Version,
}

/// The files of one round, by their index among its items.
pub(super) struct Transfer<'a> {
    pub(super) pass: &'a Pass<'a>,
    pub(super) trees: &'a Trees,
    pub(super) items: &'a [Item<'a>],
    pub(super) session: u64,
    pub(super) manner: Manner,
    /// Whether to replace files whole, whatever happens to their old versions meanwhile.
    pub(super) insist: bool,
}

/// A transfer's direct route to each end, while it opens.
pub(super) struct DirectRoutes<'a> {
    direct: [Option<DirectRoute<'a>>; 2],
    stop: Cancel,
}

impl DirectRoutes<'_> {
    /// Waits until each is open.
    pub(super) fn require(&self) -> Result<()> {
        self.direct.iter().flatten().try_for_each(DirectRoute::require)
    }
}

impl<'a> Transfer<'a> {
    pub(super) fn open_routes(&self, files: &[usize]) -> DirectRoutes<'a> {
        let wanted = match self.pass.options.route {
            Route::Direct => !files.is_empty(),
            Route::Auto => self.bytes(files) >= WORTH_DIRECT,
            Route::Exec => false,
        };
        let stop = self.pass.cancel.child();
        let start = |end| wanted.then(|| DirectRoute::start(end, &stop)).flatten();
        DirectRoutes { direct: [self.pass.source, self.pass.destination].map(start), stop }
    }

    /// A result that is open for writing and shorter than this is in the middle of its save.
    pub(super) fn least_size(&self, Item { entry, existing, .. }: &Item<'_>) -> u64 {
        let Pass { options, scope, .. } = self.pass;
        if options.purpose != Purpose::Results || scope.takes_unfinished || is_log(&entry.path) {
            return 0;
        }
        match self.trees.folders.finished.around(&entry.path) {
            // With no marker, it may have been called finished only because its writer paused.
            Some(group) if !scope.holds.is_marked(&self.trees.source, group) => u64::MAX,
            _ => existing.map_or(0, Entry::size),
        }
    }

    fn bytes(&self, files: &[usize]) -> u64 {
        files.iter().map(|&index| self.items[index].entry.size()).fold(0, u64::saturating_add)
    }

    /// Even if it fails, `deliveries` and `summary` tell what it did.
    pub(super) fn run(
        &self,
        files: Vec<usize>,
        DirectRoutes { direct: routes, stop }: DirectRoutes<'a>,
        deliveries: &mut [Option<Delivery>],
        summary: &mut Summary,
    ) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let progress = self.pass.progress;
        progress.total_files.add(files.len() as u64);
        progress.total_bytes.add(self.bytes(&files));

        let queue = Queue::new(files.iter().map(|&index| (index, self.items[index].entry.size())));
        let relays = queue.relays();
        let (queue, results) = (Mutex::new(queue), Mutex::new((deliveries, summary)));
        let shared = Shared { transfer: self, routes, queue, results, stop, broke: OnceLock::new() };
        // After a lost connection each relay ends by itself, once it has written what it had received.
        // Stopping it would throw that away, to be sent again.
        let stop_others = |error: &Error| {
            if !error.is_connection_lost() {
                shared.stop.cancel();
            }
        };
        let ended: Vec<_> = thread::scope(|scope| {
            let relay = || shared.work().inspect_err(stop_others);
            let others: Vec<_> = (1..relays).map(|_| scope.spawn(relay)).collect();
            [relay()].into_iter().chain(others.into_iter().map(crate::join)).collect()
        });
        // What was not delivered is counted again by the pass that takes it up.
        for &index in files.iter().filter(|&&index| shared.results.lock().0[index].is_none()) {
            progress.total_files.subtract(1);
            progress.total_bytes.subtract(self.items[index].entry.size());
        }
        // The relays that were only stopped have nothing to tell.
        ended.into_iter().filter_map(Result::err).min_by_key(Error::is_cancelled).map_or(Ok(()), Err)?;
        let warning = |error| format!("the direct route broke, so the rest went over exec ({error})");
        shared.results.lock().1.warnings.extend(shared.broke.get().map(warning));
        Ok(())
    }
}
