//! Committed checkpoints: listing them, and restoring the newest.

use axum::Json;
use axum::extract::Query;
use nodeferry_base::{Error, ErrorKind};
use nodeferry_cluster::checkpoints::{self, Listed, Restored};
use nodeferry_cluster::place::Place;
use nodeferry_sync::Cancel;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::copies::until_abandoned;
use super::{Caller, Problem, Reply, Route};
use crate::tenant::shown::Shown;
use crate::token::Role;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/clusters/{cluster}/checkpoints", Role::Read, list)
            .about(
                "listCheckpoints",
                "List committed checkpoints, by place, series and step",
            )
            .query::<Where>()
            .reply::<Vec<Listed>>(),
        Route::post("/v1/clusters/{cluster}/restore", Role::Write, restore)
            .about(
                "restore",
                "Copy the newest whole checkpoint of each series, verified, and wait",
            )
            .body::<RestoreOrder>()
            .reply::<Vec<Restored>>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Where {
    /// A bucket's URI, or a path in the tenant's folder. By default, each job's folder and bucket.
    place: Option<String>,
}

/// With neither key, each job that has `restore` set restores to its nodes.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Restore")]
pub(crate) struct RestoreOrder {
    /// A bucket's URI, or a path in the tenant's folder.
    from: Option<String>,
    /// The same, or `NODE:PATH` or `*:PATH`.
    to: Option<String>,
}

/// A token that is held to a cluster or a folder reaches only what that cluster's jobs do.
fn own_place(caller: &Caller, text: &str) -> Reply<Place> {
    if caller.held_cluster().is_some() || caller.held_folder().is_some() {
        return Err(Error::new(
            ErrorKind::Denied,
            "this token may name no place. Leave it out, for those of the jobs",
        )
        .into());
    }
    Ok(caller.tenant()?.rights().place(text)?)
}

async fn list(caller: Caller, Query(Where { place }): Query<Where>) -> Reply<Json<Vec<Listed>>> {
    let tenant = caller.tenant()?;
    let places = match place {
        Some(text) if caller.is_owner() => vec![own_place(&caller, &text)?],
        Some(text) => caller
            .cluster()
            .await
            .and(own_place(&caller, &text).map(|place| vec![place]))?,
        None => caller.cluster().await?.config().checkpoint_places(),
    };
    let _turn = tenant.quota().transfer("copy")?;
    let mut listed = Vec::new();
    for place in &places {
        listed.extend(checkpoints::list(place, &tenant.host(), None).await?);
    }
    listed
        .iter_mut()
        .for_each(|it| it.place = caller.show(&it.place));
    Ok(Json(listed))
}

async fn restore(caller: Caller, Json(order): Json<RestoreOrder>) -> Reply<Json<Vec<Restored>>> {
    let tenant = caller.tenant()?;
    // Every `up` asks, and must not fail at a quota that it has no use for.
    if order.from.is_none()
        && order.to.is_none()
        && caller
            .cluster()
            .await?
            .config()
            .sync
            .values()
            .all(|job| !job.restore)
    {
        return Ok(Json(Vec::new()));
    }
    let turn = tenant.quota().transfer("copy")?;
    let restored = match (order.from, order.to) {
        (None, None) => tenant.restore(caller.cluster_name()?).await?,
        (Some(from), Some(to)) => {
            let places = [own_place(&caller, &from)?, own_place(&caller, &to)?];
            caller.note(format!("{from} to {to}"));
            let mut restored = restore_once(&caller, places).await?;
            restored
                .texts()
                .into_iter()
                .for_each(|text| *text = caller.show(text));
            vec![restored]
        }
        _ => return Err(Problem::usage("give both `from` and `to`, or neither")),
    };
    restored
        .iter()
        .flat_map(|it| &it.transfers)
        .for_each(|it| turn.count(it.bytes));
    Ok(Json(restored))
}

/// A client that leaves stops it, and no file is torn.
async fn restore_once(caller: &Caller, [from, to]: [Place; 2]) -> Reply<Restored> {
    // The owner may have no cluster that opens, and needs none between a folder and a bucket.
    let needs_cluster = [&from, &to]
        .iter()
        .any(|place| matches!(place, Place::Node { .. }))
        || !caller.is_owner();
    let cluster = if needs_cluster {
        Some(caller.cluster().await?)
    } else {
        None
    };
    let host = caller.tenant()?.host();
    let cancel = Cancel::new();
    let work = checkpoints::restore(
        &from,
        &to,
        &host,
        cluster.as_deref().map(|cluster| cluster as _),
        &cancel,
    );
    Ok(until_abandoned(work, &cancel, caller).await?)
}
