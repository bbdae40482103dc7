//! Nodes that were left running when their cluster was deleted. They count against the quota until a
//! cluster of the same name and provider lists them again.

use std::time::Duration;

use nodeferry_base::Result;
use nodeferry_cluster::Filter;
use tokio::time::timeout;

use super::shelf::Shelf;
use super::{Home, Tenant};
use crate::store::record::{Abandoned, ClusterRecord};

/// A forced deletion must not wait long for a provider that may be the reason for it.
const PATIENCE: Duration = Duration::from_secs(5);

impl Tenant {
    /// Call it before a cluster is deleted unchecked.
    pub(super) async fn abandon_nodes(&self, name: &str) -> Result<()> {
        let Home::Server(shelf) = &self.home else {
            return Ok(());
        };
        // A listing brings the quota's count up to date. Without one, its last count stands.
        _ = timeout(PATIENCE, async {
            self.cluster(name).await?.nodes(Filter::default()).await
        })
        .await;
        let nodes = self.quota.nodes_of(name);
        let provider = self.record(name)?.provider();
        if nodes == 0 {
            return Ok(());
        }
        let _committing = self.committing.lock().await;
        let mut all = shelf.abandoned.read().clone();
        all.retain(|other| other.cluster != name || other.provider != provider);
        all.push(Abandoned {
            cluster: name.to_owned(),
            provider,
            nodes,
        });
        self.set_abandoned(shelf, all).await
    }

    /// Call it once `record` is stored, and while committing.
    pub(super) async fn reclaim_nodes(
        &self,
        shelf: &Shelf,
        name: &str,
        record: &ClusterRecord,
    ) -> Result<()> {
        let (own, others): (Vec<_>, Vec<_>) = (shelf.abandoned.read().iter().cloned())
            .partition(|left| left.cluster == name && left.provider == record.provider());
        let Some(Abandoned { nodes, .. }) = own.first() else {
            return Ok(());
        };
        self.quota.set_nodes_of(name, *nodes);
        self.set_abandoned(shelf, others).await
    }

    async fn set_abandoned(&self, shelf: &Shelf, all: Vec<Abandoned>) -> Result<()> {
        shelf.store.set_abandoned(&self.name, all.clone()).await?;
        *shelf.abandoned.write() = all;
        self.quota.set_abandoned(shelf.abandoned_nodes());
        Ok(())
    }
}
