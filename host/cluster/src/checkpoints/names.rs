//! The series and the step of a checkpoint whose policy has declared neither.

use nodeferry_base::text::printable;
use nodeferry_sync::{RelativePath, series_of};

/// Returns its last name, with `*` for each number.
pub fn series_name(path: &RelativePath) -> String {
    printable(
        series_of(path)
            .rsplit(|&byte| byte == b'/')
            .next()
            .unwrap_or_default(),
    )
}

/// Returns the numbers in a name, after those that follow `epoch` and `step`, as in
/// `ckpt_loss=0.31_step=200`. A step may start again with each epoch.
pub fn step(name: &[u8]) -> Vec<u64> {
    after(name, b"epoch")
        .into_iter()
        .chain(after(name, b"step"))
        .chain(numbers(name))
        .collect()
}

/// Returns the one number that people would call its step. None if that is not plain, as in a date.
pub(super) fn shown_step(name: &[u8], declared: &[u64]) -> Option<u64> {
    match declared {
        [] => None,
        [only] => Some(*only),
        _ => after(name, b"step").or_else(|| after(name, b"epoch")),
    }
}

fn numbers(text: &[u8]) -> Vec<u64> {
    let runs = text
        .split(|byte| !byte.is_ascii_digit())
        .filter(|digits| !digits.is_empty());
    let value = |digits: &[u8]| {
        digits.iter().fold(0u64, |sum, digit| {
            sum.saturating_mul(10).saturating_add((digit - b'0').into())
        })
    };
    runs.map(value).collect()
}

fn after(name: &[u8], word: &[u8]) -> Option<u64> {
    let at = name
        .windows(word.len())
        .position(|found| found.eq_ignore_ascii_case(word))?;
    numbers(&name[at..]).first().copied()
}
