//! The passes that wait for their turn on one hop and node.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use nodeferry_sync::RelativePath;

use crate::paths::Paths;

/// Beyond this, requests share the last place in the queue.
const MOST_WAITING: usize = 64;
/// Keeps a policy that answers every empty pass with another from scanning without pause.
const REST_AFTER_EMPTY_PASS: Duration = Duration::from_millis(50);
/// A bucket bills each request, and a policy that takes it for the driver would send each line of a log.
const REST_AFTER_UPLOAD: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// How long to wait after so many failures in a row.
pub(crate) fn backoff(failures: u32) -> Duration {
    FIRST_RETRY
        .saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)))
        .min(LONGEST_RETRY)
}

/// What one pass is to move.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PassRequest {
    pub(crate) paths: Paths,
    /// Folders among the paths that the policy has declared finished.
    pub(crate) groups: BTreeSet<RelativePath>,
    /// The same, but on the strength of their having stood still. That is checked again at the pass.
    pub(crate) quiet: BTreeSet<RelativePath>,
    /// How often a part of it has failed.
    pub(crate) failures: u32,
}

impl PassRequest {
    pub(crate) fn everything() -> Self {
        Self {
            paths: Paths::All,
            ..Self::default()
        }
    }

    pub(crate) fn absorb(&mut self, other: Self) {
        self.paths.add(other.paths);
        for (ours, theirs) in [
            (&mut self.groups, other.groups),
            (&mut self.quiet, other.quiet),
        ] {
            ours.extend(
                theirs
                    .into_iter()
                    .take(Paths::MOST.saturating_sub(ours.len())),
            );
        }
        self.failures = self.failures.max(other.failures);
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Run(PassRequest),
    At(Instant),
    Idle,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiting: VecDeque<PassRequest>,
    /// Kept apart, so that one unreadable file does not slow every later request to its backoff.
    failed: Option<(PassRequest, Instant)>,
    failures_in_a_row: u32,
    paused_until: Option<Instant>,
}

impl Queue {
    /// Adds the requests of one decision. They keep their order, and the first shares a pass with
    /// the last that waits, so any number of decisions during a pass cost one more.
    pub(crate) fn add(&mut self, requests: impl IntoIterator<Item = PassRequest>) {
        for (index, request) in requests.into_iter().enumerate() {
            let shares = index == 0 || self.waiting.len() >= MOST_WAITING;
            match self.waiting.back_mut() {
                Some(last) if shares || last.paths == Paths::All => last.absorb(request),
                _ => self.waiting.push_back(request),
            }
        }
    }

    /// Puts a forced request before all others.
    pub(crate) fn add_first(&mut self, request: PassRequest) {
        self.insert(0, request);
    }

    /// Takes back a request whose pass a forced one cancelled. It runs right after that one.
    pub(crate) fn interrupted(&mut self, request: PassRequest) {
        self.insert(self.waiting.len().min(1), request);
    }

    fn insert(&mut self, index: usize, request: PassRequest) {
        let full = self.waiting.len() >= MOST_WAITING;
        match self.waiting.get_mut(index) {
            Some(there) if full || there.paths == request.paths => there.absorb(request),
            _ => self.waiting.insert(index, request),
        }
    }

    pub(crate) fn next(&mut self, now: Instant) -> Next {
        if self.waiting.is_empty() && self.failed.is_none() {
            return Next::Idle;
        }
        if let Some(until) = self.paused_until.filter(|until| *until > now) {
            return Next::At(until);
        }
        let retry = self
            .failed
            .take_if(|(_, due)| *due <= now)
            .map(|(request, _)| request);
        match (retry.or_else(|| self.waiting.pop_front()), &self.failed) {
            (Some(request), _) => Next::Run(request),
            (None, Some((_, due))) => Next::At(*due),
            (None, None) => Next::Idle,
        }
    }

    pub(crate) fn succeeded(&mut self, moved_nothing: bool, now: Instant) {
        self.failures_in_a_row = 0;
        self.paused_until = moved_nothing.then(|| now + REST_AFTER_EMPTY_PASS);
    }

    /// A pass from a node to a bucket has succeeded.
    pub(crate) fn uploaded(&mut self, now: Instant) {
        self.failures_in_a_row = 0;
        self.paused_until = Some(now + REST_AFTER_UPLOAD);
    }

    /// An outage pauses the whole queue. A fault of some paths does not.
    pub(crate) fn failed(&mut self, mut request: PassRequest, is_outage: bool, now: Instant) {
        request.failures = request.failures.saturating_add(1);
        if let Some((earlier, _)) = self.failed.take() {
            request.absorb(earlier);
        }
        let due = now + backoff(request.failures);
        self.failed = Some((request, due));
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        // Half, so that a request that waits gets its turn before the retry fails again.
        self.paused_until = is_outage.then(|| now + backoff(self.failures_in_a_row) / 2);
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failures_in_a_row > 0 || self.failed.is_some()
    }

    /// Empties the queue into one request.
    pub(crate) fn drain(&mut self) -> PassRequest {
        let mut all = PassRequest::default();
        for request in self
            .waiting
            .drain(..)
            .chain(self.failed.take().map(|(request, _)| request))
        {
            all.absorb(request);
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::paths::tests::{only, path};

    fn request(paths: &[&str]) -> PassRequest {
        PassRequest {
            paths: only(paths),
            ..PassRequest::default()
        }
    }

    fn run_all(queue: &mut Queue, now: Instant) -> Vec<Paths> {
        std::iter::from_fn(|| match queue.next(now) {
            Next::Run(request) => Some(request.paths),
            _ => None,
        })
        .collect()
    }

    #[test]
    fn decisions_during_a_pass_cost_one_more_pass() {
        let mut queue = Queue::default();
        for name in ["a", "b", "a"] {
            queue.add([request(&[name])]);
        }
        assert_eq!(run_all(&mut queue, Instant::now()), [only(&["a", "b"])]);
    }

    #[test]
    fn one_decisions_requests_keep_their_order() {
        let mut queue = Queue::default();
        queue.add([request(&["new"]), request(&["mid"]), request(&["old"])]);
        assert_eq!(
            run_all(&mut queue, Instant::now()),
            [only(&["new"]), only(&["mid"]), only(&["old"])]
        );
    }

    #[test]
    fn queue_is_bounded_and_drops_no_path() {
        let mut queue = Queue::default();
        let names: Vec<_> = (0..500).map(|n| n.to_string()).collect();
        queue.add(names[..300].iter().map(|name| request(&[name])));
        names[300..]
            .iter()
            .for_each(|name| queue.add_first(request(&[name])));
        let passes = run_all(&mut queue, Instant::now());
        assert_eq!(passes.len(), MOST_WAITING);
        assert!(
            names
                .iter()
                .all(|name| passes.iter().any(|paths| paths.covers(&path(name))))
        );
    }

    #[test]
    fn interrupted_pass_follows_the_forced_one() {
        let mut queue = Queue::default();
        queue.add([request(&["later"])]);
        queue.add_first(request(&["forced"]));
        queue.interrupted(request(&["running"]));
        let order = [only(&["forced"]), only(&["running"]), only(&["later"])];
        assert_eq!(run_all(&mut queue, Instant::now()), order);
    }

    #[test]
    fn failed_pass_is_repeated_after_ever_longer_waits() {
        let mut queue = Queue::default();
        let mut now = Instant::now();
        let mut failing = request(&["a"]);
        for wait in [250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000] {
            queue.failed(failing, true, now);
            now += Duration::from_millis(wait);
            assert_eq!(queue.next(now - Duration::from_millis(1)), Next::At(now));
            let Next::Run(again) = queue.next(now) else {
                panic!("no retry")
            };
            assert_eq!(again.paths, only(&["a"]));
            failing = again;
        }
    }

    #[test]
    fn path_that_keeps_failing_does_not_hold_up_the_others() {
        let mut queue = Queue::default();
        let now = Instant::now();
        (0..20).for_each(|_| queue.failed(request(&["unreadable"]), false, now));
        queue.add([request(&["log"])]);
        assert_eq!(run_all(&mut queue, now), [only(&["log"])]);
    }

    #[test]
    fn draining_keeps_the_folders_declared_finished() {
        let mut queue = Queue::default();
        let group = |name| PassRequest {
            groups: [path(name)].into(),
            ..request(&[name])
        };
        queue.add([group("a"), group("b")]);
        queue.failed(group("c"), true, Instant::now());
        assert_eq!(queue.drain().groups, ["a", "b", "c"].map(path).into());
        assert_eq!(queue.next(Instant::now()), Next::Idle);
    }
}
