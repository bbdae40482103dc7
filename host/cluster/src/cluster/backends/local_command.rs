//! A local node's own command, which outlives the host that started it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use nodeferry_base::{Error, Result};
use nodeferry_transport::{Reader, open_files};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

const POLL: Duration = Duration::from_millis(20);
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// Enough for a later host to end the command, and not a stranger that has been given its pid.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LocalCommand {
    pid: i32,
    started: Option<u64>,
}

impl LocalCommand {
    pub(super) fn start(
        program: &str,
        arguments: &[String],
        home: &Path,
        log: &Path,
    ) -> Result<Self> {
        let spawn = || -> io::Result<_> {
            // The command and its children inherit the lock, which so shows whether any still runs.
            let log = File::options().create(true).append(true).open(log)?;
            log.lock()?;
            let mut command = tokio::process::Command::new(program);
            open_files::restore_limit_for(&mut command);
            // tokio reaps a child that nobody waits for.
            command
                .args(arguments)
                .current_dir(home)
                .env("HOME", home)
                .env("PWD", home)
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log)
                .spawn()
        };
        let child = spawn().map_err(|error| {
            Error::usage(format!(
                "cannot start `{program}`: {error}. Check the node type's `command`"
            ))
        })?;
        let pid = child
            .id()
            .and_then(|pid| pid.try_into().ok())
            .unwrap_or_default();
        Ok(Self {
            pid,
            started: start_time(pid),
        })
    }

    pub(super) fn end(&self, log: &Path) {
        let is_ours = match start_time(self.pid) {
            Some(started) => Some(started) == self.started,
            None => is_being_written(log),
        };
        if is_ours && let Some(group) = Pid::from_raw(self.pid.max(0)) {
            // It fails only if the group has just ended by itself.
            let _ = kill_process_group(group, Signal::KILL);
            let killed = Instant::now();
            while is_being_written(log) && killed.elapsed() < EXIT_PATIENCE {
                std::thread::sleep(POLL);
            }
        }
    }
}

/// The log so far or, with `follow`, until the command has ended.
pub(super) async fn read_log(log: PathBuf, follow: bool) -> Result<Reader> {
    let mut file = match tokio::fs::File::open(&log).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(Box::new(tokio::io::empty()));
        }
        opened => opened.map_err(|error| Error::io("read", &log, error))?,
    };
    if !follow {
        return Ok(Box::new(file));
    }
    let (reader, mut writer) = tokio::io::duplex(64 * 1024);
    tokio::spawn(async move {
        loop {
            let more_may_come = is_being_written(&log);
            tokio::io::copy(&mut file, &mut writer).await?;
            if !more_may_come {
                return io::Result::Ok(());
            }
            tokio::time::sleep(5 * POLL).await;
            // Fails once nobody reads any more.
            let _nothing: usize = writer.write(&[]).await?;
        }
    });
    Ok(Box::new(reader))
}

fn is_being_written(log: &Path) -> bool {
    File::open(log).is_ok_and(|log| matches!(log.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// In clock ticks since boot: the twenty-second field, of which the second may hold spaces.
fn start_time(pid: i32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat)
        .rsplit_once(") ")?
        .1
        .split(' ')
        .nth(19)?
        .parse()
        .ok()
}
