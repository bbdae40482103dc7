//! Makes a plugin's words safe for a terminal or a log.

use nodeferry_base::text::printable_within;

/// A short name from a plugin, ready to stand in a message.
pub(crate) fn quoted(text: &str) -> String {
    format!("`{}`", printable_within(text, 120))
}

/// A whole message from a plugin.
pub(crate) fn sentence(text: &str) -> String {
    printable_within(text, 2048)
}

/// A report from a plugin whose lines matter, such as a traceback.
pub(crate) fn paragraph(text: &str) -> String {
    let mut room: usize = 8192;
    let lines = text.lines().take(80).map_while(|line| {
        let line = (room > 0).then(|| printable_within(line, room.min(2048)))?;
        room = room.saturating_sub(line.len());
        Some(line)
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paragraph_keeps_its_lines_and_is_bounded() {
        assert_eq!(paragraph("a\n  b\u{1b}\n"), "a\n  b\\u{1b}");
        assert!(paragraph(&format!("{}\n", "x".repeat(5000)).repeat(100)).len() < 8300);
    }
}
