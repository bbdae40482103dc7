//! What the page is made of: tiles, tables, badges and figures.

use std::fmt::Display;
use std::time::SystemTime;

use super::html::{Html, text};

pub(super) const UNKNOWN: &str = "–";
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
    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Good => "good",
            Self::Warn => "warn",
            Self::Bad => "bad",
        }
    }

    /// This tone only if `holds`.
    pub(super) fn when(self, holds: bool) -> Self {
        if holds { self } else { Self::Plain }
    }
}

pub(super) fn badge(tone: Tone, word: impl Display) -> Html {
    text(word).styled("mark", tone.class())
}

pub(super) fn tile(label: &str, tone: Tone, figure: impl Display) -> Html {
    (text(label).within("dt") + text(figure).styled("dd", tone.class())).within("div")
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
    fn heading_and_class(self) -> (&'static str, &'static str) {
        match self {
            Self::Word(heading) => (heading, ""),
            Self::Figure(heading) => (heading, "figure"),
            Self::Prose(heading) => (heading, "prose"),
        }
    }
}

/// Its cells, and a remark that goes below them unless it is empty.
pub(super) type Row<const N: usize> = ([Html; N], String);

/// `if_empty` stands in for a table with no rows.
pub(super) fn table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = Row<N>>,
    if_empty: &str,
) -> Html {
    let (columns, mut rows) = (columns.map(Column::heading_and_class), rows.into_iter().peekable());
    if rows.peek().is_none() {
        return text(if_empty).styled("p", "quiet");
    }
    let head: Html = columns.iter().map(|(heading, class)| text(heading).styled("th", class)).collect();
    let row = |(cells, remark): Row<N>| {
        let cells = cells.into_iter().zip(columns);
        // A narrow screen shows the heading beside each cell.
        let cells = cells.map(|(cell, (heading, class))| {
            cell.within_with("td", &[("class", class), ("data-of", heading)])
        });
        let remark = (!remark.is_empty()).then(|| {
            text(remark).within_with("td", &[("class", "remark"), ("colspan", &N.to_string())]).within("tr")
        });
        (cells.collect::<Html>().within("tr") + remark.unwrap_or_default()).within("tbody")
    };
    let body: Html = rows.by_ref().take(MOST_ROWS).map(row).collect();
    let table = (head.within("tr").within("thead") + body).within("table");
    match rows.count() {
        0 => table,
        more => table + text(format_args!("And {more} more, which the API lists.")).styled("p", "quiet"),
    }
}

pub(super) fn section(id: &'static str, title: &str, content: Html) -> Html {
    (text(title).within("h2") + content).within_with("section", &[("id", id)])
}

pub(super) fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024);
    let amount = bytes as f64 / 1024f64.powi(power.cast_signed());
    let decimals = usize::from(power > 0 && amount < 100.0 && amount.fract() != 0.0);
    format!("{amount:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize])
}

pub(super) fn rate(bytes_per_second: u64) -> String {
    format!("{}/s", size(bytes_per_second))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_short_at_every_scale() {
        let sizes = [0, 1023, 1536, 10 << 30, (500 << 20) + 1, u64::MAX].map(size);
        assert_eq!(sizes, ["0 B", "1023 B", "1.5 KiB", "10 GiB", "500 MiB", "16 EiB"]);
    }
}
