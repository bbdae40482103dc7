//! Changes worker groups as Ray's own autoscaler does, but only at the version that was read.

use std::collections::BTreeMap;

use nodeferry_sdk::provider::Termination;
use nodeferry_sdk::{Error, NodeId, Result, Value, json};
use serde::de::IgnoredAny;

use crate::config::refuse;
use crate::conflict::until_no_conflict;
use crate::observed::{Group, Member, Observed};
use crate::target::Target;
use crate::{admission, objects};

impl Observed {
    pub(crate) fn check_scalable(&self) -> Result<()> {
        if !self.autoscales() {
            return self.check_queue_allows_resizing();
        }
        refuse(
            "KubeRay's own autoscaler decides this RayCluster's workers, and would undo the change. To scale it \
             from here, turn that off (enable_autoscaling, or enableInTreeAutoscaling)",
        )
    }

    /// The operations that resize a group. The operator would clamp `replicas` if the bounds stayed.
    pub(crate) fn resize(&self, group: &Group, replicas: usize, victims: &[&Member]) -> Vec<Value> {
        let doomed = self.leaving(group).chain(victims.iter().copied());
        let counts =
            ["replicas", "minReplicas", "maxReplicas"].map(|key| set(group, key, json!(replicas)));
        counts.into_iter().chain([list(group, doomed)]).collect()
    }

    /// Fails with `Conflict` if the RayCluster has changed since.
    pub(crate) fn patch(&self, target: &Target, mut operations: Vec<Value>) -> Result<()> {
        if operations.is_empty() {
            return Ok(());
        }
        let version = &self.object["metadata"]["resourceVersion"];
        operations.insert(
            0,
            json!({"op": "test", "path": "/metadata/resourceVersion", "value": version}),
        );
        target
            .ray_clusters()
            .json_patch::<IgnoredAny>(&target.name, &operations.into())
            .map(drop)
    }
}

fn set(group: &Group, key: &str, value: Value) -> Value {
    json!({"op": "add", "path": format!("/spec/workerGroupSpecs/{}/{key}", group.index), "value": value})
}

fn list<'a>(group: &Group, doomed: impl IntoIterator<Item = &'a Member>) -> Value {
    let names: Vec<_> = doomed.into_iter().map(|member| &member.node.id).collect();
    set(group, "scaleStrategy", json!({"workersToDelete": names}))
}

/// Whether the operator has deleted every listed pod. If so, the names of those that are gone are
/// taken off the lists, which the operator does not do.
pub(crate) fn settle(target: &Target) -> Result<bool> {
    until_no_conflict(|| {
        let Some(observed) = target.observe()? else {
            return Ok(true);
        };
        let is_safe = observed.is_safe_to_scale();
        if is_safe && target.config.manages() && !observed.autoscales() {
            let is_gone = |name: &String| {
                observed
                    .members
                    .iter()
                    .all(|member| member.node.id != *name)
            };
            let stale = observed
                .groups
                .iter()
                .filter(|group| group.listed.iter().any(is_gone));
            observed.patch(
                target,
                stale
                    .map(|group| list(group, observed.leaving(group)))
                    .collect(),
            )?;
        }
        Ok(is_safe)
    })
}

pub(crate) fn terminate(target: &Target, ids: Vec<NodeId>) -> Result<Vec<Termination>> {
    let mut refusals = until_no_conflict(|| {
        let Some(observed) = target.observe()? else {
            return Ok(BTreeMap::new());
        };
        match plan(&observed, &ids, || {
            objects::expected_pods(target, &observed)
        })? {
            Plan::Everything => objects::delete_outermost(target).map(|()| BTreeMap::new()),
            Plan::Workers {
                operations,
                refusals,
            } => observed.patch(target, operations).map(|()| refusals),
        }
    })?;
    Ok(Termination::each(ids, |id| {
        refusals.remove(id).map_or(Ok(()), Err)
    }))
}

pub(crate) enum Plan {
    /// The head ends only with the RayCluster: the operator would replace it.
    Everything,
    Workers {
        operations: Vec<Value>,
        refusals: BTreeMap<NodeId, Error>,
    },
}

/// `expected_pods` gives the count that an AppWrapper insists on, if there is one.
pub(crate) fn plan(
    observed: &Observed,
    ids: &[NodeId],
    expected_pods: impl FnOnce() -> Result<Option<usize>>,
) -> Result<Plan> {
    let living = observed.members.iter().filter(|member| member.lives());
    let (chosen, spared): (Vec<_>, Vec<_>) =
        living.partition(|member| ids.contains(&member.node.id));
    let names_head = observed
        .members
        .iter()
        .any(|member| member.is_head && ids.contains(&member.node.id));
    if spared.is_empty() && names_head {
        return Ok(Plan::Everything);
    }

    let mut refusals = BTreeMap::new();
    for member in chosen.iter().filter(|member| member.group.is_none()) {
        let message = if member.is_head {
            "the head ends only with the whole cluster, which would end the nodes that remain. Use `down` with \
             no NODE, once those can end too"
        } else {
            "its worker group is no longer in the RayCluster, so the operator will not end it. Use `down` with \
             no NODE, or `kubectl delete pod`"
        };
        refusals.insert(member.node.id.clone(), Error::invalid_config(message));
    }
    let mut cuts = Vec::new();
    for group in &observed.groups {
        let victims: Vec<_> = chosen
            .iter()
            .copied()
            .filter(|member| member.group == Some(group.index))
            .collect();
        match observed
            .check_scalable()
            .and_then(|()| whole_replicas(group, &victims, &spared))
        {
            Ok(0) => {}
            Ok(fewer) => cuts.push(Cut {
                group,
                fewer,
                victims,
            }),
            Err(error) => refuse_all(&mut refusals, &victims, &error),
        }
    }
    let victims: Vec<_> = cuts
        .iter()
        .flat_map(|cut| cut.victims.iter().copied())
        .collect();
    if !victims.is_empty()
        && let Some(expected) = expected_pods()?
    {
        let refused = chosen
            .iter()
            .filter(|member| refusals.contains_key(&member.node.id));
        let remaining: Vec<_> = spared.iter().chain(refused).copied().collect();
        if let Err(error) = admission::check_wrapper_allows(expected, &victims, &remaining) {
            refuse_all(&mut refusals, &victims, &error);
            cuts.clear();
        }
    }
    // The cluster has no head just now, and its last pods can end only with it.
    if spared.is_empty() && !refusals.is_empty() {
        return Ok(Plan::Everything);
    }
    let resize = |cut: &Cut<'_>| {
        observed.resize(
            cut.group,
            cut.group.replicas.saturating_sub(cut.fewer),
            &cut.victims,
        )
    };
    Ok(Plan::Workers {
        operations: cuts.iter().flat_map(resize).collect(),
        refusals,
    })
}

/// The pods to take from one group.
struct Cut<'a> {
    group: &'a Group,
    /// How many replicas they are.
    fewer: usize,
    victims: Vec<&'a Member>,
}

fn refuse_all(refusals: &mut BTreeMap<NodeId, Error>, victims: &[&Member], error: &Error) {
    refusals.extend(
        victims
            .iter()
            .map(|victim| (victim.node.id.clone(), error.clone())),
    );
}

/// For part of a replica the operator would delete the rest too, whose files have not been flushed.
fn whole_replicas(group: &Group, victims: &[&Member], spared: &[&Member]) -> Result<usize> {
    let splits = |victim: &&Member| {
        victim.replica.is_some() && spared.iter().any(|other| other.replica == victim.replica)
    };
    if victims.len().is_multiple_of(group.hosts) && !victims.iter().any(splits) {
        return Ok(victims.len() / group.hosts);
    }
    refuse(format!(
        "each replica of group {} has {} pods, which end only together. Name them all",
        group.name, group.hosts
    ))
}
