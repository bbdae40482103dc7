//! Counts and times requests.

use crate::api::problem::{Kind, Problem};
use crate::quota::Tally;
use crate::tenant::Tenant;
use http::StatusCode;
use prometheus_client::metrics::family;
use prometheus_client::metrics::histogram::Histogram;
use std::time::Duration;

const BOUNDS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0];

/// What belongs to no tenant.
pub(crate) struct Metrics {
    /// Of operators, and of callers with no valid token.
    pub(super) others: Tally,
    pub(super) durations: family::Family<[(&'static str, &'static str); 1], Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            others: Tally::default(),
            durations: family::Family::new_with_constructor(|| Histogram::new(BOUNDS)),
        }
    }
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
        problem
            .and_then(denial)
            .into_iter()
            .for_each(|reason| tally.denial(reason));
        self.durations
            .get_or_create(&[("operation", operation)])
            .observe(took.as_secs_f64());
    }
}

fn denial(problem: &Problem) -> Option<&str> {
    match problem.error.kind {
        Kind::Unauthorized => Some("token"),
        Kind::Denied => Some("rights"),
        _ => problem.error.quota.as_deref(),
    }
}
