//! One-off copies among nodes, buckets and the tenant's folder. No byte of them passes the client.

use std::num::NonZeroU64;
use std::pin::pin;
use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use nodeferry_base::Error;
use nodeferry_cluster::copy::{self, Account, Leg, Placement, Report, Transfer, Upload};
use nodeferry_cluster::place::Place;
use nodeferry_sync::{Cancel, Excludes, Links, Memory, Options, Throttle};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Caller, Problem, Reply, Route};
use crate::token::Role;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post("/v1/clusters/{cluster}/copies", Role::Write, copy)
            .about(
                "copy",
                "Copy or sync once, and wait. Each transfer of the reply has its own error",
            )
            .reaches_beyond_cluster()
            .body::<Order>()
            .reply::<Account>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Copy")]
struct Order {
    /// `NODE:PATH`, `NAMESPACE/POD:PATH`, `*:PATH`, a bucket's URI, or a path in the tenant's folder.
    from: String,
    /// A place like `from`. `{node}` in it stands for each node's id.
    to: String,
    #[serde(default)]
    mode: Mode,
    /// What to leave out, as in .gitignore.
    #[serde(default)]
    exclude: Vec<String>,
    /// With `sync`: remove what the source no longer has.
    #[serde(default)]
    delete: bool,
    /// Compare files by content, even where size and time agree.
    #[serde(default)]
    checksum: bool,
    /// With `sync`: the bucket to send the folder `to` on to.
    upload: Option<String>,
    /// The container, instead of each pod's default one.
    container: Option<String>,
    #[serde(default)]
    #[schemars(with = "String", extend("enum" = ["auto", "exec", "direct"]))]
    route: nodeferry_sync::Route,
    /// `check`, the default, keeps symbolic links and fails for a relative one that would lead nowhere in
    /// the copy. `keep` does not fail. `follow` copies what they lead to, from a node only.
    #[schemars(with = "Option<String>", extend("enum" = ["check", "keep", "follow", null]))]
    links: Option<Links>,
    /// The most bytes a second, over all nodes together.
    bandwidth: Option<NonZeroU64>,
    /// Make the copy durable before replying.
    #[serde(default)]
    fsync: bool,
    /// List what would change, and change nothing.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "CopyMode")]
enum Mode {
    /// As `cp -a`.
    #[default]
    Cp,
    /// Make `to` hold what `from` holds.
    Sync,
}

impl Order {
    fn parse(
        self,
        memory: Option<Memory>,
        place: impl Fn(String) -> Reply<Place>,
    ) -> Reply<(Transfer, Option<Upload>)> {
        if self.mode == Mode::Cp && (self.delete || self.upload.is_some()) {
            return Err(Problem::usage(
                "`delete` and `upload` are only for a sync. Set `mode` to \"sync\"",
            ));
        }
        let excludes =
            Excludes::new(self.exclude).map_err(|error| Problem::usage(error.to_string()))?;
        let transfer = Transfer {
            source: place(self.from)?,
            destination: place(self.to)?,
            placement: if self.mode == Mode::Cp {
                Placement::Inside
            } else {
                Placement::Onto
            },
            container: self.container,
            options: Options {
                excludes: excludes.charged(memory.as_ref()).map_err(Error::from)?,
                memory,
                delete: self.delete,
                checksum: self.checksum,
                links: self.links.unwrap_or(Links::Check),
                route: self.route,
                throttle: self.bandwidth.map(Throttle::new),
                fsync: self.fsync,
                ..Options::default()
            },
            dry_run: self.dry_run,
        };
        transfer.check()?;
        let bucket = self.upload.map(place).transpose()?;
        let upload = bucket
            .map(|bucket| Upload::after(&transfer, bucket))
            .transpose()?;
        Ok((transfer, upload))
    }
}

async fn copy(caller: Caller, Json(order): Json<Order>) -> Reply<Response> {
    let started = Instant::now();
    let tenant = caller.tenant()?;
    let dry_run = order.dry_run;
    let places = format!("{} to {}", order.from, order.to);
    let (transfer, upload) = order.parse(tenant.quota().budget().memory(), |text| {
        Ok(tenant.rights().place(&text)?)
    })?;
    // Only now, since a bucket's address may have been refused for holding a key.
    caller.note(places);
    let turn = tenant.quota().transfer("copy")?;
    // The owner may have no cluster that opens, and needs none between a folder and a bucket.
    let needs_cluster = transfer.names_nodes() || !caller.is_owner();
    let cluster = if needs_cluster {
        Some(caller.cluster().await?)
    } else {
        None
    };
    let host = tenant.host();
    let cancel = Cancel::new();
    let source = transfer.source.clone();
    let destination = transfer.destination.clone();
    let legs = transfer
        .plan(&host, cluster.as_deref().map(|cluster| cluster as _))
        .await;
    let legs = legs.map_err(|error| source.explain(destination.explain(error)))?;
    let copied = run(legs, &cancel, &caller).await;
    let uploaded = match upload {
        Some(upload) if !cancel.is_cancelled() => {
            run(upload.plan(&host, &copied).await?, &cancel, &caller)
                .await
                .pop()
        }
        _ => None,
    };
    // A dry run may name millions of paths, and writing those out would hold up other tenants.
    let reply = move || {
        for leg in copied.iter().chain(&uploaded) {
            leg.charge
                .iter()
                .for_each(|charge| caller.hold(charge.clone()));
        }
        let mut account = Account::new(&copied, uploaded.as_ref(), dry_run, started.elapsed());
        turn.count(if dry_run { 0 } else { account.totals.bytes });
        // What was copied stays, and the same request takes up the rest.
        let mut errors = copied.into_iter().filter_map(|leg| leg.error);
        if let Some(error) = errors.find(|error| error.quota().is_some()) {
            return Err(error.into());
        }
        for leg in account.transfers.iter_mut().chain(&mut account.upload) {
            leg.warnings
                .iter_mut()
                .chain(&mut leg.error)
                .for_each(|text| *text = caller.show(text));
        }
        Ok(Json(account).into_response())
    };
    tokio::task::spawn_blocking(reply)
        .await
        .map_err(Problem::internal)?
}

/// A client that leaves stops it as Ctrl-C does: no file is torn, and a later sync finishes it.
async fn run(legs: Vec<Leg>, cancel: &Cancel, caller: &Caller) -> Vec<Report> {
    let mut reports =
        until_abandoned(copy::run(legs, cancel).collect::<Vec<_>>(), cancel, caller).await;
    reports.sort_by(|a, b| a.node.cmp(&b.node));
    reports
}

/// Runs `work` to its end, and cancels it if the client leaves or the caller's rights end.
pub(super) async fn until_abandoned<T>(
    work: impl Future<Output = T>,
    cancel: &Cancel,
    caller: &Caller,
) -> T {
    let mut work = pin!(work);
    tokio::select! {
        done = &mut work => return done,
        () = caller.abandoned() => {}
        () = caller.ended() => {}
    }
    cancel.cancel();
    work.await
}
