//! One progress bar over all legs of a copy. Off a terminal it draws nothing.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use nodeferry_cluster::copy::Leg;
use nodeferry_sync::{Counter, Progress};

use crate::output;

const REDRAW: Duration = Duration::from_millis(100);
const LOOKING: &str = "{spinner} looking for changes  {msg}";
const COPYING: &str =
    "{wide_bar} {binary_bytes}/{binary_total_bytes}  {binary_bytes_per_sec}  {eta} left  {msg}";

pub(super) struct Bar {
    legs: Vec<Arc<Progress>>,
    ended: Cell<usize>,
}

impl Bar {
    pub(super) fn new(legs: &[Leg]) -> Self {
        Self {
            legs: legs.iter().map(Leg::progress).collect(),
            ended: Cell::new(0),
        }
    }

    pub(super) fn leg_ended(&self) {
        self.ended.update(|ended| ended + 1);
    }

    /// The bar is cleared when this is dropped. A copy that ends at once never shows one.
    pub(super) async fn keep_drawing(&self) -> Infallible {
        tokio::time::sleep(REDRAW).await;
        let bar = output::progress().add(ProgressBar::no_length());
        loop {
            let files = self.sum(|leg| &leg.total_files);
            let mut parts = Vec::new();
            if files > 0 {
                parts.push(format!(
                    "{}/{} files",
                    HumanCount(self.sum(|leg| &leg.done_files)),
                    HumanCount(files)
                ));
            }
            if self.legs.len() > 1 {
                parts.push(format!("{}/{} nodes", self.ended.get(), self.legs.len()));
            }
            if let Ok(style) =
                ProgressStyle::with_template(if files > 0 { COPYING } else { LOOKING })
            {
                bar.set_style(style);
            }
            bar.update(|state| {
                state.set_len(self.sum(|leg| &leg.total_bytes));
                state.set_pos(self.sum(|leg| &leg.done_bytes));
            });
            bar.set_message(parts.join("  "));
            tokio::time::sleep(REDRAW).await;
        }
    }

    fn sum(&self, counter: impl Fn(&Progress) -> &Counter) -> u64 {
        self.legs
            .iter()
            .fold(0, |sum, leg| sum.saturating_add(counter(leg).get()))
    }
}
