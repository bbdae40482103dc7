//! Text in a tenant's config that came from a variable or a file, and is never given back.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use serde_json::{Value, json};

/// `{"$secret": TEXT}` stands for the text.
pub const SECRET_KEY: &str = "$secret";
const HIDDEN: &str = "[hidden]";
/// Shorter text would be found by chance, in the midst of other words.
const SHORTEST_SOUGHT: usize = 6;

/// Calls `change` on each mark, with what it holds.
fn each_mark(json: &mut Value, change: &mut impl FnMut(Value) -> Value) {
    match json {
        Value::Object(keys) if keys.len() == 1 && keys.contains_key(SECRET_KEY) => {
            *json = change(keys[SECRET_KEY].take());
        }
        Value::Object(keys) => keys.values_mut().for_each(|value| each_mark(value, change)),
        Value::Array(items) => items.iter_mut().for_each(|item| each_mark(item, change)),
        _ => {}
    }
}

/// With each secret's text in its place. None if one is hidden, as in a config that was read back.
pub(super) fn revealed(mut json: Value) -> Option<Value> {
    let mut is_whole = true;
    each_mark(&mut json, &mut |text| {
        is_whole &= text.is_string();
        text
    });
    is_whole.then_some(json)
}

/// With `{"$secret": null}` for each.
pub(crate) fn hidden(mut json: Value) -> Value {
    each_mark(&mut json, &mut |_| json!({SECRET_KEY: null}));
    json
}

/// Returns the secrets of `json` that are long enough to look for.
pub(crate) fn marked_in(mut json: Value) -> Vec<String> {
    let mut secrets = Vec::new();
    each_mark(&mut json, &mut |text| {
        secrets.extend(
            text.as_str()
                .filter(|text| text.len() >= SHORTEST_SOUGHT)
                .map(str::to_owned),
        );
        text
    });
    secrets
}

/// Takes `secrets` out of every text in `answers`. That is one pass, so a replacement is not searched again.
pub(crate) fn hide<'a>(
    answers: impl IntoIterator<Item = &'a mut Value>,
    secrets: impl Iterator<Item = String>,
) {
    // A message may quote a secret, and so escape it.
    let spellings: BTreeSet<_> = secrets
        .flat_map(|secret| [secret.escape_debug().to_string(), secret])
        .collect();
    if spellings.is_empty() {
        return;
    }
    // The default kind can take a thousand times the size of its patterns.
    let mut builder = AhoCorasick::builder();
    let finder = builder
        .kind(Some(AhoCorasickKind::NoncontiguousNFA))
        .match_kind(MatchKind::LeftmostLongest)
        .build(&spellings);
    let replacements = vec![HIDDEN; spellings.len()];
    let replace = |text: &str| {
        finder.as_ref().map_or_else(
            |_| HIDDEN.to_owned(),
            |finder| finder.replace_all(text, &replacements),
        )
    };
    answers
        .into_iter()
        .for_each(|answer| replace_texts(answer, &replace));
}

fn replace_texts(json: &mut Value, replace: &impl Fn(&str) -> String) {
    match json {
        Value::String(text) => *text = replace(text),
        Value::Object(keys) => keys
            .values_mut()
            .for_each(|value| replace_texts(value, replace)),
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| replace_texts(item, replace)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_that_is_part_of_the_replacement_does_not_make_a_message_grow() {
        let secrets = ["hidden", "[hidde", "idden]"]
            .into_iter()
            .cycle()
            .take(300)
            .map(str::to_owned);
        let mut message = json!("the key hidden, and \"a\\nb-secret\"");
        hide([&mut message], secrets.chain(["a\nb-secret".to_owned()]));
        assert_eq!(message, "the key [hidden], and \"[hidden]\"");
    }
}
