//! A cluster's sync jobs.

use axum::Json;
use axum::extract::{Path, Query};
use nodeferry_jobs::{Flush, Flushed, JobStatus, Swap};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::clusters::Removal;
use super::{Caller, Problem, Reply, Route};
use crate::token::Role;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/clusters/{cluster}/jobs", Role::Read, list)
            .about("listJobs", "Show how each job stands, on each of its hops")
            .reply::<Vec<JobStatus>>(),
        Route::put("/v1/clusters/{cluster}/jobs/{job}", Role::Write, put)
            .about(
                "putJob",
                "Start or change a job, written as under `sync` in a config",
            )
            .reaches_beyond_cluster()
            .body::<Map<String, Value>>()
            .reply::<Vec<Swap>>(),
        Route::post("/v1/clusters/{cluster}/jobs/{job}", Role::Write, ensure)
            .about(
                "ensureJob",
                "Start a job unless one copies the same already. No job is changed or stopped",
            )
            .body::<Map<String, Value>>()
            .reply::<Vec<Swap>>(),
        Route::delete("/v1/clusters/{cluster}/jobs/{job}", Role::Write, delete)
            .about("deleteJob", "Flush a job, and stop it unless that fails")
            .query::<Removal>()
            .reply::<Vec<Flushed>>(),
        Route::post("/v1/clusters/{cluster}/flush", Role::Write, flush)
            .about(
                "flush",
                "Wait until every hop durably holds all that was written before now",
            )
            .body::<FlushOrder>()
            .reply::<Vec<Flushed>>(),
        Route::post("/v1/clusters/{cluster}/hint", Role::Write, hint)
            .about(
                "hint",
                "Pass word to the jobs' policies, and list the jobs that heard it",
            )
            .body::<Hint>()
            .reply::<Vec<String>>(),
        Route::post("/v1/clusters/{cluster}/rollback", Role::Write, roll_back)
            .about(
                "rollBack",
                "Return to the provider or policy that the last config or job replaced",
            )
            .body::<Rollback>()
            .reply::<Vec<Swap>>(),
    ]
}

#[derive(Deserialize)]
struct JobPath {
    job: String,
}

async fn list(caller: Caller) -> Reply<Json<Vec<JobStatus>>> {
    Ok(Json(caller.tenant()?.jobs(caller.cluster_name()?).await?))
}

async fn put(
    caller: Caller,
    Path(JobPath { job }): Path<JobPath>,
    Json(config): Json<Map<String, Value>>,
) -> Reply<Json<Vec<Swap>>> {
    Ok(Json(
        caller
            .tenant()?
            .put_job(caller.cluster_name()?, &job, config)
            .await?,
    ))
}

async fn ensure(
    caller: Caller,
    Path(JobPath { job }): Path<JobPath>,
    Json(config): Json<Map<String, Value>>,
) -> Reply<Json<Vec<Swap>>> {
    // A new job could name any of the tenant's files, which a held token must not reach.
    let may_add = caller.held_cluster().is_none() && caller.held_folder().is_none();
    Ok(Json(
        caller
            .tenant()?
            .ensure_job(caller.cluster_name()?, &job, config, may_add)
            .await?,
    ))
}

async fn delete(
    caller: Caller,
    Path(JobPath { job }): Path<JobPath>,
    Query(Removal { force }): Query<Removal>,
) -> Reply<Json<Vec<Flushed>>> {
    Ok(Json(
        caller
            .tenant()?
            .delete_job(caller.cluster_name()?, &job, force)
            .await?,
    ))
}

/// A hop that fails has an `error` in the reply.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Flush")]
pub(crate) struct FlushOrder {
    /// If given, only these jobs.
    pub(crate) jobs: Option<Vec<String>>,
}

async fn flush(
    caller: Caller,
    Json(FlushOrder { jobs }): Json<FlushOrder>,
) -> Reply<Json<Vec<Flushed>>> {
    Ok(Json(
        caller
            .tenant()?
            .flush(
                caller.cluster_name()?,
                &Flush {
                    jobs,
                    ..Flush::default()
                },
            )
            .await?,
    ))
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Hint {
    /// `finished` says that the folder at `path` is complete. Other names are a policy's own.
    pub(crate) name: String,
    /// Inside the job's folder.
    pub(crate) path: Option<String>,
    /// By id or address. If none, every node.
    pub(crate) node: Option<String>,
    /// If none, every job that has the node.
    pub(crate) job: Option<String>,
    /// Any JSON, of at most 64 KiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) value: Option<Value>,
}

async fn hint(
    caller: Caller,
    Json(Hint {
        name,
        path,
        node,
        job,
        value,
    }): Json<Hint>,
) -> Reply<Json<Vec<String>>> {
    let node = match node {
        Some(word) => Some(caller.cluster().await?.resolve(&word).await?.id),
        None => None,
    };
    let hint = nodeferry_jobs::Hint {
        name,
        path: path.map(String::into_bytes),
        node,
        job,
        value,
    };
    Ok(Json(
        caller.tenant()?.hint(caller.cluster_name()?, hint).await?,
    ))
}

/// With neither key, whatever was swapped last.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Rollback {
    /// The job whose policy goes back.
    pub(crate) job: Option<String>,
    /// The provider goes back.
    pub(crate) provider: bool,
}

async fn roll_back(
    caller: Caller,
    Json(Rollback { job, provider }): Json<Rollback>,
) -> Reply<Json<Vec<Swap>>> {
    let which = match (job, provider) {
        (None, false) => nodeferry_jobs::Rollback::Latest,
        (None, true) => nodeferry_jobs::Rollback::Provider,
        (Some(job), false) => nodeferry_jobs::Rollback::Job(job),
        (Some(_), true) => return Err(Problem::usage("give `job` or `provider`, and not both")),
    };
    Ok(Json(
        caller
            .tenant()?
            .roll_back(caller.cluster_name()?, &which)
            .await?,
    ))
}
