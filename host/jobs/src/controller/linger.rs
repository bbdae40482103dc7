//! Lets a pod whose command has ended exit, once it has been flushed.
//!
//! Such a pod makes a folder with a known name, and waits for that to go.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use nodeferry_base::Result;
use nodeferry_runtime::Connection;
use nodeferry_sync::{Cancel, Location};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Controller;
use crate::flush::{Flush, Flushed};
use crate::members::Member;

/// Every container of a pod can write here, even with a read-only root.
const SIGNAL: &str = "/dev/shm/nodeferry-ended";
const PATIENCE: Duration = Duration::from_secs(5);

impl Controller {
    /// Returns the pods of `flush` that are waiting for one. None is let go by a flush of only some jobs.
    pub(super) async fn lingering(&self, flush: &Flush) -> Vec<Arc<Member>> {
        let mut pulling = self.entries();
        pulling.retain(|entry| entry.job.plan.first_hop().is_from_nodes());
        let mut pods = self.members.lock().await.all();
        pods.retain(|member| {
            let id = &member.node.id;
            matches!(member.node.connection, Some(Connection::Pod(_)))
                && flush.jobs.is_none()
                && flush.nodes.as_ref().is_none_or(|nodes| nodes.contains(id))
                && pulling.iter().any(|entry| entry.job.has_node(id))
        });
        let has_ended = async |member: Arc<Member>| {
            let answer = timeout(
                PATIENCE,
                on_signal(&member, |signal| Ok(signal.is_folder())),
            )
            .await;
            matches!(answer, Ok(Ok(true))).then_some(member)
        };
        join_all(pods.into_iter().map(has_ended))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// Flushes, in the background, the pods that are waiting for that.
    pub(super) fn flush_lingering(self: &Arc<Self>) {
        let Ok(turn) = Arc::clone(&self.releasing).try_lock_owned() else {
            return;
        };
        let this = Arc::clone(self);
        let flush = async move {
            let _turn = turn;
            let nodes: Vec<_> = this
                .lingering(&Flush::default())
                .await
                .iter()
                .map(|member| member.node.id.clone())
                .collect();
            if nodes.is_empty() {
                return;
            }
            for hop in this
                .flush(&Flush {
                    nodes: Some(nodes),
                    leaving: true,
                    ..Flush::default()
                })
                .await
            {
                hop.error
                    .iter()
                    .chain(&hop.warnings)
                    .for_each(|text| tracing::warn!("{hop}: as its command ended: {text}"));
            }
        };
        tokio::spawn(tracing::Instrument::in_current_span(
            self.context.halt.clone().run_until_cancelled_owned(flush),
        ));
    }

    /// A pod that cannot be told exits at its own limit, so a failure only costs time.
    pub(super) async fn let_exit(&self, ended: &[Arc<Member>], flushed: &[Flushed]) {
        let is_safe =
            |member: &&Arc<Member>| !flushed.iter().any(|hop| hop.endangers(&member.node.id));
        let safe: Vec<_> = ended.iter().filter(is_safe).collect();
        for entry in self.entries() {
            for member in &safe {
                entry.job.finish_node(&member.node).await;
            }
        }
        let tell = |member| {
            timeout(
                PATIENCE,
                on_signal(member, |signal| signal.remove_if_empty(&Cancel::new())),
            )
        };
        join_all(safe.into_iter().map(|member| tell(member))).await;
    }
}

async fn on_signal<T: Send + 'static>(
    member: &Member,
    call: fn(&Location) -> nodeferry_sync::Result<T>,
) -> Result<T> {
    let signal = member.link()?.location(Path::new(SIGNAL)).await?;
    Ok(spawn_blocking(move || call(&signal)).await??)
}
