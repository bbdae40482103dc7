//! Markup that can hold a stranger's words only as text: tags and attributes' names are constants.

use std::fmt::{self, Display};
use std::ops::Add;

/// In characters. No one text may crowd out the rest.
const LONGEST_TEXT: usize = 600;

#[derive(Default)]
pub(super) struct Html(String);

pub(super) fn text(words: impl Display) -> Html {
    let (words, mut html) = (words.to_string(), String::new());
    for (index, character) in words.chars().enumerate() {
        match character {
            _ if index == LONGEST_TEXT => return Html(html + "…"),
            '&' => html.push_str("&amp;"),
            '<' => html.push_str("&lt;"),
            '>' => html.push_str("&gt;"),
            '"' => html.push_str("&quot;"),
            '\n' => html.push('\n'),
            // These would reorder the text around them, or not show at all.
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                html.extend(character.escape_default());
            }
            _ => html.push(character),
        }
    }
    Html(html)
}

impl Html {
    pub(super) fn within(self, tag: &'static str) -> Self {
        self.within_with(tag, &[])
    }

    pub(super) fn styled(self, tag: &'static str, class: &'static str) -> Self {
        self.within_with(tag, &[("class", class)])
    }

    /// An attribute whose value is empty is left out.
    pub(super) fn within_with(self, tag: &'static str, attributes: &[(&'static str, &str)]) -> Self {
        let given = attributes.iter().filter(|(_, value)| !value.is_empty());
        let attributes: String = given.map(|(name, value)| format!(" {name}=\"{}\"", text(value))).collect();
        Self(format!("<{tag}{attributes}>{self}</{tag}>"))
    }
}

impl Add for Html {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + &other.0)
    }
}

impl FromIterator<Self> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        parts.into_iter().fold(Self::default(), Add::add)
    }
}

impl Display for Html {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
