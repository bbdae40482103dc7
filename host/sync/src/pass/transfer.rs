//! The file data of one round, and the ways that it may take.

use std::sync::Arc;
use std::time::Duration;

use super::context::Pass;
use super::fanout::Member;
use super::item::Item;
use super::options::Route;
use super::queue::{Batching, WORTH_SIGNING};
use super::trees::Trees;
use crate::agent::{DirectRoute, Way};
use crate::wire::message::{Manner, Outcome, Target, Version};
use crate::{Agent, Error, Location, Result, Stamp};

/// Less than this is over before another way could open.
pub(super) const WORTH_DIRECT: u64 = 1 << 20;
/// The same, for more connections to a far node. Each starts slowly, and holds up the others until it is warm.
const WORTH_STRIPES: u64 = 16 << 20;
/// Small files are mostly text, and count as if compression left this part of them.
const SMALL_FILES_SHRINK_BY: u64 = 8;
/// A node beside a store has its answer by then, so that is waited for. A later one overtakes the relay.
const PROBE_GRACE: Duration = Duration::from_millis(100);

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

/// The ways of one transfer besides exec. Each may still be opening.
#[derive(Default)]
pub(super) struct Ways {
    /// From the driver to the source, and to the destination.
    pub(super) direct: [Option<Arc<DirectRoute>>; 2],
    /// Between the end that is a node and the end that is a store.
    pub(super) store: Option<Arc<Way<()>>>,
    /// Given if the destination may get its data from another node.
    pub(super) member: Option<Member>,
    pub(super) wants_stripes: bool,
}

impl Pass<'_> {
    /// Returns the agent of each end that is on a node.
    pub(super) fn agents(&self) -> impl Iterator<Item = &Agent> {
        [self.source, self.destination]
            .into_iter()
            .filter_map(Location::agent)
    }

    /// Starts to find out whether the end that is a node can reach the end that is a store, unless that is known.
    pub(super) fn way_to_store(&self) -> Option<Arc<Way<()>>> {
        let agent = self.agents().next().filter(|_| self.options.may_bypass())?;
        let store = self.source.store().or(self.destination.store())?;
        Some(agent.way_to(store.address(self.cancel).ok()?))
    }
}

impl Transfer<'_> {
    /// With `--route direct`, it waits until that is open.
    pub(super) fn open_ways(&self, files: &[usize]) -> Result<Ways> {
        let pass = self.pass;
        let bytes = self.bytes(files);
        let sizes = files.iter().map(|&index| self.items[index].entry.size());
        let weigh = |size| {
            if size < WORTH_DIRECT {
                size / SMALL_FILES_SHRINK_BY
            } else {
                size
            }
        };
        let wants_stripes = sizes.map(weigh).fold(0, u64::saturating_add) >= WORTH_STRIPES;
        let is_required = pass.options.route == Route::Direct && !files.is_empty();
        let direct_route = |end: &Location| {
            let agent = end.agent()?;
            // The direct route has one connection for each file, and one is too few for a far node.
            let is_too_narrow = agent.is_far() && wants_stripes && files.len() == 1;
            let is_wanted =
                pass.options.route == Route::Auto && bytes >= WORTH_DIRECT && !is_too_narrow;
            (is_required || is_wanted).then(|| agent.direct_route(is_required))
        };
        let has_large = files
            .iter()
            .any(|&index| self.items[index].entry.size() >= WORTH_SIGNING);
        let ways = Ways {
            direct: [pass.source, pass.destination].map(direct_route),
            store: pass.way_to_store().filter(|_| has_large),
            member: self.member(bytes),
            wants_stripes,
        };
        for (way, agent) in ways.store.iter().zip(pass.agents()) {
            way.wait((PROBE_GRACE + agent.round_trip()).saturating_sub(way.began.elapsed()));
        }
        self.require_direct(&ways.direct).map(|()| ways)
    }

    fn member(&self, bytes: u64) -> Option<Member> {
        let Pass {
            source,
            destination,
            options,
            ..
        } = self.pass;
        let seated = options.fanout.as_ref().and_then(|seat| seat.take());
        let may_draw = destination.agent().is_some_and(Agent::may_reach_peers);
        if !may_draw || !options.may_bypass() || self.trees.has_store || bytes < WORTH_DIRECT {
            return None;
        }
        seated.or_else(|| source.agent().map(|_| Member::default()))
    }

    /// Fails if the user will have no other route, and one of these is not open.
    pub(super) fn require_direct(&self, routes: &[Option<Arc<DirectRoute>>; 2]) -> Result<()> {
        let ends = [self.pass.source, self.pass.destination]
            .into_iter()
            .zip(routes);
        let mut required = ends.filter(|_| self.pass.options.route == Route::Direct);
        match required.find_map(|(end, route)| Some((end, route.as_ref()?.refusal()?))) {
            Some((end, cause)) => Err(Error::unreachable(format_args!(
                "no direct route to {end}: {cause}; open the network to the node, or use the route auto or exec"
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn batching(&self, ways: &Ways) -> Batching {
        let Pass {
            source,
            destination,
            options,
            ..
        } = self.pass;
        let has_node = self.pass.agents().next().is_some();
        match source
            .abilities()
            .files_at_once
            .or(destination.abilities().files_at_once)
        {
            // Under a limit, more would each move so slowly that the server would drop them.
            Some(_) if options.throttle.is_some() => Batching::with_store(2, has_node),
            Some(files) => Batching::with_store(files, has_node),
            None if ways.member.as_ref().is_some_and(Member::has_company) => Batching::FOR_CHAIN,
            None => Batching::between_disks(self.pass.agents().any(Agent::is_far)),
        }
    }

    pub(super) fn target(&self, item: &Item<'_>) -> Target {
        let old = item
            .existing
            .map_or(Stamp::NONE, |existing| existing.status.copy_stamp());
        Target {
            path: item.entry.path.clone(),
            replaces: (!self.insist).then_some(old),
            keep: item.keep,
            hash: self.pass.scope.hashes.get(&item.entry.path).copied(),
        }
    }

    pub(super) fn bytes(&self, files: &[usize]) -> u64 {
        files
            .iter()
            .map(|&index| self.items[index].entry.size())
            .fold(0, u64::saturating_add)
    }
}
