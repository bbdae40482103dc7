//! The plugins that a tenant has uploaded.

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use http::{HeaderMap, StatusCode};
use nodeferry_registry::Upload;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::route::BYTES;
use super::{Caller, Problem, Reply, Route, body};
use crate::tenant::{Activation, PluginRecord};
use crate::token::Role;

pub(crate) const SIGNATURE_HEADER: &str = "Nodeferry-Signature";
/// One on P-256 has 96 characters at most.
const LONGEST_SIGNATURE: usize = 1024;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/plugins", Role::Read, list)
            .about(
                "listPlugins",
                "List the uploaded plugins, which a config names as `uploaded:NAME`",
            )
            .reply::<Vec<PluginRecord>>(),
        Route::get("/v1/plugins/{name}", Role::Read, get)
            .about("getPlugin", "Show an uploaded plugin's versions")
            .reply::<PluginRecord>(),
        Route::put("/v1/plugins/{name}", Role::Write, upload)
            .about(
                "uploadPlugin",
                "Add a version of a component. Only a first one is active at once",
            )
            .header(
                SIGNATURE_HEADER,
                "Its signature in base64, if the tenant trusts only some keys.",
            )
            .takes(BYTES)
            .reply::<PluginRecord>(),
        Route::delete("/v1/plugins/{name}", Role::Write, delete)
            .about(
                "deletePlugin",
                "Delete every version of a plugin that no cluster uses",
            )
            .status(StatusCode::NO_CONTENT),
        Route::post("/v1/plugins/{name}/activate", Role::Write, activate)
            .about(
                "activatePlugin",
                "Swap a version into every job and provider that uses the plugin, or into none",
            )
            .body::<Activate>()
            .reply::<Activation>(),
        Route::post("/v1/plugins/{name}/rollback", Role::Write, roll_back)
            .about("rollBackPlugin", "Undo the last activation")
            .reply::<Activation>(),
    ]
}

async fn list(caller: Caller) -> Reply<Json<Vec<PluginRecord>>> {
    Ok(Json(caller.tenant()?.uploads()))
}

async fn get(caller: Caller, Path(name): Path<String>) -> Reply<Json<PluginRecord>> {
    Ok(Json(caller.tenant()?.plugin(&name)?))
}

async fn upload(
    caller: Caller,
    Path(name): Path<String>,
    headers: HeaderMap,
    sent: Body,
) -> Reply<Json<PluginRecord>> {
    let tenant = caller.tenant()?;
    tenant.check_upload(&name)?;
    let signature = headers
        .get(SIGNATURE_HEADER)
        .map(|text| String::from_utf8_lossy(text.as_bytes()).into_owned());
    if signature
        .as_ref()
        .is_some_and(|text| text.len() > LONGEST_SIGNATURE)
    {
        return Err(Problem::usage(format!(
            "{SIGNATURE_HEADER} is too long. Send only the signature, in base64"
        )));
    }
    let transfer = tenant.quota().transfer("plugin")?;
    let component = body::read(sent, tenant.quota().plugin_size(), &caller).await?;
    transfer.count(component.len() as u64);
    let record = tenant
        .upload(
            &name,
            Upload {
                component,
                signature,
            },
        )
        .await?;
    record
        .versions
        .last()
        .into_iter()
        .for_each(|version| note(&caller, &name, &version.digest));
    Ok(Json(record))
}

async fn delete(caller: Caller, Path(name): Path<String>) -> Reply<StatusCode> {
    let tenant = caller.tenant()?;
    note(&caller, &name, &tenant.plugin(&name)?.active);
    tenant.delete_plugin(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Activate {
    /// If none, the last upload.
    pub(crate) digest: Option<String>,
}

async fn activate(
    caller: Caller,
    Path(name): Path<String>,
    Json(wanted): Json<Activate>,
) -> Reply<Json<Activation>> {
    let activation = caller
        .tenant()?
        .activate(&name, wanted.digest.as_deref())
        .await?;
    note(&caller, &name, &activation.plugin.active);
    Ok(Json(activation))
}

async fn roll_back(caller: Caller, Path(name): Path<String>) -> Reply<Json<Activation>> {
    let activation = caller.tenant()?.roll_back_plugin(&name).await?;
    note(&caller, &name, &activation.plugin.active);
    Ok(Json(activation))
}

fn note(caller: &Caller, name: &str, digest: &str) {
    caller.note_plugin(digest, format!("uploaded:{name}"));
}
