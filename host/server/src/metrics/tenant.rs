//! One tenant's metrics, read from memory. Its quotas bound how many there are.

use nodeferry_jobs::{HopState, JobStatus};

use super::samples::{Family, Labels, Samples};
use crate::quota::{Counts, Kept, Usage};
use crate::tenant::Tenant;

const REQUESTS: Family = Family::counter("requests_total", "Requests, by the status of the reply");
const DENIALS: Family = Family::counter(
    "denials_total",
    "Refusals, by quota or for want of a token, rights or a grant",
);
const TRANSFERRED: Family = Family::counter(
    "transferred_bytes_total",
    "Bytes moved for requests, and not by jobs",
);
const CALLS: Family = Family::counter("plugin_calls_total", "Calls of providers and policies");
const PLUGIN_TIME: Family = Family::counter(
    "plugin_cpu_seconds_total",
    "Processor time for running and compiling plugins",
);
const QUOTA: Family = Family::gauge("quota_limit", "Each quota");
const USED: Family = Family::gauge("quota_used", "How much of a quota is in use");
const CLUSTER_UP: Family = Family::gauge(
    "cluster_up",
    "Whether a cluster is open, so that its jobs run",
);
const LAG: Family = Family::gauge("job_lag_seconds", "How far a job's slowest hop is behind");
const SENT_BYTES: Family = Family::counter(
    "job_sent_bytes_total",
    "Bytes that a job has copied, over all hops",
);
const SENT_FILES: Family = Family::counter(
    "job_sent_files_total",
    "Files that a job has copied, over all hops",
);
const STEP: Family = Family::gauge(
    "checkpoint_step",
    "The step of a series' newest whole checkpoint",
);
const AGE: Family = Family::gauge(
    "checkpoint_age_seconds",
    "The time since a series' newest whole checkpoint was committed",
);
const FAILING: Family = Family::gauge(
    "job_failing",
    "Whether a job's policy or one of its hops is failing",
);

pub(crate) fn usage(tenant: &Tenant) -> Vec<Usage> {
    tenant
        .quota()
        .usage(&tenant.open_clusters(), |kept| match kept {
            Kept::Clusters => tenant.overview().len(),
            Kept::Jobs => tenant
                .overview()
                .iter()
                .map(|cluster| cluster.jobs.len())
                .sum(),
            Kept::Plugins => tenant.uploads().len(),
        })
}

pub(super) fn add_tenant(samples: &mut Samples, tenant: &Tenant) {
    let whose = ("tenant", tenant.name());
    let spent = tenant.quota().spent();
    add_counts(samples, tenant.name(), &tenant.quota().tally().counts());
    if let Some(spent) = spent {
        samples.add(CALLS, &[whose], spent.calls as f64);
        samples.add(
            PLUGIN_TIME,
            &[whose, ("work", "call")],
            spent.call_time.as_secs_f64(),
        );
        samples.add(
            PLUGIN_TIME,
            &[whose, ("work", "compile")],
            spent.compile_time.as_secs_f64(),
        );
    }
    for Usage { quota, used, limit } in usage(tenant) {
        samples.add(QUOTA, &[whose, ("quota", quota)], limit);
        used.into_iter()
            .for_each(|used| samples.add(USED, &[whose, ("quota", quota)], used as f64));
    }
    for cluster in tenant.overview() {
        let place = ("cluster", cluster.name.as_str());
        samples.add(
            CLUSTER_UP,
            &[whose, place],
            f64::from(cluster.cluster.is_some()),
        );
        // Prometheus keeps the label `job` for itself.
        cluster
            .jobs
            .iter()
            .for_each(|job| add_job(samples, &[whose, place, ("sync_job", &job.job)], job));
    }
}

pub(super) fn add_counts(samples: &mut Samples, tenant: &str, counts: &Counts) {
    let whose = ("tenant", tenant);
    for (status, count) in &counts.requests {
        samples.add(
            REQUESTS,
            &[whose, ("status", status.as_str())],
            *count as f64,
        );
    }
    for (reason, count) in &counts.denials {
        samples.add(DENIALS, &[whose, ("reason", reason)], *count as f64);
    }
    for (via, bytes) in &counts.bytes {
        samples.add(TRANSFERRED, &[whose, ("via", via)], *bytes as f64);
    }
}

fn add_job(samples: &mut Samples, labels: &Labels<'_>, job: &JobStatus) {
    job.lag_seconds
        .into_iter()
        .for_each(|lag| samples.add(LAG, labels, lag));
    samples.add(SENT_BYTES, labels, job.sent_bytes as f64);
    samples.add(SENT_FILES, labels, job.sent_files as f64);
    for newest in &job.checkpoints {
        let labels = [labels, &[("series", &newest.series)]].concat();
        newest
            .step
            .into_iter()
            .for_each(|step| samples.add(STEP, &labels, step as f64));
        samples.add(AGE, &labels, newest.age_seconds);
    }
    let has_failing_hop = job.hops.iter().any(|hop| hop.state == HopState::Failing);
    samples.add(
        FAILING,
        labels,
        f64::from(
            has_failing_hop
                || job.policy_error.is_some()
                || job.hops.is_empty() && job.refused.is_some(),
        ),
    );
}
