//! Keeps a tenant's computing off the threads that serve everyone.
//!
//! Most work takes microseconds, and runs where it is polled. A tenant whose work keeps holding a
//! thread for longer has it run on threads that the async runtime has first replaced, and on no
//! more of those than it has cores. The kernel then shares the processors among such tenants.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::{Stock, TokenBucket};

/// To hold a shared thread for longer than this at a stretch is to hold others up.
const BRIEF: Duration = Duration::from_micros(500);
/// The part of the time for which a tenant may do so, and the seconds that it may save up.
const LONG_HOLDS: (f64, f64) = (0.002, 0.01);

pub struct Threads {
    own: Arc<Stock>,
    long_holds: Mutex<TokenBucket>,
}

impl Threads {
    pub fn new(cores: f64) -> Self {
        let long_holds = TokenBucket::new(LONG_HOLDS.0, LONG_HOLDS.1).into();
        Self {
            own: Stock::new(cores.ceil() as u64),
            long_holds,
        }
    }

    pub fn set_cores(&self, cores: f64) {
        self.own.set_limit(cores.ceil() as u64);
    }

    pub(crate) fn most(&self) -> usize {
        self.own.limit() as usize
    }

    /// `work` must not itself use these threads, or it could wait for the one that it is on.
    pub async fn run<Work: Future>(&self, work: Work) -> Work::Output {
        let mut work = pin!(work);
        loop {
            match self.slice(|context| work.as_mut().poll(context)).await {
                (Poll::Ready(output), _) => return output,
                (Poll::Pending, _) => woken().await,
            }
        }
    }

    /// Calls `poll` once, on whichever thread is due, and says how much processor time it took.
    pub(crate) async fn slice<T>(
        &self,
        mut poll: impl FnMut(&mut Context<'_>) -> T,
    ) -> (T, Duration) {
        if self
            .long_holds
            .lock()
            .wait_for(0.0, Instant::now())
            .is_some()
        {
            let _turn = self.own.take().await;
            return poll_fn(|context| Poll::Ready(aside(|| timed(|| poll(context))))).await;
        }
        let (progress, time) = poll_fn(|context| Poll::Ready(timed(|| poll(context)))).await;
        if time > BRIEF {
            self.long_holds
                .lock()
                .spend(time.as_secs_f64(), Instant::now());
        }
        (progress, time)
    }
}

/// Runs `work` once another thread has taken over this one's tasks.
pub(crate) fn aside<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// By the thread's own clock, so that a busy machine does not fail an honest plugin.
pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let start = now();
    (work(), now().saturating_sub(start))
}

/// Gives way once, until the waker that the last slice was given is woken.
pub(crate) async fn woken() {
    let mut has_waited = false;
    poll_fn(|_| {
        if std::mem::replace(&mut has_waited, true) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn tenant_that_has_held_the_only_thread_holds_it_no_more() {
        let hog = async {
            let threads = Threads::new(1.0);
            let mut spent = Duration::ZERO;
            let spin = async {
                while spent < Duration::from_millis(50) {
                    spent += timed(|| (0..1000).map(std::hint::black_box).sum::<u32>()).1;
                }
            };
            threads.run(spin).await;
            let (send, receive) = std::sync::mpsc::channel();
            tokio::spawn(async move { send.send(()) });
            threads
                .run(async move { receive.recv_timeout(Duration::from_secs(60)) })
                .await
        };
        tokio::spawn(hog)
            .await
            .unwrap()
            .expect("the other task never ran");
    }
}
