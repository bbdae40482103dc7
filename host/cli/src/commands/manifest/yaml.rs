//! Writes YAML that kubectl reads as it was meant. kubectl follows YAML 1.1, in which a bare `on` is
//! true even as a key, and the library's writer quotes keys only by the rules of 1.2.

use nodeferry_base::text::printable;
use serde_json::Value;

const WORDS_WITH_A_MEANING: [&str; 9] =
    ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];

pub(super) fn documents(objects: &[Value]) -> String {
    objects
        .iter()
        .map(|object| lines(object).join("\n") + "\n")
        .collect::<Vec<_>>()
        .join("---\n")
}

fn lines(value: &Value) -> Vec<String> {
    match value {
        Value::Object(entries) if !entries.is_empty() => entries.iter().flat_map(entry).collect(),
        Value::Array(items) if !items.is_empty() => items
            .iter()
            .flat_map(|item| hanging("- ".to_owned(), lines(item)))
            .collect(),
        Value::String(text) => block(text).unwrap_or_else(|| vec![scalar(text)]),
        other => vec![other.to_string()],
    }
}

fn entry((key, value): (&String, &Value)) -> Vec<String> {
    let key = scalar(key);
    match value {
        Value::Object(entries) if !entries.is_empty() => hanging(
            format!("{key}:"),
            [vec![String::new()], lines(value)].concat(),
        ),
        Value::Array(items) if !items.is_empty() => {
            [vec![format!("{key}:")], lines(value)].concat()
        }
        _ => hanging(format!("{key}: "), lines(value)),
    }
}

/// Puts `lead` before the first line, and indents the others.
fn hanging(lead: String, lines: Vec<String>) -> Vec<String> {
    let mut lead = Some(lead);
    let indent = |line: &str| {
        if line.is_empty() {
            String::new()
        } else {
            "  ".to_owned()
        }
    };
    lines
        .into_iter()
        .map(|line| lead.take().unwrap_or_else(|| indent(&line)) + &line)
        .collect()
}

/// A script or a config file stays readable, unless its white space would be ambiguous.
fn block(text: &str) -> Option<Vec<String>> {
    let body = text
        .strip_suffix('\n')
        .filter(|body| body.trim() == *body && !body.is_empty())?;
    let is_exact = |line: &str| line.trim_end() == line && line.chars().all(is_printable);
    body.split('\n').all(is_exact).then(|| {
        ["|"]
            .into_iter()
            .chain(body.split('\n'))
            .map(str::to_owned)
            .collect()
    })
}

fn scalar(text: &str) -> String {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && !text.ends_with(':')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c))
        && !WORDS_WITH_A_MEANING
            .iter()
            .any(|word| word.eq_ignore_ascii_case(text));
    if is_word {
        return text.to_owned();
    }
    if text.chars().all(is_printable) {
        return format!("'{}'", text.replace('\'', "''"));
    }
    let spell = |c: char| {
        if is_printable(c) {
            c.to_string()
        } else {
            format!("\\u{:04x}", u32::from(c))
        }
    };
    Value::from(text).to_string().chars().map(spell).collect()
}

/// To a terminal, and by YAML's own rule.
fn is_printable(character: char) -> bool {
    let text = character.to_string();
    printable(&text) == text && !matches!(character, '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}
