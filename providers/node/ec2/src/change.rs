//! Tags and terminates instances, and only the cluster's own.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sdk::provider::{Termination, system};
use nodeferry_sdk::{Error, ErrorKind, NodeId, Pairs, Result};

use crate::api::{self, numbered, pair};
use crate::memory::{Memory, Tagged};
use crate::{Cluster, list, tags};

/// About a minute of waiting in all.
const PATIENCE_WITH_A_NEW_ID: u32 = 16;

fn own(cluster: &Cluster, memory: &mut Memory, ids: &[NodeId]) -> Result<BTreeSet<NodeId>> {
    let (mut own, unknown): (BTreeSet<_>, BTreeSet<_>) = ids
        .iter()
        .cloned()
        .partition(|id| memory.own.contains(id) || memory.is_new(id));
    let found = list::in_any_state(cluster, Some(unknown.iter().cloned().collect()))?;
    memory.see(&found);
    own.extend(
        found
            .into_iter()
            .map(|instance| instance.id)
            .filter(|id| unknown.contains(id)),
    );
    Ok(own)
}

/// Asks again while EC2 says that it does not know an instance that it has just launched.
fn change(
    cluster: &Cluster,
    memory: &Memory,
    action: &str,
    ids: &[NodeId],
    parameters: &Pairs,
) -> Result<()> {
    for attempt in 0..PATIENCE_WITH_A_NEW_ID {
        // The message names the unknown ones. An old one among them is left to the caller.
        let is_lagging = |error: &Error| {
            let mut named = ids
                .iter()
                .filter(|id| ids.len() == 1 || error.message.contains(id.as_str()))
                .peekable();
            api::code(error) == "InvalidInstanceID.NotFound"
                && named.peek().is_some()
                && named.all(|id| memory.is_new(id))
        };
        match api::call(&cluster.config, action, parameters, |_| Ok(())) {
            Err(error) if is_lagging(&error) => api::back_off(attempt),
            outcome => return outcome,
        }
    }
    let message = format!(
        "EC2 does not yet know an instance that it launched, so {action} failed. Try again"
    );
    Err(Error::new(ErrorKind::Other("lagging".to_owned()), message))
}

pub(crate) fn set_tags(cluster: &Cluster, id: &str, tags: &Pairs) -> Result<()> {
    let (stored, mut memory, ids) = (
        tags::to_stored(tags)?,
        Memory::load(&cluster.config)?,
        [id.to_owned()],
    );
    if own(cluster, &mut memory, &ids)?.is_empty() {
        return Err(Error::not_found(format!(
            "cluster {} has no instance {id}",
            cluster.name
        )));
    }
    if stored.is_empty() {
        return Ok(());
    }
    let mut parameters = numbered("ResourceId", &ids);
    for ((key, value), number) in stored.iter().zip(1..) {
        parameters.extend([
            pair(format!("Tag.{number}.Key"), key),
            pair(format!("Tag.{number}.Value"), value),
        ]);
    }
    change(cluster, &memory, "CreateTags", &ids, &parameters)?;
    let at = system::now();
    Memory::note(&cluster.config, |memory| {
        memory
            .tags
            .retain(|old| old.id != id || stored.iter().all(|(key, _)| *key != old.tag.0));
        memory.tags.extend(stored.iter().map(|tag| Tagged {
            at,
            id: id.to_owned(),
            tag: tag.clone(),
        }));
    });
    Ok(())
}

/// An id that is not the cluster's counts as gone.
pub(crate) fn terminate(cluster: &Cluster, ids: Vec<NodeId>) -> Result<Vec<Termination>> {
    let mut memory = Memory::load(&cluster.config)?;
    let own = Vec::from_iter(own(cluster, &mut memory, &ids)?);
    let mut errors = BTreeMap::new();
    let mut batches = vec![own.as_slice()];
    while let Some(batch) = batches.pop().filter(|batch| !batch.is_empty()) {
        let Err(error) = change(
            cluster,
            &memory,
            "TerminateInstances",
            batch,
            &numbered("InstanceId", batch),
        ) else {
            continue;
        };
        // One instance that is protected, or long gone, fails its whole batch. Halving finds it.
        let is_about_one = matches!(
            api::code(&error),
            "OperationNotPermitted" | "InvalidInstanceID.NotFound"
        );
        if is_about_one && batch.len() > 1 {
            batches.extend(batch.chunks(batch.len().div_ceil(2)));
        } else if api::code(&error) != "InvalidInstanceID.NotFound" {
            errors.extend(batch.iter().map(|id| (id.as_str(), error.clone())));
        }
    }
    let now = system::now();
    Memory::note(&cluster.config, |memory| {
        memory.terminated.extend(
            own.iter()
                .filter(|id| !errors.contains_key(id.as_str()))
                .map(|id| (id.clone(), now)),
        );
    });
    Ok(Termination::each(ids, |id| {
        errors.get(id).cloned().map_or(Ok(()), Err)
    }))
}
