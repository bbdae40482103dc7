//! The clusters that a tenant keeps on the server.

use axum::Json;
use axum::extract::Query;
use nodeferry_jobs::{Flushed, Swap};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Caller, Reply, Route};
use crate::tenant::ClusterOverview;
use crate::terms::secret;
use crate::token::Role;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/clusters", Role::Read, list)
            .about("listClusters", "List the clusters")
            .filters_clusters()
            .reply::<Vec<Summary>>(),
        Route::get("/v1/clusters/{cluster}", Role::Read, get)
            .about("getCluster", "Show a cluster, with its config")
            .reply::<Whole>(),
        Route::put("/v1/clusters/{cluster}", Role::Write, put)
            .about(
                "putCluster",
                "Make or change a cluster from a config, and run its jobs. It creates no node",
            )
            .reaches_beyond_cluster()
            .query::<Replacement>()
            .body::<Map<String, Value>>()
            .reply::<Changed>(),
        Route::delete("/v1/clusters/{cluster}", Role::Write, delete)
            .about(
                "deleteCluster",
                "Flush a cluster that has no nodes of its own, and forget it. Files stay",
            )
            .query::<Removal>()
            .reply::<Vec<Flushed>>(),
    ]
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ClusterSummary")]
pub(crate) struct Summary {
    pub(crate) name: String,
    /// As the config names it. None unless the cluster is open.
    pub(crate) provider: Option<String>,
    pub(crate) provider_digest: Option<String>,
    pub(crate) jobs: Vec<String>,
    /// Why the cluster cannot be opened, so that its jobs do not run.
    pub(crate) error: Option<String>,
}

impl Summary {
    fn of(
        caller: &Caller,
        ClusterOverview {
            name,
            cluster,
            error,
            ..
        }: ClusterOverview,
    ) -> Reply<Self> {
        let jobs = caller
            .tenant()?
            .record(&name)
            .map(|record| record.job_names())
            .unwrap_or_default();
        let plugin = cluster.map(|cluster| cluster.provider().plugin().clone());
        let named = plugin.map(|plugin| (plugin.source().to_string(), plugin.digest().to_owned()));
        let (provider, provider_digest) = named.unzip();
        Ok(Self {
            name,
            provider,
            provider_digest,
            jobs,
            error,
        })
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Cluster")]
pub(crate) struct Whole {
    #[serde(flatten)]
    pub(crate) summary: Summary,
    /// As it was put, with every job in `sync`, and null in each `$secret`. None for a read token.
    pub(crate) config: Option<Value>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ChangedCluster")]
pub(crate) struct Changed {
    #[serde(flatten)]
    pub(crate) summary: Summary,
    /// One for each job, and for a provider that was swapped.
    pub(crate) swaps: Vec<Swap>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Removal {
    /// Check and flush nothing: what has not yet been copied stays where it is.
    #[serde(default)]
    pub(super) force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Replacement {
    /// Stop no job: those that the config lacks stay, and one that it points elsewhere is refused.
    #[serde(default)]
    keep_jobs: bool,
}

async fn list(caller: Caller) -> Reply<Json<Vec<Summary>>> {
    let seen = caller
        .tenant()?
        .overview()
        .into_iter()
        .filter(|cluster| caller.sees(&cluster.name));
    Ok(Json(
        seen.map(|cluster| Summary::of(&caller, cluster))
            .collect::<Reply<_>>()?,
    ))
}

async fn get(caller: Caller) -> Reply<Json<Whole>> {
    let tenant = caller.tenant()?;
    let name = caller.cluster_name()?;
    let config = tenant
        .record(name)?
        .document()
        .filter(|_| caller.role() >= Role::Write)
        .map(secret::hidden);
    // A failure shows in the summary.
    _ = tenant.cluster(name).await;
    Ok(Json(Whole {
        summary: Summary::of(&caller, tenant.overview_of(name.to_owned()))?,
        config,
    }))
}

async fn put(
    caller: Caller,
    Query(Replacement { keep_jobs }): Query<Replacement>,
    Json(config): Json<Map<String, Value>>,
) -> Reply<Json<Changed>> {
    let tenant = caller.tenant()?;
    let name = caller.cluster_name()?;
    let swaps = if keep_jobs {
        tenant.put_cluster_keeping_jobs(name, config).await?
    } else {
        tenant.put_cluster(name, config).await?
    };
    Ok(Json(Changed {
        summary: Summary::of(&caller, tenant.overview_of(name.to_owned()))?,
        swaps,
    }))
}

async fn delete(
    caller: Caller,
    Query(Removal { force }): Query<Removal>,
) -> Reply<Json<Vec<Flushed>>> {
    Ok(Json(
        caller
            .tenant()?
            .delete_cluster(caller.cluster_name()?, force)
            .await?,
    ))
}
