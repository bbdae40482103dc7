//! `/metrics`: a tenant sees its own, and an operator everyone's and the server's.

mod tenant;
mod text;

use std::collections::BTreeMap;
use std::time::Duration;

use axum::response::IntoResponse;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;

pub(crate) use self::tenant::usage;
use self::tenant::{add_counts, add_tenant};
use self::text::{Family, MEDIA_TYPE, Text};
use crate::api::{Caller, Kind, Problem, Reply, Route};
use crate::quota::Tally;
use crate::tenant::Tenant;
use crate::token::Role;

const DURATION: Family = Family::histogram("request_seconds", "Time until the reply began, by operation");
const REFUSALS: Family =
    Family::gauge("reload_refusals", "Faults that keep the tenants file from being in force");
const BOUNDS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0];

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

/// What belongs to no tenant.
#[derive(Default)]
pub(crate) struct Metrics {
    /// Of operators, and of callers with no valid token.
    others: Tally,
    durations: Mutex<BTreeMap<&'static str, Histogram>>,
}

#[derive(Clone, Default)]
struct Histogram {
    within_bound: [u64; BOUNDS.len()],
    count: u64,
    seconds: f64,
}

impl Metrics {
    pub(crate) fn request(
        &self,
        tenant: Option<&Tenant>,
        operation: &'static str,
        status: StatusCode,
        took: Duration,
        problem: Option<&Problem>,
    ) {
        let tally = tenant.map_or(&self.others, |tenant| tenant.quota().tally());
        tally.request(status);
        problem.and_then(denial).into_iter().for_each(|reason| tally.denial(reason));
        self.durations.lock().entry(operation).or_default().observe(took.as_secs_f64());
    }

    fn add_to(&self, text: &mut Text) {
        add_counts(text, "", &self.others.counts());
        let durations = self.durations.lock().clone();
        for (operation, Histogram { within_bound, count, seconds }) in durations {
            let of = ("operation", operation);
            for (bound, count) in BOUNDS.iter().zip(within_bound) {
                text.add_part(DURATION, "_bucket", &[of, ("le", &bound.to_string())], count);
            }
            text.add_part(DURATION, "_bucket", &[of, ("le", "+Inf")], count);
            text.add_part(DURATION, "_sum", &[of], seconds);
            text.add_part(DURATION, "_count", &[of], count);
        }
    }
}

impl Histogram {
    fn observe(&mut self, seconds: f64) {
        for (bound, count) in BOUNDS.iter().zip(&mut self.within_bound) {
            *count += u64::from(seconds <= *bound);
        }
        self.count += 1;
        self.seconds += seconds;
    }
}

fn denial(problem: &Problem) -> Option<&str> {
    match problem.error.kind {
        Kind::Unauthorized => Some("token"),
        Kind::Denied => Some("rights"),
        _ => problem.error.quota.as_deref(),
    }
}

async fn metrics(caller: Caller) -> Reply<impl IntoResponse> {
    // For a thousand tenants this takes long enough to hold up their requests.
    let gather = move || {
        let (mut text, server) = (Text::default(), caller.server());
        match caller.tenant() {
            Ok(tenant) => add_tenant(&mut text, tenant),
            Err(_) if caller.role() == Role::Operator => {
                server.tenants().iter().for_each(|tenant| add_tenant(&mut text, tenant));
                server.metrics.add_to(&mut text);
                server.tenancy().iter().for_each(|tenancy| text.add(REFUSALS, &[], tenancy.refusals().len()));
            }
            Err(problem) => return Err(problem),
        }
        Ok(text.to_string())
    };
    let text = tokio::task::spawn_blocking(gather).await.map_err(Problem::internal)??;
    Ok(([(CONTENT_TYPE, MEDIA_TYPE)], text))
}
