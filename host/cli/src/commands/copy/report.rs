//! What `cp` and `sync` print when they end.

use std::collections::BTreeSet;
use std::time::Duration;

use indicatif::HumanBytes;
use nodeferry_engine::copy::Report;
use nodeferry_engine::{ErrorKind, Result};
use nodeferry_sync::{Change, ChangeKind};
use serde::Serialize;

use crate::output::{self, count};

pub(super) struct Outcome {
    pub(super) copied: Vec<Report>,
    pub(super) uploaded: Option<Report>,
    /// Whether a place was `*:PATH`.
    pub(super) many: bool,
    pub(super) dry_run: bool,
    pub(super) elapsed: Duration,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    totals: Totals,
    seconds: f64,
    dry_run: bool,
    transfers: Vec<TransferJson<'a>>,
    upload: Option<TransferJson<'a>>,
}

#[derive(Serialize)]
struct TransferJson<'a> {
    node: Option<&'a str>,
    #[serde(flatten)]
    totals: Totals,
    reconnections: u32,
    changes: Vec<ChangeJson>,
    warnings: &'a [String],
    error: Option<String>,
}

#[derive(Serialize)]
struct ChangeJson {
    path: String,
    action: &'static str,
    bytes: u64,
}

#[derive(Default, Serialize)]
struct Totals {
    files: u64,
    bytes: u64,
    data_bytes: u64,
    wire_bytes: u64,
    deleted: u64,
    routes: BTreeSet<&'static str>,
}

impl Outcome {
    pub(super) fn exit_code(&self) -> u8 {
        let errors = self.copied.iter().chain(&self.uploaded).filter_map(|report| report.error.as_ref());
        errors.map(|error| if error.kind() == ErrorKind::Usage { 2 } else { 1 }).max().unwrap_or(0)
    }

    pub(super) fn print_json(&self) -> Result<()> {
        output::json(&Json {
            totals: Totals::of(&self.copied),
            seconds: self.elapsed.as_secs_f64(),
            dry_run: self.dry_run,
            transfers: self.copied.iter().map(TransferJson::of).collect(),
            upload: self.uploaded.as_ref().map(TransferJson::of),
        })
    }

    pub(super) fn print(&self) -> Result<()> {
        for report in self.copied.iter().chain(&self.uploaded) {
            let node = report
                .node
                .as_ref()
                .filter(|_| self.many)
                .map(|node| format!("{node}: "))
                .unwrap_or_default();
            for change in &report.changes {
                let slash = if change.kind == ChangeKind::Folder { "/" } else { "" };
                output::line(format_args!("{node}{} {}{slash}", action(change), change.path))?;
            }
        }
        let (copied, uploaded) =
            if self.dry_run { ("Would copy", "Would upload") } else { ("Copied", "Uploaded") };
        let totals = Totals::of(&self.copied);
        let failed: Vec<_> = self.copied.iter().filter(|report| report.error.is_some()).collect();
        // After a plain failure, "Copied 0 files" would only read like success.
        if failed.len() < self.copied.len() || totals.files > 0 {
            let nodes =
                if self.many { format!(", {}", count(self.copied.len(), "node")) } else { String::new() };
            let seconds = self.elapsed.as_secs_f64();
            output::line(format_args!("{copied} {}{nodes}, in {seconds:.2} s", totals.describe()))?;
        }
        if let Some(upload) = self.uploaded.as_ref().filter(|upload| upload.error.is_none()) {
            output::line(format_args!("{uploaded} {}", Totals::of([upload]).describe()))?;
        }
        if self.many && !failed.is_empty() {
            let names: Vec<_> = failed.iter().filter_map(|report| report.node.as_deref()).collect();
            tracing::error!(
                "not finished on {} of {} nodes: {}",
                failed.len(),
                self.copied.len(),
                names.join(", ")
            );
        }
        Ok(())
    }
}

impl Totals {
    /// What was done, or in a dry run what would be.
    fn of<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut totals = Self::default();
        for Report { summary, routes, changes, .. } in reports {
            let planned =
                |kinds: &[ChangeKind]| changes.iter().filter(|c| kinds.contains(&c.kind)).count() as u64;
            totals.files += summary.files + planned(&[ChangeKind::File, ChangeKind::Link]);
            totals.deleted += summary.deleted + planned(&[ChangeKind::Removed]);
            let sizes = changes.iter().map(|change| change.size).chain([summary.bytes]);
            totals.bytes = sizes.fold(totals.bytes, u64::saturating_add);
            totals.data_bytes += summary.data_bytes;
            totals.wire_bytes += summary.wire_bytes;
            totals.routes.extend(routes);
        }
        totals
    }

    /// Such as "3 files (1.20 GiB, 61.00 MiB sent), route direct".
    fn describe(&self) -> String {
        let mut text = format!("{} ({}", count(self.files as usize, "file"), HumanBytes(self.bytes));
        if self.files > 0 && self.wire_bytes > 0 {
            text += &format!(", {} sent", HumanBytes(self.wire_bytes));
        }
        text += ")";
        if self.deleted > 0 {
            text += &format!(", {} removed", count(self.deleted as usize, "path"));
        }
        if !self.routes.is_empty() {
            text += &format!(", route {}", Vec::from_iter(self.routes.iter().copied()).join(" and "));
        }
        text
    }
}

impl<'a> TransferJson<'a> {
    fn of(report: &'a Report) -> Self {
        let change = |change: &Change| ChangeJson {
            path: change.path.as_path().to_string_lossy().into(),
            action: action(change),
            bytes: change.size,
        };
        Self {
            node: report.node.as_deref(),
            totals: Totals::of([report]),
            reconnections: report.reconnections,
            changes: report.changes.iter().map(change).collect(),
            warnings: &report.summary.warnings,
            error: report.error.as_ref().map(ToString::to_string),
        }
    }
}

fn action(change: &Change) -> &'static str {
    if change.kind == ChangeKind::Removed { "delete" } else { "copy" }
}
