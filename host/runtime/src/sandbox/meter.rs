//! Drives a call one slice at a time, and counts the processor time of each.
//!
//! A slice ends when the guest waits for the host, or at the next tick.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use humantime::format_duration;
use rustix::time::{ClockId, clock_gettime};

use super::Allowance;
use super::ticker::Ticker;
use crate::error::ErrorKind;
use crate::share::{Share, Threads};

/// A call that has begun may spend this much though its tenant is in debt, so that what was launched
/// or read is not thrown away for want of a moment.
const ON_CREDIT: Duration = Duration::from_millis(20);

pub(super) struct Meter<'a, Run> {
    ticker: &'a Ticker,
    share: Option<&'a Arc<Share>>,
    allowance: Allowance,
    /// None once it has ended.
    run: Option<Pin<Box<Run>>>,
    spent: Duration,
}

impl<'a, T, Run: Future<Output = wasmtime::Result<T>>> Meter<'a, Run> {
    pub(super) fn new(
        ticker: &'a Ticker,
        share: Option<&'a Arc<Share>>,
        allowance: Allowance,
        run: Pin<Box<Run>>,
    ) -> Self {
        Self { ticker, share, allowance, run: Some(run), spent: Duration::ZERO }
    }

    pub(super) async fn finish(mut self) -> wasmtime::Result<T> {
        let Some(share) = self.share else { return poll_fn(|context| self.slice(context)).await };
        loop {
            if self.spent > ON_CREDIT {
                share.pay_cpu_debt().await?;
            }
            let (turn, before) = (share.threads.turn().await, self.spent);
            let is_aside = turn.is_some();
            let progress = poll_fn(|context| {
                let mut slice = || self.slice(context);
                Poll::Ready(if is_aside { Threads::aside(slice) } else { slice() })
            })
            .await;
            drop(turn);
            share.charge_call(self.spent - before);
            if !is_aside {
                share.threads.held_shared_for(self.spent - before);
            }
            match progress {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => woken().await,
            }
        }
    }

    fn slice(&mut self, context: &mut Context<'_>) -> Poll<wasmtime::Result<T>> {
        let Some(run) = &mut self.run else { return Poll::Pending };
        let (_ticking, start) = (self.ticker.keep_ticking(), thread_time());
        let mut progress = run.as_mut().poll(context);
        self.spent += thread_time().saturating_sub(start);
        if progress.is_pending() && self.spent > self.allowance.cpu_time {
            let (limit, key) = (format_duration(self.allowance.cpu_time), self.allowance.cpu_key);
            let message = format!("used up its CPU time of {limit}, and was stopped (see `limits.{key}`)");
            progress = Poll::Ready(Err(ErrorKind::OverLimit.because(message).into()));
        } else if progress.is_ready() {
            self.run = None;
        }
        progress
    }
}

/// Freeing the memory of a call that was stopped can take as long as many slices.
impl<Run> Drop for Meter<'_, Run> {
    fn drop(&mut self) {
        if let (Some(run), Some(share)) = (self.run.take(), self.share) {
            Threads::aside(|| {
                let start = thread_time();
                drop(run);
                share.charge_call(thread_time().saturating_sub(start));
            });
        }
    }
}

/// The thread's own clock, so that a busy machine does not fail an honest plugin.
fn thread_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// Gives way once, until the call's own waker is woken.
async fn woken() {
    let mut has_waited = false;
    poll_fn(|_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}
