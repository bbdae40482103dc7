//! One tenant's metrics, read from memory. Its quotas bound how many there are.

use nodeferry_engine::job::{HopState, JobStatus};

use super::text::{Family, Labels, Text};
use crate::quota::{Counts, Kept, Usage};
use crate::tenant::Tenant;

const REQUESTS: Family = Family::counter("requests_total", "Requests, by the status of the reply");
const DENIALS: Family =
    Family::counter("denials_total", "Refusals, by quota or for want of a token, rights or a grant");
const TRANSFERRED: Family =
    Family::counter("transferred_bytes_total", "Bytes moved for requests, and not by jobs");
const CALLS: Family = Family::counter("plugin_calls_total", "Calls of providers and policies");
const PLUGIN_TIME: Family =
    Family::counter("plugin_cpu_seconds_total", "Processor time for running and compiling plugins");
const QUOTA: Family = Family::gauge("quota_limit", "Each quota");
const USED: Family = Family::gauge("quota_used", "How much of a quota is in use");
const CLUSTER_UP: Family = Family::gauge("cluster_up", "Whether a cluster is open, so that its jobs run");
const LAG: Family = Family::gauge("job_lag_seconds", "How far a job's slowest hop is behind");
const SENT_BYTES: Family =
    Family::counter("job_sent_bytes_total", "Bytes that a job has copied, over all hops");
const SENT_FILES: Family =
    Family::counter("job_sent_files_total", "Files that a job has copied, over all hops");
const FAILING: Family = Family::gauge("job_failing", "Whether a job's policy or one of its hops is failing");

pub(crate) fn usage(tenant: &Tenant) -> Vec<Usage> {
    tenant.quota().usage(&tenant.open_clusters(), |kept| match kept {
        Kept::Clusters => tenant.glance().len(),
        Kept::Jobs => tenant.glance().iter().map(|cluster| cluster.jobs.len()).sum(),
        Kept::Plugins => tenant.uploads().len(),
    })
}

pub(super) fn add_tenant(text: &mut Text, tenant: &Tenant) {
    let (whose, spent) = (("tenant", tenant.name()), tenant.quota().spent());
    add_counts(text, tenant.name(), &tenant.quota().tally().counts());
    if let Some(spent) = spent {
        text.add(CALLS, &[whose], spent.calls);
        text.add(PLUGIN_TIME, &[whose, ("work", "call")], spent.call_time.as_secs_f64());
        text.add(PLUGIN_TIME, &[whose, ("work", "compile")], spent.compile_time.as_secs_f64());
    }
    for Usage { quota, used, limit } in usage(tenant) {
        text.add(QUOTA, &[whose, ("quota", quota)], limit);
        used.into_iter().for_each(|used| text.add(USED, &[whose, ("quota", quota)], used));
    }
    for cluster in tenant.glance() {
        let place = ("cluster", cluster.name.as_str());
        text.add(CLUSTER_UP, &[whose, place], u8::from(cluster.cluster.is_some()));
        // Prometheus keeps the label `job` for itself.
        cluster.jobs.iter().for_each(|job| add_job(text, &[whose, place, ("sync_job", &job.job)], job));
    }
}

pub(super) fn add_counts(text: &mut Text, tenant: &str, counts: &Counts) {
    let whose = ("tenant", tenant);
    for (status, count) in &counts.requests {
        text.add(REQUESTS, &[whose, ("status", status.as_str())], count);
    }
    for (reason, count) in &counts.denials {
        text.add(DENIALS, &[whose, ("reason", reason)], count);
    }
    for (via, bytes) in &counts.bytes {
        text.add(TRANSFERRED, &[whose, ("via", via)], bytes);
    }
}

fn add_job(text: &mut Text, labels: &Labels<'_>, job: &JobStatus) {
    job.lag_seconds.into_iter().for_each(|lag| text.add(LAG, labels, lag));
    text.add(SENT_BYTES, labels, job.sent_bytes);
    text.add(SENT_FILES, labels, job.sent_files);
    let has_failing_hop = job.hops.iter().any(|hop| hop.state == HopState::Failing);
    text.add(
        FAILING,
        labels,
        u8::from(
            has_failing_hop || job.policy_error.is_some() || job.hops.is_empty() && job.refused.is_some(),
        ),
    );
}
