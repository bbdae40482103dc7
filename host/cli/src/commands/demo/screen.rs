//! What the demo shows: its steps, what arrives, and on a terminal the tail of each node's log.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use nodeferry_base::Result;
use nodeferry_cluster::NodeId;
use nodeferry_jobs::Event;
use tokio::sync::broadcast::Receiver;

use crate::output;

pub(super) fn heading(step: u32, text: &str) {
    output::note("");
    output::note(format_args!("[{step}/5] {text}"));
}

pub(super) fn detail(text: impl Display) {
    output::note(format_args!("      {text}"));
}

pub(super) struct Screen {
    /// Each node's log on the driver, and the line of the terminal that shows its tail.
    tails: Vec<(PathBuf, ProgressBar)>,
    events: Receiver<Event>,
}

impl Screen {
    pub(super) fn new(results: PathBuf, nodes: &[NodeId], events: Receiver<Event>) -> Self {
        let style = ProgressStyle::with_template("      {prefix:.dim} {msg:.cyan}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_spinner());
        let tail = |node: &NodeId| {
            let bar = ProgressBar::new_spinner().with_style(style.clone());
            let bar = bar.with_prefix(format!("tail results/{node}/train.log"));
            (
                results.join(node.as_str()).join("train.log"),
                output::progress().add(bar),
            )
        };
        Self {
            tails: nodes.iter().map(tail).collect(),
            events,
        }
    }

    /// Shows what happens until the last line of every log on the driver is `far_enough`.
    pub(super) async fn follow(&mut self, every_pass: bool, far_enough: impl Fn(&str) -> bool) {
        while !self.tails.iter().all(|(_, bar)| far_enough(&bar.message())) {
            tokio::time::sleep(Duration::from_millis(40)).await;
            self.tell(every_pass);
            for (log, bar) in &self.tails {
                let text = fs::read_to_string(log).unwrap_or_default();
                bar.set_message(nodeferry_base::text::printable(
                    text.lines().next_back().unwrap_or_default(),
                ));
            }
        }
    }

    pub(super) fn finish(mut self) {
        self.tell(false);
        self.tails
            .iter()
            .for_each(|(_, bar)| bar.finish_and_clear());
    }

    fn tell(&mut self, every_pass: bool) {
        while let Ok(event) = self.events.try_recv() {
            match event {
                Event::PassFinished {
                    lane,
                    files,
                    bytes,
                    groups,
                    ..
                } if every_pass || !groups.is_empty() => {
                    let what = groups.first().map_or("train.log", String::as_str);
                    detail(format_args!(
                        "{lane}  {what}, {}",
                        output::amount(files, bytes)
                    ));
                }
                Event::Pruned { paths, .. } => detail(format_args!("pruned {}", paths.join(", "))),
                Event::PassFailed { error, .. } | Event::PolicyFailed { error, .. } => {
                    tracing::warn!("{error}")
                }
                _ => {}
            }
        }
    }
}

pub(super) fn results(results: &Path, nodes: &[NodeId], config: &Path) -> Result<()> {
    output::note("");
    output::line(format_args!("The results are in {}", results.display()))?;
    for node in nodes {
        let entries = fs::read_dir(results.join(node.as_str()))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<_> = entries
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect();
        names.sort();
        output::line(format_args!("  {node}/  {}", names.join("  ")))?;
    }
    output::line(format_args!(
        "The config that did it is {}",
        config.display()
    ))
}
