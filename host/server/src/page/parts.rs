//! What the page is made of: tiles, tables, badges and figures.

use std::fmt::Display;
use std::time::SystemTime;

use maud::{Markup, html};
use nodeferry_base::size::round_size;
use nodeferry_base::text::printable;

pub(super) const UNKNOWN: &str = "–";
const LONGEST_TEXT: usize = 600;
const MOST_ROWS: usize = 2000;

/// The worst is the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tone {
    Plain,
    Good,
    Warn,
    Bad,
}

impl Tone {
    pub(super) fn class(self) -> Option<&'static str> {
        match self {
            Self::Plain => None,
            Self::Good => Some("good"),
            Self::Warn => Some("warn"),
            Self::Bad => Some("bad"),
        }
    }

    /// This tone only if `holds`.
    pub(super) fn when(self, holds: bool) -> Self {
        if holds { self } else { Self::Plain }
    }
}

/// A stranger's words, cut so that they crowd out nothing. Maud escapes the markup in them.
pub(super) fn text(words: impl Display) -> Markup {
    let words = words.to_string();
    let end = words
        .char_indices()
        .nth(LONGEST_TEXT)
        .map_or(words.len(), |(index, _)| index);
    let lines: Vec<_> = words[..end].split('\n').map(printable).collect();
    html! { (lines.join("\n")) @if end < words.len() { "…" } }
}

pub(super) fn badge(tone: Tone, word: impl Display) -> Markup {
    html! { mark class=[tone.class()] { (text(word)) } }
}

pub(super) fn tile(label: &str, tone: Tone, figure: impl Display) -> Markup {
    html! { div { dt { (label) } dd class=[tone.class()] { (text(figure)) } } }
}

/// With its heading.
#[derive(Clone, Copy)]
pub(super) enum Column {
    Word(&'static str),
    Figure(&'static str),
    /// It wraps, and takes the room that is left.
    Prose(&'static str),
}

impl Column {
    fn heading_and_class(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Word(heading) => (heading, None),
            Self::Figure(heading) => (heading, Some("figure")),
            Self::Prose(heading) => (heading, Some("prose")),
        }
    }
}

/// Its cells, and a remark that goes below them unless it is empty.
pub(super) type Row<const N: usize> = ([Markup; N], String);

/// `if_empty` stands in for a table with no rows.
pub(super) fn table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = Row<N>>,
    if_empty: &str,
) -> Markup {
    let columns = columns.map(Column::heading_and_class);
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return html! { p.quiet { (if_empty) } };
    }
    html! {
        table {
            thead { tr { @for (heading, class) in columns { th class=[class] { (heading) } } } }
            @for (cells, remark) in rows.by_ref().take(MOST_ROWS) {
                tbody {
                    tr {
                        // A narrow screen shows the heading beside each cell.
                        @for (cell, (heading, class)) in cells.into_iter().zip(columns) {
                            td class=[class] data-of=(heading) { (cell) }
                        }
                    }
                    @if !remark.is_empty() { tr { td.remark colspan=(N) { (text(remark)) } } }
                }
            }
        }
        @let more = rows.count();
        @if more > 0 { p.quiet { "And " (more) " more, which the API lists." } }
    }
}

pub(super) fn section(id: &str, title: &str, content: Markup) -> Markup {
    html! { section id=(id) { h2 { (title) } (content) } }
}

pub(super) fn rate(bytes_per_second: u64) -> String {
    format!("{}/s", round_size(bytes_per_second))
}

pub(super) fn span(seconds: Option<f64>) -> String {
    match seconds.map(|seconds| seconds as u64) {
        None => UNKNOWN.to_owned(),
        Some(seconds @ ..120) => format!("{seconds} s"),
        Some(seconds @ ..7200) => format!("{} min", seconds / 60),
        Some(seconds @ ..172_800) => format!("{} h", seconds / 3600),
        Some(seconds) => format!("{} d", seconds / 86_400),
    }
}

pub(super) fn age(time: Option<SystemTime>) -> String {
    span(time.map(|time| time.elapsed().unwrap_or_default().as_secs_f64()))
}
