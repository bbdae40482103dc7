//! A job's own rules, for those who put a policy through its paces and move no file.

use std::collections::BTreeSet;

use nodeferry_base::Result;
use nodeferry_cluster::config::JobConfig;
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::checkpoints::Patterns;
use nodeferry_runtime::policy::{Decision, Job};
use nodeferry_sync::Recognizer;

use super::orders::Orders;
use super::plan::Plan;
pub use crate::job::policy_session::BATCH;
use crate::job::policy_session::compile;
use crate::state::controls::Settings;
use crate::state::rules::Rules;

/// The job as its policy sees it.
pub fn outline(name: &str, config: &JobConfig) -> Result<Job> {
    Ok(Plan::new(name, config)?.job)
}

/// Fails if a job would refuse this decision. `joined` is every node that the policy has heard of.
pub fn vet(decision: &Decision, joined: &BTreeSet<NodeId>) -> Result<()> {
    Settings::new(decision.controls.clone(), false, None)?;
    Rules::new(Orders::new(&decision.actions, joined)?.holds, 0).map(drop)
}

/// Returns what a job would recognize checkpoints by.
pub fn recognizer(patterns: Patterns) -> Result<Recognizer> {
    compile(patterns, None).map(|(_, recognizer)| recognizer)
}
