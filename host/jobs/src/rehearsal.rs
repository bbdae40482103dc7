//! A job's own rules, for those who put a policy through its paces and move no file.

use std::collections::BTreeSet;

use nodeferry_base::Result;
use nodeferry_cluster::config::JobConfig;
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{Action, Job};

use super::orders::Orders;
use super::plan::Plan;
pub use crate::job::policy_session::BATCH;
use crate::state::rules::Rules;

/// The job as its policy sees it.
pub fn outline(name: &str, config: &JobConfig) -> Result<Job> {
    Ok(Plan::new(name, config)?.job)
}

/// Fails if a job would refuse these actions. `joined` is every node that the policy has heard of.
pub fn vet(actions: &[Action], joined: &BTreeSet<NodeId>) -> Result<()> {
    Rules::new(Orders::new(actions, joined)?.holds, 0).map(drop)
}
