//! A job's own rules, for those who put a policy through its paces and move no file.

use std::collections::BTreeSet;

use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{Action, Job};

use super::orders::Orders;
pub(crate) use super::pilot::BATCH;
use super::plan::Plan;
use super::rules::Rules;
use crate::Result;
use crate::config::JobConfig;

/// The job as its policy sees it.
pub(crate) fn outline(name: &str, config: &JobConfig) -> Result<Job> {
    Ok(Plan::new(name, config)?.job)
}

/// Fails if a job would refuse these actions. `joined` is every node that the policy has heard of.
pub(crate) fn vet(actions: &[Action], joined: &BTreeSet<NodeId>) -> Result<()> {
    Rules::new(Orders::new(actions, joined)?.holds, 0).map(drop)
}
