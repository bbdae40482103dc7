//! Names what a copy from a web page or a chat leaves in a file, and what an editor does not show.

use super::item::{Fault, Item, Value};

/// YAML takes these for letters.
const FALSE_SPACES: [char; 5] = ['\u{a0}', '\u{2007}', '\u{200b}', '\u{202f}', '\u{3000}'];

fn false_space(line: u64) -> Fault {
    Fault::at(
        line,
        "this line has a non-breaking or invisible space. Type it again with ordinary ones",
    )
}

/// The likelier cause of a syntax error, which the parser may notice a line late.
pub(super) fn explain(text: &str, fault: Fault) -> Fault {
    let mut near = (1..)
        .zip(text.lines())
        .filter(|(line, _)| fault.line.is_some_and(|at| at.abs_diff(*line) <= 1));
    let cause = near.find_map(
        |(line, text)| match text.split(" #").next().unwrap_or(text) {
            fence if fence.trim_start().starts_with("```") => Some(Fault::at(
                line,
                "this is a Markdown code fence. Remove it at both ends of the text",
            )),
            code if !code.trim_start().starts_with('#') && code.contains(FALSE_SPACES) => {
                Some(false_space(line))
            }
            tabbed
                if fault.line == Some(line) && tabbed.trim_start_matches(' ').starts_with('\t') =>
            {
                Some(Fault::at(
                    line,
                    "this line is indented with a tab. Use spaces",
                ))
            }
            _ => None,
        },
    );
    cause.unwrap_or(fault)
}

/// Refuses a false space that stands where YAML wants a real one. In the midst of text, it may be meant.
pub(super) fn check(item: &Item) -> Result<(), Fault> {
    let is_syntax = |(before, after): (&str, &str)| {
        matches!(before, "" | "-")
            || after.is_empty()
            || before.ends_with(':') && !before.contains(' ')
    };
    match &item.value {
        Value::Text(text) if text.split_once(FALSE_SPACES).is_some_and(is_syntax) => {
            Err(false_space(item.line))
        }
        Value::List(items) => items.iter().try_for_each(check),
        Value::Map(entries) => entries
            .iter()
            .try_for_each(|(key, value)| check(key).and_then(|()| check(value))),
        _ => Ok(()),
    }
}
