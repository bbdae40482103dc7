//! Makes a plugin's words safe for a terminal or a log.

/// Whether a character can move the cursor or reorder what is around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line of about `most` bytes at the most, with control characters escaped.
pub(crate) fn printable(text: &str, most: usize) -> String {
    let mut line = String::new();
    for character in text.chars() {
        if line.len() >= most {
            line.push('…');
            break;
        }
        if is_unprintable(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// A short name from a plugin, ready to stand in a message.
pub(crate) fn quoted(text: &str) -> String {
    format!("`{}`", printable(text, 120))
}

/// A whole message from a plugin.
pub(crate) fn sentence(text: &str) -> String {
    printable(text, 2048)
}

/// A report from a plugin whose lines matter, such as a traceback.
pub(crate) fn paragraph(text: &str) -> String {
    let mut room: usize = 8192;
    let lines = text.lines().take(80).map_while(|line| {
        let line = (room > 0).then(|| printable(line, room.min(2048)))?;
        room = room.saturating_sub(line.len());
        Some(line)
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_could_drive_a_terminal() {
        assert_eq!(printable("é\u{1b}[2J\n\u{202e}", 99), "é\\u{1b}[2J\\n\\u{202e}");
    }

    #[test]
    fn paragraph_keeps_its_lines_and_is_bounded() {
        assert_eq!(paragraph("a\n  b\u{1b}\n"), "a\n  b\\u{1b}");
        assert!(paragraph(&format!("{}\n", "x".repeat(5000)).repeat(100)).len() < 8300);
    }

    #[test]
    fn cuts_long_text_between_characters() {
        assert_eq!(printable("ééé", 3), "éé…");
    }
}
