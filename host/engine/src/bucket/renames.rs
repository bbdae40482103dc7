//! Repeats a flush's upload if something was renamed under it, since a scan or a copy may then have
//! missed it under both names.

use nodeferry_sync::{Entry, RelativePath, Summary, Timestamp};

use super::Pass;
use super::error::Result;
use super::round::{ATTEMPTS, Round, unsettled};

impl Pass<'_> {
    pub(super) fn run_past_renames(&self) -> Result<Summary> {
        let began = Timestamp::now();
        let mut earlier = Summary::default();
        let mut attempt = 1;
        loop {
            let (summary, is_done) = self.in_round(|round| {
                round.summary.lock().absorb(earlier.clone());
                round.copy()?;
                // A writer may never stop, so after the first round only what is older than the flush counts.
                let missed = round.missed((attempt > 1).then_some(began))?;
                if let Some(path) = missed.as_ref().filter(|_| attempt == ATTEMPTS) {
                    round.tolerate(path, Err::<(), _>(unsettled(path)))?;
                }
                Ok((round.finish()?, missed.is_none()))
            })?;
            if is_done {
                return Ok(summary);
            }
            earlier = Summary { groups: Vec::new(), held: Vec::new(), ..summary };
            attempt += 1;
        }
    }
}

impl Round<'_> {
    /// A path that vanished before it was copied, or has appeared since the scan.
    fn missed(&self, older_than: Option<Timestamp>) -> Result<Option<RelativePath>> {
        let scanned = &self.survey.driver;
        let now = self.pass.location().scan(self.survey.selected.as_deref(), &self.pass.options.excludes)?;
        let was_written_before = |entry: &&Entry| older_than.is_none_or(|time| entry.status.modified <= time);
        // What an earlier hop has just brought has a node's modification time, which may be old.
        let was_here_before = |entry: &&Entry| {
            older_than
                .is_none_or(|time| entry.status.is_settled(Timestamp { seconds: time.seconds + 1, ..time }))
        };
        let vanished = self.vanished.lock();
        let vanished = vanished.iter().filter_map(|path| scanned.get(path)).filter(was_written_before);
        let appeared = now.entries().iter().filter(|entry| scanned.get(&entry.path).is_none());
        Ok(vanished.chain(appeared.filter(was_here_before)).next().map(|entry| entry.path.clone()))
    }
}
