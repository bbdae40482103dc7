//! The file data of one round, and the routes that it takes.

use super::context::Pass;
use super::item::Item;
use super::options::Route;
use super::route::DirectRoute;
use super::trees::Trees;
use crate::wire::message::{Manner, Outcome, Version};
use crate::{Cancel, Result, Stamp};

/// Less than this is over before a direct route could open.
pub(super) const WORTH_DIRECT: u64 = 1 << 20;
/// What became of one item.
#[derive(Clone)]
pub(super) struct Delivery {
    pub(super) outcome: Outcome,
    pub(super) version: Version,
    /// For the ledger, if an end is a store.
    pub(super) content: Stamp,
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
    pub(super) direct: [Option<DirectRoute<'a>>; 2],
    pub(super) stop: Cancel,
}

impl DirectRoutes<'_> {
    /// Waits until each is open.
    pub(super) fn require(&self) -> Result<()> {
        self.direct
            .iter()
            .flatten()
            .try_for_each(DirectRoute::require)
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
        DirectRoutes {
            direct: [self.pass.source, self.pass.destination].map(start),
            stop,
        }
    }

    /// Returns how many files to move at once, if an end takes them one at a time.
    pub(super) fn files_at_once(&self) -> Option<usize> {
        let Pass {
            source,
            destination,
            options,
            ..
        } = self.pass;
        let most = source
            .abilities()
            .files_at_once
            .or(destination.abilities().files_at_once)?;
        // Under a limit, more would each move so slowly that the server would drop them.
        Some(if options.throttle.is_some() { 2 } else { most })
    }

    pub(super) fn bytes(&self, files: &[usize]) -> u64 {
        files
            .iter()
            .map(|&index| self.items[index].entry.size())
            .fold(0, u64::saturating_add)
    }
}
