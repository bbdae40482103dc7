//! Adds to a flush the nodes that it could not reach: see [`accounts`](crate::state::accounts).

use std::collections::BTreeSet;

use nodeferry_base::Result;
use nodeferry_base::state::Record;
use nodeferry_cluster::NodeKey;
use nodeferry_cluster::place::Nodes;
use nodeferry_runtime::{Filter, Node, NodeId};
use tokio::task::spawn_blocking;

use super::link::Far;
use super::{Job, Mode};
use crate::flush::{Flush, Flushed};
use crate::state::accounts::{Accounts, Evidence, Finding};
use crate::status::LaneId;

impl Job {
    /// Completes what a flush of the job's lanes came to.
    pub(super) async fn audit(&self, flush: &Flush, flushed: &mut Vec<Flushed>) {
        if !self.plan.first_hop().is_from_nodes() {
            return;
        }
        match self.examine(flush, flushed).await {
            Ok(findings) => self.read(|state, now| state.add_findings(findings, flushed, now)),
            Err(error) => {
                let error = format!("cannot list the nodes, so some may be left out: {error}");
                flushed.push(Flushed::failure(
                    self.plan.name(),
                    LaneId {
                        hop: self.plan.first_hop(),
                        node: None,
                    },
                    error,
                ));
            }
        }
    }

    async fn examine(&self, flush: &Flush, flushed: &[Flushed]) -> Result<Vec<(NodeId, Finding)>> {
        self.save_accounts().await?;
        let only = self.audited_nodes(flush).await?;
        if only.as_ref().is_some_and(BTreeSet::is_empty) {
            return Ok(Vec::new());
        }
        let cluster = &self.context.cluster;
        let ids = only.clone().map(Vec::from_iter);
        let nodes = cluster
            .nodes(Filter {
                ids,
                include_terminated: true,
                ..Filter::default()
            })
            .await?;
        let mut history = cluster.history().await?;
        if cluster.config().selection.selector.is_some() {
            history.launched.clear();
        }
        let sources = self.read(|state, _| state.flushed_sources(flushed));
        let evidence = Evidence {
            nodes,
            history,
            only,
            covers_unmet: self.covers_unmet_nodes(),
            flushed: sources,
        };
        self.change_accounts(move |accounts| accounts.audit(&evidence))
            .await
    }

    /// None is every node that the job has or had.
    async fn audited_nodes(&self, flush: &Flush) -> Result<Option<BTreeSet<NodeId>>> {
        let named = flush
            .nodes
            .clone()
            .filter(|_| !flush.whole_cluster)
            .map(BTreeSet::from_iter);
        let Some((Nodes::One(word), _)) = &self.plan.nodes else {
            return Ok(named);
        };
        let mut own: BTreeSet<_> = self
            .change_accounts(|accounts| accounts.ids().cloned().collect())
            .await?;
        own.extend(word.parse::<NodeId>());
        own.retain(|node| named.as_ref().is_none_or(|named| named.contains(node)));
        Ok(Some(own))
    }

    /// A job that was started for the occasion, by `sync --watch` or for one trial, does not answer
    /// for what befell nodes before that.
    fn covers_unmet_nodes(&self) -> bool {
        let is_for_one_node = matches!(self.plan.nodes, Some((Nodes::One(_), _)));
        let config = self.context.cluster.config();
        let is_configured = config
            .sync
            .get(self.plan.name())
            .is_some_and(|job| job.from == self.plan.config.from);
        is_configured && !(is_for_one_node && self.context.mode == Mode::Watch)
    }

    /// Notes that a node was flushed after its command had ended, and is about to exit.
    pub(crate) async fn finish_node(&self, node: &Node) {
        if self.has_node(&node.id) {
            self.release(std::slice::from_ref(&node.id));
            let key = NodeKey::from(node);
            if let Err(error) = self.change_accounts(|accounts| accounts.finish(key)).await {
                tracing::warn!("{}: {error}", self.plan.name());
            }
        }
    }

    /// Opens an account for each node that was met since the last call.
    pub(super) async fn save_accounts(&self) -> Result<()> {
        let covers_unmet = self.covers_unmet_nodes();
        let mut met = Vec::new();
        for (key, incarnation) in self.update(|state, _| state.take_unaccounted()) {
            if let Some(Far::Node { member, .. }) =
                self.lane(key).as_ref().map(|lane| &lane.link.far)
            {
                let overlooked = member.node.restarts.filter(|_| !covers_unmet).unwrap_or(0);
                met.push((NodeKey::from(&member.node), overlooked, incarnation));
            }
        }
        if met.is_empty() {
            return Ok(());
        }
        let opened = self.change_accounts(move |accounts| {
            met.into_iter().for_each(|(node, restarts, incarnation)| {
                accounts.open(node, restarts, incarnation)
            });
        });
        opened
            .await
            .inspect_err(|_| self.update(|state, _| state.accounting_failed()))
    }

    pub(super) async fn change_accounts<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Accounts) -> T + Send + 'static,
    ) -> Result<T> {
        let path = self.accounts.clone();
        spawn_blocking(move || Accounts::update(&path, change)).await?
    }
}
