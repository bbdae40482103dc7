//! `/metrics`: a tenant sees its own, and an operator everyone's and the server's.

pub(crate) mod requests;
mod samples;
mod tenant;

use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::registry::Registry;

use self::samples::{Family, Samples};
pub(crate) use self::tenant::usage;
use self::tenant::{add_counts, add_tenant};
use crate::api::{Caller, Problem, Reply, Route};
use crate::token::Role;

const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const REFUSALS: Family = Family::gauge(
    "reload_refusals",
    "Faults that keep the tenants file from being in force",
);

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/metrics", Role::Read, metrics)
            .about(
                "getMetrics",
                "Read the tenant's metrics, or as an operator everyone's, in Prometheus's format",
            )
            .gives("text/plain"),
    ]
}

async fn metrics(caller: Caller) -> Reply<impl IntoResponse> {
    // For a thousand tenants this takes long enough to hold up their requests.
    let gather = move || {
        let server = caller.server();
        let mut registry = Registry::with_prefix("nodeferry");
        let mut samples = Samples::default();
        match caller.tenant() {
            Ok(tenant) => add_tenant(&mut samples, tenant),
            Err(_) if caller.role() == Role::Operator => {
                server
                    .tenants()
                    .iter()
                    .for_each(|tenant| add_tenant(&mut samples, tenant));
                add_counts(&mut samples, "", &server.metrics.others.counts());
                if let Ok(tenancy) = server.tenancy() {
                    samples.add(REFUSALS, &[], tenancy.refusals().len() as f64);
                }
                let durations = server.metrics.durations.clone();
                registry.register(
                    "request_seconds",
                    "Time until the reply began, by operation",
                    durations,
                );
            }
            Err(problem) => return Err(problem),
        }
        registry.register_collector(Box::new(samples));
        let mut text = String::new();
        encode_registry(&mut text, &registry).map_err(Problem::internal)?;
        Ok(text)
    };
    let text = tokio::task::spawn_blocking(gather)
        .await
        .map_err(Problem::internal)??;
    Ok(([(CONTENT_TYPE, MEDIA_TYPE)], text))
}
