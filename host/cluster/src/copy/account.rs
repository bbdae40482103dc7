//! What a copy did, as `--json` and the API give it.

use std::collections::BTreeSet;
use std::time::Duration;

use nodeferry_sync::{Change, ChangeKind};
use schemars::JsonSchema;
use serde::Serialize;

use super::Report;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CopyReport")]
pub struct Account {
    #[serde(flatten)]
    pub totals: Totals,
    pub seconds: f64,
    pub dry_run: bool,
    /// One for each node. Each succeeds or fails alone.
    pub transfers: Vec<LegAccount>,
    pub upload: Option<LegAccount>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TransferReport")]
pub struct LegAccount {
    pub node: Option<String>,
    #[serde(flatten)]
    pub totals: Totals,
    pub reconnections: u32,
    /// What a dry run would change.
    pub changes: Vec<PlannedChange>,
    pub warnings: Vec<String>,
    pub error: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct PlannedChange {
    pub path: String,
    /// `copy` or `delete`.
    pub action: &'static str,
    pub bytes: u64,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Totals {
    pub files: u64,
    pub bytes: u64,
    pub data_bytes: u64,
    pub wire_bytes: u64,
    pub deleted: u64,
    pub routes: BTreeSet<&'static str>,
}

impl Account {
    pub fn new(
        copied: &[Report],
        uploaded: Option<&Report>,
        dry_run: bool,
        elapsed: Duration,
    ) -> Self {
        Self {
            totals: Totals::of(copied),
            seconds: elapsed.as_secs_f64(),
            dry_run,
            transfers: copied.iter().map(LegAccount::of).collect(),
            upload: uploaded.map(LegAccount::of),
        }
    }
}

impl LegAccount {
    fn of(report: &Report) -> Self {
        Self {
            node: report.node.clone(),
            totals: Totals::of([report]),
            reconnections: report.reconnections,
            changes: report.changes.iter().map(PlannedChange::of).collect(),
            warnings: report.summary.warnings.clone(),
            error: report.error.as_ref().map(ToString::to_string),
        }
    }
}

impl PlannedChange {
    pub fn of(change: &Change) -> Self {
        Self {
            path: change.path.as_path().to_string_lossy().into(),
            action: if change.kind == ChangeKind::Removed {
                "delete"
            } else {
                "copy"
            },
            bytes: change.size,
        }
    }
}

impl Totals {
    /// What was done, or in a dry run what would be.
    pub fn of<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut totals = Self::default();
        for Report {
            summary,
            routes,
            changes,
            ..
        } in reports
        {
            let planned = |kinds: &[ChangeKind]| {
                changes.iter().filter(|c| kinds.contains(&c.kind)).count() as u64
            };
            totals.files += summary.files + planned(&[ChangeKind::File, ChangeKind::Link]);
            totals.deleted += summary.deleted + planned(&[ChangeKind::Removed]);
            let sizes = changes
                .iter()
                .map(|change| change.size)
                .chain([summary.bytes]);
            totals.bytes = sizes.fold(totals.bytes, u64::saturating_add);
            totals.data_bytes += summary.data_bytes;
            totals.wire_bytes += summary.wire_bytes;
            totals.routes.extend(routes);
        }
        totals
    }
}
