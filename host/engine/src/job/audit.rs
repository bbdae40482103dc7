//! Adds to a flush the nodes that it could not reach: see [`accounts`](super::accounts).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nodeferry_runtime::policy::Hop;
use nodeferry_runtime::{Filter, NodeId};
use tokio::task::spawn_blocking;

use super::accounts::{Accounts, Evidence, Finding};
use super::flush::{Flush, Flushed};
use super::lane::Lane;
use super::link::Far;
use super::running::{Job, Mode};
use super::status::{Backlog, LaneId};
use crate::Result;
use crate::cluster::NodeKey;
use crate::place::Nodes;
use crate::state::Record;

impl Job {
    /// Completes what a flush of the job's lanes came to.
    pub(super) async fn audit(&self, flush: &Flush, flushed: &mut Vec<Flushed>) {
        if self.plan.job.hops.first() != Some(&Hop::NodeToDriver) {
            return;
        }
        let lane = |node| LaneId { hop: Hop::NodeToDriver, node };
        let findings = match self.examine(flush, flushed).await {
            Ok(findings) => findings,
            Err(error) => {
                let error = format!("cannot list the nodes, so some may be left out: {error}");
                return flushed.push(Flushed::failure(self.plan.name(), lane(None), error));
            }
        };
        let ended = |finding: &Finding| matches!(finding, Finding::Ended { .. } | Finding::Closed);
        let living: BTreeSet<_> =
            findings.iter().filter(|(_, it)| !ended(it)).map(|(node, _)| node.clone()).collect();
        for (node, finding) in findings {
            let lane = lane(Some(node.clone()));
            let has_failed = |hop: &Flushed| hop.lane == lane && hop.error.is_some();
            // That a node which has ended does not answer is no news of its own.
            if ended(&finding) && !living.contains(&node) && !self.is_listed(&lane) {
                flushed.retain(|hop| !has_failed(hop));
            }
            let lost = match &finding {
                Finding::Closed => continue,
                Finding::Unflushed { .. } if flushed.iter().any(has_failed) => continue,
                Finding::Unflushed { .. } => false,
                Finding::Restarted | Finding::Ended { .. } => true,
            };
            let error = self.describe(&lane, finding);
            flushed.push(Flushed { lost, ..Flushed::failure(self.plan.name(), lane, error) });
        }
    }

    fn is_listed(&self, id: &LaneId) -> bool {
        let lane = self.state.lock().lanes.get(id).cloned();
        lane.is_some_and(|lane| lane.state.lock().is_listed())
    }

    async fn examine(&self, flush: &Flush, flushed: &[Flushed]) -> Result<Vec<(NodeId, Finding)>> {
        self.save_accounts().await?;
        let only = self.audited_nodes(flush).await?;
        if only.as_ref().is_some_and(BTreeSet::is_empty) {
            return Ok(Vec::new());
        }
        let cluster = &self.context.cluster;
        let ids = only.clone().map(Vec::from_iter);
        let nodes = cluster.nodes(Filter { ids, include_terminated: true, ..Filter::default() }).await?;
        let mut history = cluster.history().await?;
        if cluster.config().selection.selector.is_some() {
            history.launched.clear();
        }
        let succeeded: BTreeSet<_> =
            flushed.iter().filter(|hop| hop.error.is_none()).map(|hop| &hop.lane).collect();
        let mut sources = BTreeMap::new();
        for lane in self.lanes().iter().filter(|lane| succeeded.contains(&lane.id)) {
            sources.extend(lane.id.node.clone().map(|node| (node, lane.state.lock().incarnation)));
        }
        let evidence =
            Evidence { nodes, history, only, covers_unmet: self.covers_unmet_nodes(), flushed: sources };
        self.change_accounts(move |accounts| accounts.audit(&evidence)).await
    }

    /// None is every node that the job has or had.
    async fn audited_nodes(&self, flush: &Flush) -> Result<Option<BTreeSet<NodeId>>> {
        let named = flush.nodes.clone().filter(|_| !flush.whole_cluster).map(BTreeSet::from_iter);
        let Some((Nodes::One(word), _)) = &self.plan.nodes else { return Ok(named) };
        let mut own: BTreeSet<_> = self.change_accounts(|accounts| accounts.ids().cloned().collect()).await?;
        own.extend(word.parse::<NodeId>());
        own.retain(|node| named.as_ref().is_none_or(|named| named.contains(node)));
        Ok(Some(own))
    }

    /// A job that was started for the occasion, by `sync --watch` or for one trial, does not answer
    /// for what befell nodes before that.
    fn covers_unmet_nodes(&self) -> bool {
        let is_for_one_node = matches!(self.plan.nodes, Some((Nodes::One(_), _)));
        let config = self.context.cluster.config();
        let is_configured =
            config.sync.get(self.plan.name()).is_some_and(|job| job.from == self.plan.config.from);
        is_configured && !(is_for_one_node && self.context.mode == Mode::Watch)
    }

    /// Opens an account for each node that was met since the last call.
    pub(super) async fn save_accounts(&self) -> Result<()> {
        let is_news = |lane: &Arc<Lane>| {
            lane.id.hop == Hop::NodeToDriver && !std::mem::replace(&mut lane.state.lock().is_accounted, true)
        };
        let lanes: Vec<_> = self.lanes().into_iter().filter(is_news).collect();
        if lanes.is_empty() {
            return Ok(());
        }
        let covers_unmet = self.covers_unmet_nodes();
        let met = lanes.clone();
        let opened = self.change_accounts(move |accounts| {
            for lane in met {
                let Far::Node { member, .. } = &lane.link.far else { continue };
                let overlooked = member.node.restarts.filter(|_| !covers_unmet).unwrap_or(0);
                accounts.open(NodeKey::from(&member.node), overlooked, lane.state.lock().first_incarnation);
            }
        });
        opened.await.inspect_err(|_| lanes.iter().for_each(|lane| lane.state.lock().is_accounted = false))
    }

    pub(super) async fn change_accounts<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Accounts) -> T + Send + 'static,
    ) -> Result<T> {
        let path = self.accounts.clone();
        spawn_blocking(move || Accounts::update(&path, change)).await?
    }

    fn describe(&self, lane: &LaneId, finding: Finding) -> String {
        const ONCE: &str = "This is reported once: run the command again to go on";
        let because =
            |reason: Option<String>| reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        match finding {
            Finding::Unflushed { reason } => {
                format!("it cannot be flushed now{}. Try again once it runs", because(reason))
            }
            Finding::Restarted => {
                format!(
                    "it was restarted, which wiped the job's folder: what it had not sent by then is lost. {ONCE}"
                )
            }
            Finding::Ended { reason } => {
                let last =
                    self.hops().into_iter().find(|hop| hop.lane == *lane).and_then(|hop| hop.outstanding);
                let missing = match last.filter(|last| last.files > 0) {
                    Some(Backlog { files, paths, .. }) => {
                        let more = if files > paths.len() as u64 { ", …" } else { "" };
                        format!(
                            "it had not sent {}{more}, nor anything that it wrote after it was last seen",
                            paths.join(", ")
                        )
                    }
                    None => "what it wrote after its last pass is lost".to_owned(),
                };
                format!("it ended{} without a last flush, and {missing}. {ONCE}", because(reason))
            }
            Finding::Closed => String::new(),
        }
    }
}
