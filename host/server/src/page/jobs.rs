//! Sync jobs: how each stands, and all of them together.

use maud::{Markup, html};
use nodeferry_base::size::round_size;
use nodeferry_jobs::{HopState, JobStatus};

use super::parts::Column::{Figure, Word};
use super::parts::{Tone, badge, rate, section, span, table, text, tile};
use crate::tenant::ClusterOverview;

pub(super) fn jobs(clusters: &[ClusterOverview]) -> Markup {
    let row = |cluster: &ClusterOverview, job: &JobStatus| {
        let (tone, state, why) = standing(job);
        let cells = [
            text(&job.job),
            text(&cluster.name),
            badge(tone, state),
            text(&job.policy),
            text(span(job.lag_seconds)),
            text(rate(job.bytes_per_second)),
            text(round_size(job.sent_bytes)),
        ];
        (cells, why)
    };
    let rows = clusters
        .iter()
        .flat_map(|cluster| cluster.jobs.iter().map(move |job| row(cluster, job)));
    let columns = [
        Word("Job"),
        Word("Cluster"),
        Word("State"),
        Word("Policy"),
        Figure("Lag"),
        Figure("Throughput"),
        Figure("Sent"),
    ];
    section("jobs", "Sync jobs", table(columns, rows, "None."))
}

/// The worst that can be said of a job, and why.
fn standing(job: &JobStatus) -> (Tone, &'static str, String) {
    let hop = |state| job.hops.iter().find(|hop| hop.state == state);
    if let Some(hop) = hop(HopState::Failing) {
        (
            Tone::Bad,
            "failing",
            format!(
                "{}: {}",
                hop.lane,
                hop.last_error.as_deref().unwrap_or_default()
            ),
        )
    } else if let Some(error) = &job.policy_error {
        (
            Tone::Bad,
            "failing",
            format!("The policy fails, so the host copies on a slow timer: {error}"),
        )
    } else if let Some(error) = &job.refused {
        (
            Tone::Bad.when(job.hops.is_empty()).max(Tone::Warn),
            "refused",
            error.clone(),
        )
    } else if let Some(hop) = hop(HopState::Lost) {
        (
            Tone::Warn,
            "node lost",
            format!("{}: the node went before it was flushed", hop.lane),
        )
    } else if hop(HopState::Ok).is_some() {
        (Tone::Good, "ok", String::new())
    } else if hop(HopState::Waiting).is_some() {
        (
            Tone::Plain,
            "waiting",
            "The source does not exist yet".to_owned(),
        )
    } else {
        (
            Tone::Plain,
            "idle",
            "None of its nodes is running".to_owned(),
        )
    }
}

#[derive(Default)]
pub(super) struct Totals {
    pub(super) jobs: usize,
    pub(super) failing: usize,
    pub(super) longest_lag: Option<f64>,
    pub(super) bytes_per_second: u64,
}

impl Totals {
    pub(super) fn of<'a>(clusters: impl IntoIterator<Item = &'a ClusterOverview>) -> Self {
        clusters
            .into_iter()
            .flat_map(|cluster| &cluster.jobs)
            .fold(Self::default(), |sum, job| Self {
                jobs: sum.jobs + 1,
                failing: sum.failing + usize::from(standing(job).0 == Tone::Bad),
                longest_lag: sum
                    .longest_lag
                    .into_iter()
                    .chain(job.lag_seconds)
                    .reduce(f64::max),
                bytes_per_second: sum.bytes_per_second.saturating_add(job.bytes_per_second),
            })
    }

    pub(super) fn tiles(&self) -> Markup {
        html! {
            (tile("Sync jobs", Tone::Plain, self.jobs))
            (tile("Failing jobs", Tone::Bad.when(self.failing > 0), self.failing))
            (tile("Longest lag", Tone::Plain, span(self.longest_lag)))
            (tile("Throughput", Tone::Plain, rate(self.bytes_per_second)))
        }
    }
}
