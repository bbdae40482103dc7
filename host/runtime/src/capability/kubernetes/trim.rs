//! Cuts a page of objects down to the fields asked for, in one pass and with no tree in memory.
//!
//! Most of a pod is of no use to a provider, and whole objects are too slow and too large to copy
//! into a guest.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::error::{ErrorKind, Failure};

const MOST_PATHS: usize = 256;
const MOST_PATH_BYTES: usize = 256;

/// Which parts of a value to keep.
#[derive(Default)]
pub(super) struct Keep {
    whole: bool,
    /// A name that ends in `*` matches any rest. The first match applies.
    fields: Vec<(String, Keep)>,
}

#[derive(Default)]
pub(super) struct Page {
    pub(super) items: Vec<String>,
    /// Empty on the last page.
    pub(super) token: String,
}

fn names(path: &str) -> impl Iterator<Item = String> {
    let mut escaped = false;
    let is_separator =
        move |character| !std::mem::replace(&mut escaped, character == '\\') && character == '.';
    path.split(is_separator)
        .map(|name| name.replace("\\.", "."))
}

impl Keep {
    pub(super) fn new(paths: &[String]) -> Result<Self, Failure> {
        if paths.len() > MOST_PATHS || paths.iter().any(|path| path.len() > MOST_PATH_BYTES) {
            let message = format!(
                "a query may keep {MOST_PATHS} paths of {MOST_PATH_BYTES} bytes at the most"
            );
            return Err(ErrorKind::OverLimit.because(message));
        }
        let mut root = Self {
            whole: paths.is_empty(),
            fields: Vec::new(),
        };
        for path in paths {
            names(path).fold(&mut root, Self::child).whole = true;
        }
        Ok(root)
    }

    fn child(&mut self, name: String) -> &mut Self {
        let index = self
            .fields
            .iter()
            .position(|(known, _)| *known == name)
            .unwrap_or(self.fields.len());
        if index == self.fields.len() {
            self.fields.push((name, Self::default()));
        }
        &mut self.fields[index].1
    }

    fn field(&self, key: &str) -> Option<&Self> {
        let matches = |name: &str| {
            name.strip_suffix('*')
                .map_or(name == key, |start| key.starts_with(start))
        };
        self.fields
            .iter()
            .find(|(name, _)| matches(name))
            .map(|(_, keep)| keep)
    }

    pub(super) fn page(&self, body: &[u8]) -> serde_json::Result<Page> {
        // One check of the whole text is much faster than one for each string.
        let text = std::str::from_utf8(body).map_err(Error::custom)?;
        serde_json::Deserializer::from_str(text).deserialize_map(List(self))
    }
}

/// An object's key, borrowed unless it holds an escape.
#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct Metadata {
    r#continue: Option<String>,
}

/// The token for the next page, if there is one and it stands before the items. It does for the
/// server's own kinds, and not for custom ones.
pub(super) fn early_token(body: &[u8]) -> Option<String> {
    let mut token = None;
    // Always an error, since the rest is left unread.
    _ = serde_json::Deserializer::from_slice(body).deserialize_map(Head(&mut token));
    token.filter(|token| !token.is_empty())
}

struct Head<'a>(&'a mut Option<String>);

impl<'de> Visitor<'de> for Head<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of objects")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<(), Map::Error> {
        while let Some(Key(key)) = map.next_key()? {
            match &*key {
                "items" => break,
                "metadata" => *self.0 = map.next_value::<Metadata>()?.r#continue,
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

struct List<'a>(&'a Keep);

impl<'de> Visitor<'de> for List<'_> {
    type Value = Page;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of objects")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Page, Map::Error> {
        let mut items = None;
        let mut token = None;
        while let Some(Key(key)) = map.next_key()? {
            match &*key {
                "items" => items = Some(map.next_value_seed(Items(self.0))?),
                "metadata" => token = map.next_value::<Metadata>()?.r#continue,
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        // Taking some other answer for an empty list would make every node look terminated.
        Ok(Page {
            items: items.ok_or_else(|| Error::missing_field("items"))?,
            token: token.unwrap_or_default(),
        })
    }
}

struct Items<'a>(&'a Keep);

impl<'de> DeserializeSeed<'de> for Items<'_> {
    type Value = Vec<String>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Vec<String>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Items<'_> {
    type Value = Vec<String>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array of objects")
    }

    fn visit_unit<E: Error>(self) -> Result<Vec<String>, E> {
        Ok(Vec::new())
    }

    fn visit_seq<Seq: SeqAccess<'de>>(self, mut seq: Seq) -> Result<Vec<String>, Seq::Error> {
        let mut items = Vec::new();
        let mut out = Vec::new();
        while seq
            .next_element_seed(Trim {
                keep: self.0,
                out: &mut out,
            })?
            .is_some()
        {
            items.push(std::str::from_utf8(&out).map_err(Error::custom)?.to_owned());
            out.clear();
        }
        Ok(items)
    }
}

/// Copies what is kept of one value to `out`.
struct Trim<'a> {
    keep: &'a Keep,
    out: &'a mut Vec<u8>,
}

fn write<E: Error>(out: &mut Vec<u8>, value: impl serde::Serialize) -> Result<(), E> {
    serde_json::to_writer(out, &value).map_err(E::custom)
}

fn close(out: &mut Vec<u8>, bracket: u8) {
    out.pop_if(|last| *last == b',');
    out.push(bracket);
}

impl<'de> DeserializeSeed<'de> for Trim<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if !self.keep.whole {
            return deserializer.deserialize_any(self);
        }
        self.out
            .extend(<&RawValue>::deserialize(deserializer)?.get().as_bytes());
        Ok(())
    }
}

/// A scalar where the path goes on is kept as it is.
macro_rules! scalars {
    ($($visit:ident: $scalar:ty),*) => {
        $(fn $visit<E: Error>(self, value: $scalar) -> Result<(), E> {
            write(self.out, value)
        })*
    };
}

impl<'de> Visitor<'de> for Trim<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        write(self.out, ())
    }

    fn visit_seq<Seq: SeqAccess<'de>>(self, mut seq: Seq) -> Result<(), Seq::Error> {
        self.out.push(b'[');
        while seq
            .next_element_seed(Trim {
                keep: self.keep,
                out: self.out,
            })?
            .is_some()
        {
            self.out.push(b',');
        }
        close(self.out, b']');
        Ok(())
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<(), Map::Error> {
        self.out.push(b'{');
        while let Some(Key(key)) = map.next_key()? {
            let Some(keep) = self.keep.field(&key) else {
                map.next_value::<IgnoredAny>()?;
                continue;
            };
            write(self.out, &key)?;
            self.out.push(b':');
            map.next_value_seed(Trim {
                keep,
                out: self.out,
            })?;
            self.out.push(b',');
        }
        close(self.out, b'}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn trim(object: &Value, paths: &[&str]) -> Value {
        let keep = Keep::new(&paths.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        let page = keep
            .page(
                json!({"items": [object], "kind": "List"})
                    .to_string()
                    .as_bytes(),
            )
            .unwrap();
        serde_json::from_str(&page.items[0]).unwrap()
    }

    #[test]
    fn keeps_only_the_paths_asked_for() {
        let object = json!({"a": {"b": [1, {"x": 2}], "c": 3}, "list": [{"n": "\"", "m": 1}, {}, null, 4], "z": 0});
        assert_eq!(trim(&object, &[]), object);
        assert_eq!(
            trim(&object, &["a.b", "absent.x"]),
            json!({"a": {"b": [1, {"x": 2}]}})
        );
        assert_eq!(trim(&object, &["a.b.x", "a"]), json!({"a": object["a"]}));
        assert_eq!(
            trim(&object, &["list.n"]),
            json!({"list": [{"n": "\""}, {}, null, 4]})
        );
    }

    #[test]
    fn a_name_may_hold_dots_and_end_in_a_star() {
        let object = json!({"notes": {"a.io/x": 1, "a.io/\"y": 2, "b.io/x": 3}});
        assert_eq!(
            trim(&object, &[r"notes.a\.io/*"]),
            json!({"notes": {"a.io/x": 1, "a.io/\"y": 2}})
        );
    }

    #[test]
    fn the_next_token_is_found_without_reading_the_items() {
        let token = |body: &str| early_token(body.as_bytes());
        assert_eq!(
            token(r#"{"kind": "L", "metadata": {"continue": "t"}, "items": [unread"#),
            Some("t".into())
        );
        assert_eq!(
            token(r#"{"metadata": {"continue": ""}, "items": []}"#),
            None
        );
        assert_eq!(
            token(r#"{"items": [], "metadata": {"continue": "t"}}"#),
            None
        );
    }

    #[test]
    fn an_answer_with_no_items_is_not_an_empty_list() {
        assert!(
            Keep::default()
                .page(br#"{"status": "log in first"}"#)
                .is_err()
        );
        assert!(
            Keep::default()
                .page(br#"{"items": null}"#)
                .unwrap()
                .items
                .is_empty()
        );
    }
}
