//! What `cp` and `sync` print when they end.

use std::collections::BTreeSet;
use std::time::Duration;

use indicatif::HumanBytes;
use nodeferry_base::{ErrorKind, Result};
use nodeferry_cluster::copy::{Account, PlannedChange, Report, Totals};
use nodeferry_sync::ChangeKind;

use crate::output::{self, count};

pub(super) struct Closing {
    pub(super) copied: Vec<Report>,
    pub(super) uploaded: Option<Report>,
    /// Whether a place was `*:PATH`.
    pub(super) many: bool,
    pub(super) dry_run: bool,
    pub(super) elapsed: Duration,
}

impl Closing {
    pub(super) fn exit_code(&self) -> u8 {
        let errors = self
            .copied
            .iter()
            .chain(&self.uploaded)
            .filter_map(|report| report.error.as_ref());
        errors
            .map(|error| {
                if error.kind() == ErrorKind::Usage {
                    2
                } else {
                    1
                }
            })
            .max()
            .unwrap_or(0)
    }

    pub(super) fn print_json(&self) -> Result<()> {
        output::json(&Account::new(
            &self.copied,
            self.uploaded.as_ref(),
            self.dry_run,
            self.elapsed,
        ))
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
                let slash = if change.kind == ChangeKind::Folder {
                    "/"
                } else {
                    ""
                };
                output::line(format_args!(
                    "{node}{} {}{slash}",
                    PlannedChange::of(change).action,
                    change.path
                ))?;
            }
        }
        let (copied, uploaded) = if self.dry_run {
            ("Would copy", "Would upload")
        } else {
            ("Copied", "Uploaded")
        };
        let totals = Totals::of(&self.copied);
        let failed: Vec<_> = self
            .copied
            .iter()
            .filter(|report| report.error.is_some())
            .collect();
        // With several sources, a node has a report for each.
        let served = BTreeSet::from_iter(self.copied.iter().map(|report| &report.node)).len();
        // After a plain failure, "Copied 0 files" would only read like success.
        if failed.len() < self.copied.len() || totals.files > 0 {
            let nodes = if self.many {
                format!(", {}", count(served, "node"))
            } else {
                String::new()
            };
            let seconds = self.elapsed.as_secs_f64();
            output::line(format_args!(
                "{copied} {}{nodes}, in {seconds:.2} s",
                describe(&totals)
            ))?;
        }
        if let Some(upload) = self
            .uploaded
            .as_ref()
            .filter(|upload| upload.error.is_none())
        {
            output::line(format_args!(
                "{uploaded} {}",
                describe(&Totals::of([upload]))
            ))?;
        }
        if self.many && !failed.is_empty() {
            let names: BTreeSet<_> = failed
                .iter()
                .filter_map(|report| report.node.as_deref())
                .collect();
            tracing::error!(
                "not finished on {} of {} nodes: {}",
                names.len(),
                served,
                Vec::from_iter(names).join(", ")
            );
        }
        Ok(())
    }
}

/// Such as "3 files (1.20 GiB, 61.00 MiB sent), route direct".
fn describe(totals: &Totals) -> String {
    let mut text = format!(
        "{} ({}",
        count(totals.files as usize, "file"),
        HumanBytes(totals.bytes)
    );
    if totals.files > 0 && totals.wire_bytes > 0 {
        text += &format!(", {} sent", HumanBytes(totals.wire_bytes));
    }
    text += ")";
    if totals.deleted > 0 {
        text += &format!(", {} removed", count(totals.deleted as usize, "path"));
    }
    if !totals.routes.is_empty() {
        text += &format!(
            ", route {}",
            Vec::from_iter(totals.routes.iter().copied()).join(" and ")
        );
    }
    text
}
