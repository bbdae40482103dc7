//! Checks a policy's answer against its job.

use std::fmt::Display;

use super::vocabulary::Controls;
use super::{Action, Decision, Hold, Hop, Job, JobPath, Place, Prune, Transfer};
use crate::bindings::time;
use crate::bindings::wit::policy_types as wit;
use crate::error::{ErrorKind, Failure};
use crate::limits::check_state;
use crate::text::quoted;

const MOST_ACTIONS: usize = 10_000;

pub(super) fn refused(fault: impl Display) -> Failure {
    ErrorKind::BadReply.because(format!("its decision was refused: {fault}"))
}

pub(super) fn check(
    decision: wit::Decision,
    controls: Controls,
    job: &Job,
) -> Result<Decision, Failure> {
    check_state(&decision.state)?;
    if decision.actions.len() > MOST_ACTIONS {
        return Err(refused(format!("it has more than {MOST_ACTIONS} actions")));
    }
    let mut actions = Vec::with_capacity(decision.actions.len());
    for action in decision.actions {
        actions.push(match action {
            wit::Action::Transfer(asked) => Action::Transfer(transfer(asked, job)?),
            wit::Action::Hold(asked) => Action::Hold(hold(asked)?),
            wit::Action::Prune(asked) => Action::Prune(prune(asked, job)?),
            wit::Action::Other(unknown) => {
                tracing::debug!("ignoring the unknown action {}", quoted(&unknown.name));
                continue;
            }
        });
    }
    Ok(Decision {
        actions,
        wake_at: decision.wake_at.map(time),
        state: decision.state,
        controls,
    })
}

pub(super) fn paths(texts: &[String]) -> Result<Vec<JobPath>, Failure> {
    texts
        .iter()
        .map(|text| text.parse().map_err(refused))
        .collect()
}

fn transfer(transfer: wit::Transfer, job: &Job) -> Result<Transfer, Failure> {
    let hop = match transfer.hop {
        wit::Hop::NodeToDriver if job.hops.contains(&Hop::NodeToBucket) => Hop::NodeToBucket,
        wit::Hop::DriverToNode if job.hops.contains(&Hop::BucketToNode) => Hop::BucketToNode,
        wit::Hop::NodeToDriver => Hop::NodeToDriver,
        wit::Hop::DriverToNode => Hop::DriverToNode,
        wit::Hop::DriverToBucket => Hop::DriverToBucket,
        wit::Hop::BucketToDriver => Hop::BucketToDriver,
        wit::Hop::Other(name) => return Err(refused(format!("there is no hop {}", quoted(&name)))),
    };
    if !job.hops.contains(&hop) {
        return Err(refused(format!("the job has no hop {hop}")));
    }
    if transfer.group && transfer.paths.is_none() {
        return Err(refused("a group must name its folders"));
    }
    Ok(Transfer {
        hop,
        node: transfer
            .node
            .map(|id| id.parse().map_err(refused))
            .transpose()?,
        paths: transfer.paths.as_deref().map(paths).transpose()?,
        group: transfer.group,
        urgent: transfer.urgent,
        force: transfer.force,
    })
}

fn hold(hold: wit::Hold) -> Result<Hold, Failure> {
    for text in hold.markers.iter().chain([&hold.folders]) {
        JobPath::from_bytes(text.as_bytes()).map_err(refused)?;
    }
    match hold.markers.iter().find(|marker| marker.contains('/')) {
        Some(marker) => Err(refused(format!(
            "the marker {} is not one file name",
            quoted(marker)
        ))),
        None => Ok(Hold {
            folders: hold.folders,
            markers: hold.markers,
        }),
    }
}

fn prune(prune: wit::Prune, job: &Job) -> Result<Prune, Failure> {
    let place = |place| {
        let place = match place {
            wit::Place::Node => Place::Node,
            wit::Place::Driver => Place::Driver,
            wit::Place::Bucket => Place::Bucket,
            wit::Place::Other(name) => {
                return Err(refused(format!("there is no place {}", quoted(&name))));
            }
        };
        if job.may_prune.contains(&place) {
            return Ok(place);
        }
        let fault = format!(
            "it may not prune on the {place}. To allow it, add to the job: prune: [{place}]"
        );
        Err(Failure {
            kind: ErrorKind::Denied,
            ..refused(fault)
        })
    };
    Ok(Prune {
        places: prune
            .places
            .into_iter()
            .map(place)
            .collect::<Result<_, _>>()?,
        paths: paths(&prune.paths)?,
    })
}
