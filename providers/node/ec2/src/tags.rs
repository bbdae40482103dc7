//! Between a node's tags and an instance's, by Ray's conventions.

use nodeferry_sdk::{Error, Pairs, Result};

use crate::api::pair;

/// Says which cluster an instance belongs to. It is not among a node's tags.
pub(crate) const CLUSTER: &str = "ray-cluster-name";
/// Stored as [`CONSOLE_NAME`], which AWS's console shows.
const NODE_NAME: &str = "ray-node-name";
const CONSOLE_NAME: &str = "Name";
const LONGEST_KEY: usize = 128;
const LONGEST_VALUE: usize = 256;

fn is_reserved(key: &str) -> bool {
    key == CLUSTER
        || key
            .get(..4)
            .is_some_and(|prefix| prefix.eq_ignore_ascii_case("aws:"))
}

pub(crate) fn stored_key(key: &str) -> &str {
    if key == NODE_NAME { CONSOLE_NAME } else { key }
}

/// Refuses a tag that would not come back as it was given.
pub(crate) fn to_stored(tags: &Pairs) -> Result<Pairs> {
    let stored = |(key, value): &(String, String)| {
        let fault = if is_reserved(key) {
            "it is reserved".to_owned()
        } else if key == CONSOLE_NAME {
            format!("set {NODE_NAME}, which is stored under that key")
        } else if key.encode_utf16().count() > LONGEST_KEY
            || value.encode_utf16().count() > LONGEST_VALUE
        {
            format!(
                "EC2 holds a key of {LONGEST_KEY} characters and a value of {LONGEST_VALUE} at the most"
            )
        } else {
            return Ok(pair(stored_key(key), value));
        };
        Err(Error::invalid_config(format!(
            "cannot set the tag {key:.60}: {fault}"
        )))
    };
    tags.iter().map(stored).collect()
}

/// Leaves out what the contract has no room for: one odd tag from another tool must not fail the list.
pub(crate) fn from_stored(stored: Pairs) -> Pairs {
    let is_unprintable = |character: char| {
        character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let has_name = stored.iter().any(|(key, _)| key == CONSOLE_NAME);
    let shown = |(key, value): &(String, String)| {
        let is_shadowed = has_name && key == NODE_NAME;
        !(key.is_empty()
            || is_reserved(key)
            || is_shadowed
            || key.contains(is_unprintable)
            || value.contains(is_unprintable))
    };
    let renamed = |(key, value)| {
        if key == CONSOLE_NAME {
            pair(NODE_NAME, value)
        } else {
            (key, value)
        }
    };
    stored.into_iter().filter(shown).map(renamed).collect()
}

/// Adds or replaces.
pub(crate) fn merge(tags: &mut Pairs, more: impl IntoIterator<Item = (String, String)>) {
    for tag in more {
        tags.retain(|(key, _)| *key != tag.0);
        tags.push(tag);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_comes_back_as_it_was_or_is_refused() {
        let tags = vec![
            pair(NODE_NAME, "head"),
            pair("é".repeat(128), "é".repeat(256)),
        ];
        assert_eq!(to_stored(&tags).unwrap()[0], pair("Name", "head"));
        assert_eq!(from_stored(to_stored(&tags).unwrap()), tags);
        for tag in [
            pair(CLUSTER, "b"),
            pair("Name", ""),
            pair("AWS:a", ""),
            pair("a", "v".repeat(257)),
        ] {
            assert!(to_stored(&vec![tag]).is_err());
        }
    }

    #[test]
    fn another_tools_odd_tags_are_left_out() {
        let stored = vec![
            pair("Name", "a"),
            pair(NODE_NAME, "b"),
            pair("note", "two\nlines"),
            pair("aws:x", ""),
        ];
        assert_eq!(from_stored(stored), [pair(NODE_NAME, "a")]);
    }
}
