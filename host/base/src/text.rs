//! Makes others' words safe to show, and finds the word that a user meant.

/// The most bytes of a server's text that a message quotes.
const LONGEST_QUOTE: usize = 300;

/// Whether a character can move the cursor or reorder what is around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes each unprintable character, and each byte that is not UTF-8. The result is one line.
pub fn printable(text: impl AsRef<[u8]>) -> String {
    printable_within(text, usize::MAX)
}

/// The same, cut off with `…` after about `most` bytes.
pub fn printable_within(text: impl AsRef<[u8]>, most: usize) -> String {
    let mut line = String::new();
    for chunk in text.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            if line.len() >= most {
                return line + "…";
            }
            if is_unprintable(character) {
                line.extend(character.escape_default());
            } else {
                line.push(character);
            }
        }
        line.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    line
}

/// Shortens a server's text, and makes it fit to stand in a sentence.
pub fn quote(text: &str) -> String {
    printable_within(text.trim().trim_end_matches('.'), LONGEST_QUOTE)
}

/// Returns the innermost cause. The outer layers of an HTTP client say only "client error".
pub fn root_cause(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(source) => root_cause(source),
        None => error.to_string(),
    }
}

pub fn quoted_cause(error: &dyn std::error::Error) -> String {
    quote(&root_cause(error))
}

/// Returns the known word that is spelt most like `word`, however unlike that is.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    known.into_iter().min_by_key(|known| distance(word, known))
}

/// Returns the known word that `word` is probably a slip for.
pub fn meant<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    nearest(word, known).filter(|known| distance(word, known) <= known.len().div_ceil(3))
}

fn distance(word: &str, known: &str) -> usize {
    // No known word is this long, and the work grows with the product of the two lengths.
    let word = &word[..word.floor_char_boundary(100)];
    strsim::damerau_levenshtein(&word.to_lowercase(), &known.to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_could_drive_a_terminal() {
        assert_eq!(printable("é\u{1b}[2J\n\u{202e}"), "é\\u{1b}[2J\\n\\u{202e}");
        assert_eq!(printable(b"a\xff"), "a\\xff");
    }

    #[test]
    fn cuts_long_text_between_characters() {
        assert_eq!(printable_within("ééé", 3), "éé…");
    }

    #[test]
    fn only_a_near_word_is_taken_for_the_one_meant() {
        assert_eq!(meant("Evrey", ["keep", "every"]), Some("every"));
        assert_eq!(meant("colour", ["keep", "every"]), None);
    }
}
