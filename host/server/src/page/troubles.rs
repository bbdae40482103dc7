//! Recent errors and denials.

use std::cmp::Reverse;
use std::collections::HashMap;

use maud::Markup;

use super::parts::Column::{Figure, Prose, Word};
use super::parts::{Tone, age, badge, section, table, text};
use crate::tenant::Event;

const MOST_SHOWN: usize = 20;

/// Each event comes with where it happened, and `place` says what kind of thing that is. One that
/// repeats gets one row, so that a job which keeps failing does not push out the rest.
pub(super) fn troubles<'a>(
    place: &'static str,
    events: impl Iterator<Item = (&'a str, &'a Event)>,
) -> Markup {
    let mut seen = HashMap::<_, (&Event, usize)>::new();
    for (place, event) in events {
        if let Some(message) = event.trouble() {
            let repeats = seen.entry((place, message)).or_insert((event, 0));
            *repeats = (event, repeats.1 + 1);
        }
    }
    let mut latest = Vec::from_iter(seen);
    latest.sort_by_key(|(_, (event, _))| Reverse(event.time));
    let rows = latest
        .into_iter()
        .take(MOST_SHOWN)
        .map(|((place, message), (event, times))| {
            let kind = if event.is_denial() {
                badge(Tone::Warn, "denied")
            } else {
                badge(Tone::Bad, "error")
            };
            (
                [
                    text(age(Some(event.time.0)) + " ago"),
                    text(place),
                    kind,
                    text(times),
                    text(message),
                ],
                String::new(),
            )
        });
    let columns = [
        Word("Last"),
        Word(place),
        Word("Kind"),
        Figure("Times"),
        Prose("Message"),
    ];
    section(
        "errors",
        "Recent errors and denials",
        table(columns, rows, "None."),
    )
}
