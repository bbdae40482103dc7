//! This process's limit on open files. Each node takes a few, and the usual soft limit is 1,024.

use std::io;
use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit that this process started with, if [`raise_limit`] has changed it.
static INHERITED: OnceLock<Rlimit> = OnceLock::new();

/// Raises the soft limit to the hard one.
pub fn raise_limit() -> io::Result<()> {
    let inherited = getrlimit(Resource::Nofile);
    if inherited.current != inherited.maximum {
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: inherited.maximum,
                ..inherited
            },
        )?;
        INHERITED.get_or_init(|| inherited);
    }
    Ok(())
}

/// How many files this process may have open. None if there is no limit.
pub fn limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

/// Gives a user's program the limit that this process started with. Under a higher one, programs
/// that call `select` can break, and those that close every possible descriptor are slow.
pub fn restore_limit_for(command: &mut tokio::process::Command) {
    let Some(&inherited) = INHERITED.get() else {
        return;
    };
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(move || Ok(setrlimit(Resource::Nofile, inherited)?));
    }
}
