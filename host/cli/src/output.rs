//! Results go to stdout; notes, progress and errors to stderr. All text is escaped on its way out,
//! since any of it may quote a node or a plugin.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{HumanBytes, MultiProgress};
use nodeferry_base::text::{is_unprintable, printable};
use nodeferry_base::{Error, Result};
use nodeferry_transport::open_files;
use rustix::io::Errno;
use serde::Serialize;

/// One line of a result.
pub(crate) fn line(text: impl Display) -> Result<()> {
    write_result(&printable(text.to_string()))
}

pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    write_result(&to_json(value)?)
}

/// One line, unless a person is reading.
pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    let text = if io::stdout().is_terminal() {
        serde_json::to_string_pretty(value)
    } else {
        serde_json::to_string(value)
    };
    let text =
        text.map_err(|error| Error::failure(format!("cannot write the result as JSON: {error}")))?;
    Ok(printable_json(&text))
}

/// JSON escapes only the first 32 control characters. The others can occur only inside strings.
pub(crate) fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        if is_unprintable(character) && character != '\n' {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Aligned columns. One that is empty in every row is left out.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut rows: Vec<[String; N]> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let used: Vec<usize> = (0..N)
        .filter(|&column| rows.iter().any(|row| !row[column].is_empty()))
        .collect();
    rows.insert(0, header.map(str::to_owned));
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let lines = rows.iter().map(|row| {
        let cells = used
            .iter()
            .map(|&column| format!("{:1$}", row[column], widths[column].min(200)));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    });
    write_result(&lines.collect::<Vec<_>>().join("\n"))
}

/// A message for the user that is no result. Its later lines are indented, so that quoted text
/// cannot pose as a message of its own.
pub(crate) fn note(text: impl Display) {
    let text = with_open_file_limit(text.to_string());
    let lines: Vec<String> = text.split('\n').map(printable).collect();
    // With stderr gone, there is nowhere left to complain.
    let _ = between_bars(|| io::stderr().write_all(format!("{}\n", lines.join("\n  ")).as_bytes()));
}

/// Adds the remedy to the first message about too many open files. Any call that opens a file, pipe
/// or socket can fail so, and its error arrives here as text.
fn with_open_file_limit(message: String) -> String {
    static TOLD: AtomicBool = AtomicBool::new(false);
    let symptom = io::Error::from(Errno::MFILE).to_string();
    match open_files::limit() {
        Some(limit) if message.contains(&symptom) && !TOLD.swap(true, Ordering::Relaxed) => {
            format!(
                "{message}\nThe hard limit on open files here is {limit}, and each node takes several. Raise it: see \
             `ulimit -Hn`, or LimitNOFILE for a systemd service"
            )
        }
        _ => message,
    }
}

pub(crate) fn error(error: &impl Display) {
    note(format_args!("error: {error}"));
}

/// Asks a question on stderr. None if stdin has ended.
pub(crate) fn confirm(question: &str) -> Option<bool> {
    write!(io::stderr(), "{} [y/N] ", printable(question)).ok()?;
    let answer = io::stdin().lines().next().and_then(io::Result::ok);
    if answer.is_none() || !io::stdin().is_terminal() {
        note("");
    }
    Some(matches!(
        answer?.trim().to_lowercase().as_str(),
        "y" | "yes"
    ))
}

/// Where progress bars go, so that other output does not tear them. Hidden without a terminal.
pub(crate) fn progress() -> &'static MultiProgress {
    static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
    &BARS
}

/// "1 node", "2 nodes".
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "2 files (1.50 KiB)".
pub(crate) fn amount(files: u64, bytes: u64) -> String {
    format!(
        "{} ({})",
        count(files.try_into().unwrap_or(usize::MAX), "file"),
        HumanBytes(bytes)
    )
}

/// indicatif panics if it cannot draw. A terminal that has hung up no longer counts as one.
fn between_bars<T>(write: impl FnOnce() -> T) -> T {
    if io::stderr().is_terminal() {
        progress().suspend(write)
    } else {
        write()
    }
}

fn write_result(text: &str) -> Result<()> {
    written(between_bars(|| {
        io::stdout().write_all(format!("{text}\n").as_bytes())
    }))
}

/// A reader that has seen enough, as `head` does, is no failure.
pub(crate) fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failure(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_drive_a_terminal() {
        assert_eq!(
            printable("é\x1b[2J\r\n\u{9b}\u{202e}"),
            r"é\u{1b}[2J\r\n\u{9b}\u{202e}"
        );
    }
}
