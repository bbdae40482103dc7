//! Turns a policy's actions into work, or refuses them all. The runtime has checked their form.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_base::{Error, Result};
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{Action, Hop, Place};
use nodeferry_sync::RelativePath;

use super::paths::{Paths, from_policy};
use super::status::LaneId;
use crate::state::queue::PassRequest;
use crate::state::rules::Hold;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Transfer {
    hop: Hop,
    node: Option<NodeId>,
    pub urgent: bool,
    pub force: bool,
    pub request: PassRequest,
}

impl Transfer {
    pub(super) fn is_for(&self, lane: &LaneId) -> bool {
        self.hop == lane.hop
            && (self.node.is_none() || lane.node.is_none() || self.node == lane.node)
    }
}

/// Paths of the root, by the places that they are to be deleted from.
pub(super) type Prunes = BTreeMap<BTreeSet<Place>, BTreeSet<RelativePath>>;

#[derive(Debug, Default)]
pub(super) struct Orders {
    pub transfers: Vec<Transfer>,
    pub holds: BTreeSet<Hold>,
    pub prunes: Prunes,
}

impl Orders {
    /// `joined` is every node that the policy has heard of, since one may leave while it decides.
    pub(super) fn new(actions: &[Action], joined: &BTreeSet<NodeId>) -> Result<Self> {
        let mut orders = Self::default();
        for action in actions {
            match action {
                Action::Transfer(transfer) => {
                    if let Some(node) = transfer.node.as_ref().filter(|node| !joined.contains(node))
                    {
                        return Err(Error::failure(format!(
                            "it named {node}, which is not a node of the job"
                        )));
                    }
                    let paths = transfer.paths.as_deref().map(from_policy).transpose()?;
                    let groups = paths.clone().filter(|_| transfer.group).unwrap_or_default();
                    let request = PassRequest {
                        paths: paths.map_or(Paths::All, Paths::Only),
                        groups,
                        ..PassRequest::default()
                    };
                    if !request.paths.is_empty() {
                        let hop = transfer.hop;
                        let node = transfer.node.clone();
                        orders.transfers.push(Transfer {
                            hop,
                            node,
                            urgent: transfer.urgent,
                            force: transfer.force,
                            request,
                        });
                    }
                }
                Action::Hold(hold) => {
                    orders.holds.insert(Hold {
                        folders: hold.folders.clone(),
                        markers: hold.markers.clone(),
                    });
                }
                Action::Prune(prune) => {
                    let places = prune.places.iter().copied().collect();
                    orders
                        .prunes
                        .entry(places)
                        .or_default()
                        .extend(from_policy(&prune.paths)?);
                }
            }
        }
        Ok(orders)
    }

    /// For a decision that rests on the changes that the policy has heard of, and not on a hint.
    pub(super) fn take_groups_as_quiet(&mut self) {
        for Transfer { request, .. } in &mut self.transfers {
            request.quiet = std::mem::take(&mut request.groups);
        }
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_runtime::policy;

    use super::*;

    fn pull(node: Option<&str>, paths: Option<&[&str]>) -> Action {
        Action::Transfer(policy::Transfer {
            hop: Hop::NodeToDriver,
            node: node.map(|node| node.parse().unwrap()),
            paths: paths.map(|paths| paths.iter().map(|path| path.parse().unwrap()).collect()),
            group: false,
            urgent: false,
            force: false,
        })
    }

    fn orders(actions: &[Action]) -> Result<Orders> {
        Orders::new(
            actions,
            &["a".parse().unwrap(), "b".parse().unwrap()].into(),
        )
    }

    #[test]
    fn transfer_reaches_its_node_or_else_every_node_of_its_hop() {
        let lane = |hop, node: &str| LaneId {
            hop,
            node: node.parse().ok(),
        };
        let lanes = [
            lane(Hop::NodeToDriver, "a"),
            lane(Hop::NodeToDriver, "b"),
            lane(Hop::DriverToBucket, ""),
        ];
        let transfers = orders(&[pull(Some("a"), None), pull(None, None)])
            .unwrap()
            .transfers;
        assert_eq!(
            lanes.each_ref().map(|lane| transfers[0].is_for(lane)),
            [true, false, false]
        );
        assert_eq!(
            lanes.each_ref().map(|lane| transfers[1].is_for(lane)),
            [true, true, false]
        );
    }

    #[test]
    fn stranger_or_reserved_name_refuses_the_whole_decision() {
        let refusal = |action| orders(&[pull(None, None), action]).unwrap_err().to_string();
        assert!(refusal(pull(Some("c"), None)).contains("c, which is not a node of the job"));
        assert!(refusal(pull(None, Some(&[".NodeFerry/x"]))).contains("reserved"));
    }

    #[test]
    fn empty_list_of_paths_is_not_everything() {
        assert_eq!(orders(&[pull(None, Some(&[]))]).unwrap().transfers, []);
    }
}
