//! The server as a whole: who is calling, its tenants, and its audit log.

use axum::Json;
use axum::extract::Query;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Caller, Problem, Reply, Route};
use crate::audit;
use crate::tenant::Reloaded;
use crate::token::{Role, Token};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/whoami", Role::Read, whoami)
            .about("whoami", "Say what the caller's token stands for")
            .for_any_token()
            .reply::<Whoami>(),
        Route::get("/v1/tenants", Role::Operator, tenants)
            .about("listTenants", "List the tenants that are in force")
            .reply::<Vec<TenantRecord>>(),
        Route::get("/v1/audit", Role::Operator, audit)
            .about(
                "readAudit",
                "Read who did what, and through which plugins, oldest first",
            )
            .query::<audit::Query>()
            .reply::<Vec<audit::Numbered>>(),
        Route::post("/v1/reload", Role::Operator, reload)
            .about(
                "reloadTenants",
                "Read the tenants file and the certificate again. A bad file changes nothing",
            )
            .reply::<Reloaded>(),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Whoami {
    /// The one that this request acts for.
    tenant: Option<String>,
    role: Role,
    /// None under `serve --owner`.
    token: Option<Token>,
    /// The server's.
    version: &'static str,
}

async fn whoami(caller: Caller) -> Json<Whoami> {
    Json(Whoami {
        tenant: caller
            .tenant()
            .ok()
            .filter(|_| !caller.is_owner())
            .map(|tenant| tenant.name().to_owned()),
        role: caller.role(),
        token: caller.token().map(|token| Token::clone(token)),
        version: env!("CARGO_PKG_VERSION"),
    })
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Tenant")]
struct TenantRecord {
    name: String,
    clusters: Vec<String>,
}

async fn tenants(caller: Caller) -> Reply<Json<Vec<TenantRecord>>> {
    let tenants = caller.server().tenancy()?.tenants.all();
    let records = tenants.iter().map(|tenant| TenantRecord {
        name: tenant.name().to_owned(),
        clusters: tenant
            .overview()
            .into_iter()
            .map(|cluster| cluster.name)
            .collect(),
    });
    Ok(Json(records.collect()))
}

async fn audit(
    caller: Caller,
    Query(query): Query<audit::Query>,
) -> Reply<Json<Vec<audit::Numbered>>> {
    Ok(Json(
        caller
            .server()
            .tenancy()?
            .audit
            .read(query)
            .await
            .map_err(Problem::internal)?,
    ))
}

async fn reload(caller: Caller) -> Reply<Json<Reloaded>> {
    let reloaded = caller.server().tenancy()?.reload().await?;
    caller.note(format!(
        "added {:?}, changed {:?}, removed {:?}",
        reloaded.added, reloaded.changed, reloaded.removed
    ));
    Ok(Json(reloaded))
}
