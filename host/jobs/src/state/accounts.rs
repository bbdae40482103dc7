//! Accounts for every node of a job, so that none is left out of a flush without a word.
//!
//! A node that ends, or whose container restarts, may have written something in its last moment.
//! Nobody can tell, and nothing can mend it. So the next flush fails, once. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_base::state::Record;
use nodeferry_cluster::{History, NodeKey};
use nodeferry_runtime::{Node, NodeId, NodeState};
use nodeferry_sync::Incarnation;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Accounts {
    #[serde(with = "as_list")]
    nodes: BTreeMap<NodeKey, Account>,
}

impl Record for Accounts {
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Account {
    /// How many restarts have been reported, or were before the job's time.
    restarts: u32,
    /// Its source, as of the last flush or else the first pass.
    incarnation: Option<Incarnation>,
    /// It has ended, and there is nothing more to say of it.
    is_closed: bool,
    /// It was flushed after its command had ended, so the end of this life loses nothing.
    #[serde(default)]
    is_finished: bool,
}

/// What a flush has learnt.
pub(crate) struct Evidence {
    /// In any state, listed after the flush.
    pub(crate) nodes: Vec<Node>,
    pub(crate) history: History,
    /// If given, the flush and the listing were about these nodes alone.
    pub(crate) only: Option<BTreeSet<NodeId>>,
    /// Whether the job answers for a node even if it never met it.
    pub(crate) covers_unmet: bool,
    /// The nodes that were flushed, each with its source if it could say.
    pub(crate) flushed: BTreeMap<NodeId, Option<Incarnation>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    /// It may hold files, and was not flushed. Every flush fails until it is.
    Unflushed { reason: Option<String> },
    /// It was restarted, which wiped the job's folder.
    Restarted,
    /// It has ended without a flush.
    Ended { reason: Option<String> },
    /// It has ended, and that is no news.
    Closed,
}

impl Accounts {
    /// Starts an account for a node that the job has met. `restarts` are those to overlook.
    pub(crate) fn open(&mut self, node: NodeKey, restarts: u32, incarnation: Option<Incarnation>) {
        let account = self.nodes.entry(node).or_insert(Account {
            restarts,
            ..Account::default()
        });
        account.incarnation = account.incarnation.or(incarnation);
    }

    /// For a node that had nothing of the job's when it went.
    pub(crate) fn close(&mut self, node: NodeKey) {
        self.nodes.entry(node).or_default().is_closed = true;
    }

    pub(crate) fn finish(&mut self, node: NodeKey) {
        self.nodes.entry(node).or_default().is_finished = true;
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = &NodeId> {
        self.nodes.keys().map(|node| &node.id)
    }

    /// Whatever is found lost here is not found again.
    pub(crate) fn audit(&mut self, evidence: &Evidence) -> Vec<(NodeId, Finding)> {
        let is_covered = |node: &NodeKey| {
            evidence
                .only
                .as_ref()
                .is_none_or(|ids| ids.contains(&node.id))
        };
        let listed: BTreeMap<_, _> = evidence
            .nodes
            .iter()
            .map(|node| (NodeKey::from(node), node))
            .collect();
        let launched: BTreeSet<_> = evidence.history.launched.iter().collect();
        let terminated: BTreeSet<_> = evidence.history.terminated.iter().collect();

        // By name alone, since a launch's answer may give another time than a listing does.
        let known: BTreeSet<_> = listed
            .keys()
            .chain(self.nodes.keys())
            .map(|node| node.id.clone())
            .collect();
        for node in launched
            .iter()
            .filter(|node| evidence.covers_unmet && !known.contains(&node.id))
        {
            self.nodes.insert((*node).clone(), Account::default());
        }

        let mut findings = Vec::new();
        let absent = self
            .nodes
            .keys()
            .filter(|node| !listed.contains_key(node) && is_covered(node));
        for key in absent.cloned().collect::<Vec<_>>() {
            let finding = self.judge_ended(&key, None, terminated.contains(&key));
            // Only the history could bring it up again.
            if !launched.iter().any(|node| node.id == key.id) {
                self.nodes.remove(&key);
            }
            findings.push((key.id, finding));
        }
        for (key, node) in listed.iter().filter(|(key, _)| is_covered(key)) {
            let finding = self.judge_listed(key, node, terminated.contains(key), evidence);
            findings.extend(finding.map(|finding| (key.id.clone(), finding)));
        }
        findings
    }

    fn judge_listed(
        &mut self,
        key: &NodeKey,
        node: &Node,
        is_ours: bool,
        evidence: &Evidence,
    ) -> Option<Finding> {
        if let Some(source) = evidence.flushed.get(&key.id) {
            return self.judge_flushed(key, node, *source);
        }
        let was_met = self.nodes.contains_key(key);
        let unflushed = Finding::Unflushed {
            reason: node.reason.clone(),
        };
        match node.state {
            // Otherwise it only began to run during the flush.
            NodeState::Running => (was_met || node.restarts > Some(0)).then_some(unflushed),
            NodeState::Pending => (was_met || may_hold_files(node)).then_some(unflushed),
            NodeState::Terminated if node.never_ran || !(was_met || evidence.covers_unmet) => None,
            NodeState::Terminated if may_hold_files(node) => Some(unflushed),
            NodeState::Terminated => Some(self.judge_ended(key, node.reason.clone(), is_ours)),
        }
    }

    fn judge_flushed(
        &mut self,
        key: &NodeKey,
        node: &Node,
        source: Option<Incarnation>,
    ) -> Option<Finding> {
        let before = self.nodes.get(key).copied().unwrap_or_default();
        let restarts = node.restarts.unwrap_or(0);
        let now = Account {
            restarts,
            incarnation: source,
            is_closed: false,
            is_finished: before.is_finished && restarts == before.restarts,
        };
        self.nodes.insert(key.clone(), now);
        let container_was_wiped = now.restarts > before.restarts + u32::from(before.is_finished)
            && source.is_none_or(|it| it.is_on_root_mount);
        // A machine that has booted again, and has cleared a folder such as /tmp.
        let machine_was_wiped = node.restarts.is_none()
            && before.incarnation.zip(source).is_some_and(|(before, now)| {
                before.machine != now.machine
                    && before.folder.is_some()
                    && before.folder != now.folder
            });
        (container_was_wiped || machine_was_wiped).then_some(Finding::Restarted)
    }

    /// `is_ours` if nodeferry terminated it, which it does only after a flush or when forced.
    fn judge_ended(&mut self, key: &NodeKey, reason: Option<String>, is_ours: bool) -> Finding {
        let account = self.nodes.entry(key.clone()).or_default();
        let was_closed = std::mem::replace(&mut account.is_closed, true);
        if was_closed || account.is_finished || is_ours {
            Finding::Closed
        } else {
            Finding::Ended { reason }
        }
    }
}

/// JSON has no keys but strings.
mod as_list {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{Account, BTreeMap, NodeKey};

    pub(crate) fn serialize<S: Serializer>(
        map: &BTreeMap<NodeKey, Account>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<BTreeMap<NodeKey, Account>, D::Error> {
        Vec::<(NodeKey, Account)>::deserialize(from).map(BTreeMap::from_iter)
    }
}

/// Whether terminating a node could destroy files. A pending one may be between two starts.
pub(crate) fn may_hold_files(node: &Node) -> bool {
    // Where a provider says nothing more, a node that has an address may have run.
    let is_placed = node.restarts.is_some()
        || !node.internal_addresses.is_empty()
        || !node.external_addresses.is_empty();
    match node.state {
        NodeState::Running => true,
        NodeState::Pending => is_placed && !node.never_ran,
        NodeState::Terminated => node.is_stopped,
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_runtime::NodeState::{Pending, Running, Terminated};
    use nodeferry_sync::Stamp;

    use super::*;

    const ENDED: Finding = Finding::Ended { reason: None };
    const UNFLUSHED: Finding = Finding::Unflushed { reason: None };

    fn node(state: NodeState, restarts: Option<u32>) -> Node {
        Node {
            state,
            restarts,
            ..crate::state::tests::node("a")
        }
    }

    fn key() -> NodeKey {
        NodeKey::from(&node(Running, None))
    }

    fn listing(nodes: impl IntoIterator<Item = Node>) -> Evidence {
        let nodes = Vec::from_iter(nodes);
        Evidence {
            nodes,
            history: History::default(),
            only: None,
            covers_unmet: true,
            flushed: BTreeMap::new(),
        }
    }

    fn flushed(
        restarts: Option<u32>,
        machine: u64,
        folder: u64,
        is_on_root_mount: bool,
    ) -> Evidence {
        let source = Incarnation {
            machine: Stamp(machine),
            folder: Some(Stamp(folder)),
            is_on_root_mount,
        };
        Evidence {
            flushed: [(key().id, Some(source))].into(),
            ..listing([node(Running, restarts)])
        }
    }

    /// What two flushes in a row have to report, after `earlier` ones. The accounts are stored in between.
    fn twice(earlier: &[Evidence], evidence: &Evidence) -> [Option<Finding>; 2] {
        let mut accounts = Accounts::default();
        earlier
            .iter()
            .for_each(|evidence| assert_eq!(accounts.audit(evidence), []));
        [(); 2].map(|()| {
            accounts = Accounts::decode(&accounts.encode().unwrap(), "").unwrap();
            accounts
                .audit(evidence)
                .pop()
                .map(|(_, finding)| finding)
                .filter(|found| *found != Finding::Closed)
        })
    }

    #[test]
    fn node_that_ends_without_a_flush_is_reported_once() {
        let met = [flushed(Some(0), 1, 1, true)];
        assert_eq!(twice(&met, &listing([])), [Some(ENDED), None]);
        assert_eq!(
            twice(&[], &listing([node(Terminated, None)])),
            [Some(ENDED), None]
        );

        let mut only_launched = listing([]);
        only_launched.history.launched.push_back(key());
        assert_eq!(twice(&[], &only_launched), [Some(ENDED), None]);

        let namesake = Node {
            created: Some(std::time::UNIX_EPOCH),
            ..node(Running, Some(0))
        };
        let replaced = Evidence {
            nodes: vec![namesake],
            ..flushed(Some(0), 2, 2, true)
        };
        assert_eq!(twice(&met, &replaced), [Some(ENDED), None]);
    }

    #[test]
    fn node_that_we_terminated_or_that_never_ran_or_is_not_the_jobs_is_no_loss() {
        let met = [flushed(Some(0), 1, 1, true)];
        let mut ours = listing([]);
        ours.history.terminated.push_back(key());
        assert_eq!(twice(&met, &ours), [None, None]);
        assert_eq!(
            twice(
                &met,
                &Evidence {
                    only: Some(BTreeSet::new()),
                    ..listing([])
                }
            ),
            [None, None]
        );
        for state in [Pending, Terminated] {
            assert_eq!(
                twice(
                    &[],
                    &listing([Node {
                        never_ran: true,
                        ..node(state, Some(0))
                    }])
                ),
                [None, None]
            );
        }
        assert_eq!(
            twice(
                &[],
                &Evidence {
                    covers_unmet: false,
                    ..listing([node(Terminated, None)])
                }
            ),
            [None, None]
        );
    }

    #[test]
    fn node_between_restarts_fails_every_flush() {
        for node in [node(Pending, Some(0)), node(Running, Some(1))] {
            assert_eq!(
                twice(&[], &listing([node])),
                [Some(UNFLUSHED), Some(UNFLUSHED)]
            );
        }
    }

    #[test]
    fn restart_is_a_loss_only_if_it_wiped_the_folder() {
        let once = [Some(Finding::Restarted), None];
        assert_eq!(twice(&[], &flushed(Some(1), 1, 1, true)), once);
        assert_eq!(twice(&[], &flushed(Some(1), 1, 1, false)), [None, None]);
        let machine = [flushed(None, 1, 1, true)];
        assert_eq!(twice(&machine, &flushed(None, 2, 2, true)), once);
        assert_eq!(twice(&machine, &flushed(None, 2, 1, true)), [None, None]);
    }
}
