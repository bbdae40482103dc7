//! Drives a call one slice at a time, and counts the processor time of each.
//!
//! A slice ends when the guest waits for the host, or at the next tick.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use humantime::format_duration;

use super::Allowance;
use super::ticker::Ticker;
use crate::error::ErrorKind;
use crate::share::Share;
use crate::share::threads::{aside, timed, woken};

/// A call that has begun may spend this much though its tenant is in debt, so that what was launched
/// or read is not thrown away for want of a moment.
const ON_CREDIT: Duration = Duration::from_millis(20);

pub(super) struct Meter<'a, Run> {
    ticker: &'a Ticker,
    share: Option<&'a Share>,
    /// None once it has ended.
    run: Option<Pin<Box<Run>>>,
}

impl<'a, T, Run: Future<Output = wasmtime::Result<T>>> Meter<'a, Run> {
    pub(super) fn new(ticker: &'a Ticker, share: Option<&'a Share>, run: Pin<Box<Run>>) -> Self {
        Self {
            ticker,
            share,
            run: Some(run),
        }
    }

    pub(super) async fn finish(mut self, allowance: Allowance) -> wasmtime::Result<T> {
        let mut spent = Duration::ZERO;
        loop {
            let (progress, time) = match self.share {
                None => poll_fn(|context| Poll::Ready(timed(|| self.slice(context)))).await,
                Some(share) => {
                    if spent > ON_CREDIT {
                        share.pay_cpu_debt().await?;
                    }
                    let (progress, time) = share.threads.slice(|context| self.slice(context)).await;
                    share.charge_call(time);
                    (progress, time)
                }
            };
            spent += time;
            match progress {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending if spent <= allowance.cpu_time => woken().await,
                Poll::Pending => break,
            }
        }
        let limit = format_duration(allowance.cpu_time);
        let key = allowance.cpu_key;
        let message =
            format!("used up its CPU time of {limit}, and was stopped (see `limits.{key}`)");
        Err(ErrorKind::OverLimit.because(message).into())
    }

    fn slice(&mut self, context: &mut Context<'_>) -> Poll<wasmtime::Result<T>> {
        let Some(run) = &mut self.run else {
            return Poll::Pending;
        };
        let _ticking = self.ticker.keep_ticking();
        let progress = run.as_mut().poll(context);
        if progress.is_ready() {
            self.run = None;
        }
        progress
    }
}

/// Freeing the memory of a call that was stopped can take as long as many slices.
impl<Run> Drop for Meter<'_, Run> {
    fn drop(&mut self) {
        if let (Some(run), Some(share)) = (self.run.take(), self.share) {
            share.charge_call(aside(|| timed(|| drop(run))).1);
        }
    }
}
