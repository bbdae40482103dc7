//! What an autoscaler asks of a provider, besides its nodes.

use std::collections::BTreeMap;

use axum::Json;
use http::StatusCode;
use nodeferry_runtime::NodeType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Caller, Reply, Route};
use crate::token::Role;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/clusters/{cluster}/provider", Role::Read, describe)
            .about(
                "getProvider",
                "Say which plugin provides the cluster's nodes",
            )
            .reply::<Provider>(),
        Route::post(
            "/v1/clusters/{cluster}/provider/bootstrap",
            Role::Write,
            bootstrap,
        )
        .about(
            "bootstrap",
            "Have the provider complete its config and these node types",
        )
        .body::<Bootstrap>()
        .reply::<Completed>(),
        Route::post(
            "/v1/clusters/{cluster}/provider/for-head",
            Role::Write,
            for_head,
        )
        .about(
            "configForHead",
            "Give the config that the provider should get on a head node",
        )
        .reply::<ForHead>(),
        Route::get(
            "/v1/clusters/{cluster}/provider/safe-to-scale",
            Role::Read,
            safe_to_scale,
        )
        .about(
            "safeToScale",
            "Say whether the backend has applied all earlier changes",
        )
        .audited()
        .reply::<Safety>(),
        Route::post(
            "/v1/clusters/{cluster}/provider/post-process",
            Role::Write,
            post_process,
        )
        .about(
            "postProcess",
            "Tell the provider that an autoscaler's round has ended",
        )
        .status(StatusCode::NO_CONTENT),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Provider {
    /// What the plugin calls itself.
    name: String,
    version: String,
    /// Where it was loaded from.
    source: String,
    digest: String,
    /// If so, it creates, tags and terminates no node.
    read_only: bool,
    /// The optional interfaces that it exports, such as `bootstrap` and `scaling`.
    interfaces: Vec<&'static str>,
}

async fn describe(caller: Caller) -> Reply<Json<Provider>> {
    let provider = caller.cluster().await?.provider();
    let plugin = provider.plugin();
    Ok(Json(Provider {
        name: plugin.name().to_owned(),
        version: plugin.description().version.clone(),
        source: caller.show(&plugin.source().to_string()),
        digest: plugin.digest().to_owned(),
        read_only: provider.is_read_only(),
        interfaces: plugin.optional_interfaces(),
    }))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Bootstrap {
    node_types: BTreeMap<String, Shape>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "NodeType")]
struct Shape {
    config: Value,
    /// What each node offers, such as `CPU`.
    resources: BTreeMap<String, f64>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Bootstrapped")]
struct Completed {
    /// The provider's.
    config: Value,
    node_types: BTreeMap<String, Shape>,
}

async fn bootstrap(caller: Caller, Json(given): Json<Bootstrap>) -> Reply<Json<Completed>> {
    let given = given.node_types.into_iter();
    let mut types: BTreeMap<_, _> = given
        .map(|(name, Shape { config, resources })| (name, NodeType { config, resources }))
        .collect();
    let mut config = caller
        .cluster()
        .await?
        .provider()
        .complete(&mut types)
        .await?;
    let configs = types.values_mut().map(|node_type| &mut node_type.config);
    caller.hide_secrets(configs.chain([&mut config]));
    let types = types
        .into_iter()
        .map(|(name, NodeType { config, resources })| (name, Shape { config, resources }));
    Ok(Json(Completed {
        config,
        node_types: types.collect(),
    }))
}

#[derive(Serialize, JsonSchema)]
struct ForHead {
    config: Value,
}

async fn for_head(caller: Caller) -> Reply<Json<ForHead>> {
    let mut config = caller.cluster().await?.provider().config_for_head().await?;
    caller.hide_secrets([&mut config]);
    Ok(Json(ForHead { config }))
}

#[derive(Serialize, JsonSchema)]
struct Safety {
    /// If not, an autoscaler skips its round.
    safe: bool,
}

async fn safe_to_scale(caller: Caller) -> Reply<Json<Safety>> {
    let provider = caller.cluster().await?.provider();
    // A provider may tidy up as it looks.
    let provider = if caller.role() == Role::Read {
        provider.only_looking()
    } else {
        provider
    };
    Ok(Json(Safety {
        safe: provider.safe_to_scale().await?,
    }))
}

async fn post_process(caller: Caller) -> Reply<StatusCode> {
    caller.cluster().await?.provider().after_round().await?;
    Ok(StatusCode::NO_CONTENT)
}
