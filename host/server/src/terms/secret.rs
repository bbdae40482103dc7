//! Text in a tenant's config that came from a variable or a file, and is never given back.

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

/// Takes the secrets of `config` out of what a plugin made of it.
pub(crate) fn hide_in<'a>(answers: impl IntoIterator<Item = &'a mut Value>, mut config: Value) {
    fn hide(json: &mut Value, secret: &str) {
        match json {
            Value::String(text) => *text = text.replace(secret, HIDDEN),
            Value::Object(keys) => keys.values_mut().for_each(|value| hide(value, secret)),
            Value::Array(items) => items.iter_mut().for_each(|item| hide(item, secret)),
            _ => {}
        }
    }
    let mut answers = Vec::from_iter(answers);
    each_mark(&mut config, &mut |text| {
        if let Some(secret) = text.as_str().filter(|text| text.len() >= SHORTEST_SOUGHT) {
            answers.iter_mut().for_each(|answer| hide(answer, secret));
        }
        text
    });
}
