//! Compiles a component in a child process, since Wasmtime puts no bound on the time or memory that
//! this takes, and a thread cannot be stopped.
//!
//! The host must trust the child's code, as it would its own compiler's. It need trust nothing
//! else: the child gets no variable, opens no file, and never writes the cache; its code counts
//! only after a clean exit; and all that it prints is capped.

mod bill;
mod child;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus, Stdio};

use humantime::format_duration;
use nodeferry_base::size::spell_size;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::Semaphore;

pub(crate) use self::bill::Bill;
use crate::error::{ErrorKind, Failure};
use crate::limits::{Limits, MEMORY_QUOTA};
use crate::sandbox::Layout;
use crate::text::sentence;

/// Further components wait their turn, which bounds the memory of all children together.
const MOST_CHILDREN: usize = 4;
/// Each thread has a stack and a heap of its own, which count against the child's memory.
const MOST_THREADS: usize = 8;
const MOST_CODE_BYTES: u64 = 256 << 20;
const MOST_COMPLAINT_BYTES: u64 = 16 << 10;
/// The child's exit code for a component that is not valid.
const REFUSED: u8 = 3;
/// How the allocator, Wasmtime and the system each say that the memory limit was reached.
const OUT_OF_MEMORY: [&str; 4] = [
    "memory allocation of",
    "out of memory",
    "Cannot allocate memory",
    "Resource temporarily unavailable",
];

/// One line of JSON on the child's stdin, before the component.
#[derive(Serialize, Deserialize)]
struct Order {
    layout: Layout,
    cpu_seconds: u64,
    memory: u64,
    length: usize,
}

/// A program that does nothing but call [`Compiler::serve`].
pub struct Compiler {
    program: PathBuf,
    arguments: Vec<OsString>,
    turns: Semaphore,
}

impl Compiler {
    /// The program must be of the same build as the caller.
    pub fn new<'a>(
        program: impl Into<PathBuf>,
        arguments: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let arguments = arguments.into_iter().map(OsString::from).collect();
        Self {
            program: program.into(),
            arguments,
            turns: Semaphore::new(MOST_CHILDREN),
        }
    }

    /// The whole of the child's `main`.
    pub fn serve() -> ExitCode {
        child::serve()
    }

    /// Returns serialized code. Dropping this kills the child.
    pub(crate) async fn compile(
        &self,
        component: &[u8],
        layout: Layout,
        limits: &Limits,
        bill: Option<&Bill<'_>>,
    ) -> Result<Vec<u8>, Failure> {
        let asked = limits.compile_memory;
        let limits = &bill.map_or_else(|| limits.clone(), |bill| bill.share.for_compiling(limits));
        let _turn = self.turns.acquire().await;
        let order = Order {
            layout,
            cpu_seconds: limits.compile_cpu_time.as_secs_f64().ceil() as u64,
            memory: limits.compile_memory,
            length: component.len(),
        };
        match tokio::time::timeout(limits.compile_wall_time, self.run(&order, component, bill))
            .await
        {
            Ok(Ok((status, code, _))) if status.success() => Ok(code),
            Ok(Ok((status, _, complaint))) => Err(explain(
                status,
                &String::from_utf8_lossy(&complaint),
                limits,
                order.memory < asked,
            )),
            Ok(Err(error)) if error.kind() == io::ErrorKind::FileTooLarge => {
                let limit = spell_size(MOST_CODE_BYTES);
                Err(ErrorKind::OverLimit
                    .because(format!("compiles to more than the limit of {limit}")))
            }
            Ok(Err(error)) => Err(ErrorKind::Other.because(format!(
                "cannot run {} to compile it: {error}",
                self.program.display()
            ))),
            Err(_) => Err(over(
                format_duration(limits.compile_wall_time),
                "compile_wall_time",
            )),
        }
    }

    /// Returns the child's status, stdout and stderr.
    async fn run(
        &self,
        order: &Order,
        component: &[u8],
        bill: Option<&Bill<'_>>,
    ) -> io::Result<(ExitStatus, Vec<u8>, Vec<u8>)> {
        let threads = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MOST_THREADS);
        let threads = bill.map_or(threads, |bill| bill.share.threads.most().min(threads));
        let mut child = Command::new(&self.program)
            .arg0("nodeferry")
            .args(&self.arguments)
            .env_clear()
            .env("RAYON_NUM_THREADS", threads.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C is for the parent, whose last flush may need this plugin.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let clock = bill.zip(child.id()).map(|(bill, id)| bill.time(id));
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(mut stderr)) = pipes else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let line = serde_json::to_string(order)? + "\n";
        let send = async {
            // A child that stops reading has failed, and its status says why.
            _ = stdin
                .write_all_buf(&mut bytes::Buf::chain(line.as_bytes(), component))
                .await;
            Ok(())
        };
        let code = async {
            let code = first(stdout, MOST_CODE_BYTES + 1).await?;
            if code.len() as u64 > MOST_CODE_BYTES {
                Err(io::ErrorKind::FileTooLarge.into())
            } else {
                Ok(code)
            }
        };
        let complaint = async {
            let complaint = first(&mut stderr, MOST_COMPLAINT_BYTES).await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink())
                .await
                .map(|_| complaint)
        };
        let ((), code, complaint) = tokio::try_join!(send, code, complaint)?;
        drop(clock);
        Ok((child.wait().await?, code, complaint))
    }
}

async fn first(pipe: impl AsyncRead + Unpin, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.take(most).read_to_end(&mut bytes).await?;
    Ok(bytes)
}

fn over(limit: impl std::fmt::Display, key: &str) -> Failure {
    ErrorKind::OverLimit.because(format!(
        "compiling it took more than {limit}, and was stopped (see `limits.{key}`)"
    ))
}

fn explain(status: ExitStatus, complaint: &str, limits: &Limits, is_memory_quota: bool) -> Failure {
    let cause = sentence(complaint.trim());
    let lacked_memory = OUT_OF_MEMORY.iter().any(|words| complaint.contains(words));
    if status.signal() == Some(Signal::XCPU.as_raw()) {
        over(
            format_args!("{} of CPU time", format_duration(limits.compile_cpu_time)),
            "compile_cpu_time",
        )
    } else if lacked_memory && is_memory_quota {
        let detail = format!(
            "compiling it takes more than {}",
            spell_size(limits.compile_memory)
        );
        Failure::over_quota(MEMORY_QUOTA, detail, None)
    } else if lacked_memory {
        over(
            format_args!("{} of memory", spell_size(limits.compile_memory)),
            "compile_memory",
        )
    } else if status.code() == Some(REFUSED.into()) {
        ErrorKind::Unloadable.because(format!(
            "is damaged, or uses what the sandbox does not offer: {cause}"
        ))
    } else {
        ErrorKind::Other.because(format!("its compiler ended with {status}. {cause}").trim_end())
    }
}
