//! A command's process group: waiting for it, and ending it.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpgid};

/// How long a group has to end by itself after each signal.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Group {
    leader: Pid,
    /// The signal that asks the group to end, before it is killed.
    farewell: Signal,
    /// Whether the group is to be left alone. Held while it is being ended, so that others wait.
    released: Mutex<bool>,
    /// Once it is empty its id may be reused, and must not be signalled.
    empty: Mutex<bool>,
    emptied: Condvar,
}

impl Group {
    /// Waits for the group in the background. The pipe yields the leader's exit code.
    pub(super) fn watch(leader: Pid, farewell: Signal) -> io::Result<(Arc<Self>, PipeReader)> {
        let released = Mutex::new(false);
        let empty = Mutex::new(false);
        let group = Arc::new(Self {
            leader,
            farewell,
            released,
            empty,
            emptied: Condvar::new(),
        });
        let (exit, report) = io::pipe()?;
        let watched = Arc::clone(&group);
        thread::Builder::new().spawn(move || watched.reap(report))?;
        Ok((group, exit))
    }

    /// Asks every process of the group to end, and then kills those that have not.
    pub(super) fn end(&self) {
        let mut released = self.released.lock();
        for signal in [self.farewell, Signal::KILL] {
            let mut empty = self.empty.lock();
            if !*released && !*empty && kill_process_group(self.leader, signal).is_ok() {
                self.emptied
                    .wait_while_for(&mut empty, |empty| !*empty, GRACE);
            }
        }
        *released = true;
    }

    /// Spares what remains of the group: a command that ended by itself may leave daemons behind.
    pub(super) fn release(&self) {
        *self.released.lock() = true;
    }

    fn reap(&self, mut report: PipeWriter) {
        while let Ok(Some((pid, status))) =
            retry_on_intr(|| waitpgid(self.leader, WaitOptions::empty()))
        {
            let code = status
                .exit_status()
                .or(status.terminating_signal().map(|signal| 128 + signal));
            if let Some(code) = code.filter(|_| pid == self.leader) {
                // Nobody reads it if the connection is lost.
                let _ = report.write_all(&[u8::try_from(code).unwrap_or(u8::MAX)]);
            }
        }
        *self.empty.lock() = true;
        self.emptied.notify_all();
    }
}
