//! Turns a document into typed values. Where only one reading is possible it forgives the form, as in
//! `count: "2"`; every refusal has a line, and a misspelling has the nearest right word.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Unexpected, Visitor,
};

use super::document::{Fault, Item, Value};

impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message)
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        let is_number = matches!(
            found,
            Unexpected::Unsigned(_) | Unexpected::Signed(_) | Unexpected::Float(_)
        );
        let quotable = is_number || matches!(found, Unexpected::Bool(_));
        let expected = expected.to_string();
        let found = match found {
            // Text may have come from `$env`, and be a secret.
            Unexpected::Str(_) => "text".into(),
            Unexpected::Unit => "nothing".into(),
            Unexpected::Seq => "a list".into(),
            Unexpected::Map => "a mapping".into(),
            // Its value may not be what was written: `010` is 8.
            _ if is_number && expected == "a string" => "a number".into(),
            other => other.to_string(),
        };
        let expected = match expected.as_str() {
            "u32" | "u64" => "a whole number, 0 or more",
            "a string" if quotable => "text (put it in quotes)",
            "a string" => "text",
            "a boolean" => "true or false",
            "a sequence" => "a list, as in [a, b]",
            rust if rust == "a map" || rust.starts_with("struct ") => "a mapping of keys to values",
            plain => plain,
        };
        Self::new(format!("expected {expected}, but found {found}"))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("unknown key `{key}`. {}", suggest(key, known)))
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("unknown value `{word}`. {}", suggest(word, known)))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format!("the key `{key}` is missing"))
    }
}

fn suggest(word: &str, known: &[&str]) -> String {
    match nodeferry_base::text::meant(word, known.iter().copied()) {
        Some(meant) => format!("Did you mean `{meant}`?"),
        None => format!("Choose from: {}", known.join(", ")),
    }
}

impl Item {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        T::deserialize(self).map_err(|fault| self.locate(fault))
    }

    /// The innermost item that knows of a fault gives it its line.
    fn locate(&self, mut fault: Fault) -> Fault {
        fault.line.get_or_insert(self.line);
        fault
    }
}

macro_rules! numbers_may_be_quoted {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            match self.text().and_then(|text| text.trim().parse().ok()) {
                Some(number) => visit_number(&number, visitor),
                None => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &Item {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let visited = match &self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => visit_number(number, visitor),
            Value::Text(text) => visitor.visit_str(text),
            Value::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter())),
            Value::Map(entries) => visitor.visit_map(Entries(entries)),
        };
        visited.map_err(|fault| self.locate(fault))
    }

    numbers_may_be_quoted!(deserialize_u16 deserialize_u32 deserialize_u64 deserialize_i64 deserialize_f64);

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.text().map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "on") => visitor.visit_bool(true),
            Some("false" | "no" | "off") => visitor.visit_bool(false),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    /// A key whose entries have all been commented out is empty.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.value {
            Value::Null => visitor.visit_seq(SeqDeserializer::new(std::iter::empty::<&Item>())),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.value {
            Value::Null => visitor.visit_map(Entries(&[])),
            // serde would fill a struct's fields from a list, in order.
            Value::List(_) => Err(Fault::invalid_type(Unexpected::Seq, &visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.deserialize_map(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let visited = match &self.value {
            Value::Text(word) => visitor.visit_enum(word.as_str().into_deserializer()),
            Value::Map(entries) => visitor.visit_enum(MapAccessDeserializer::new(Entries(entries))),
            _ => Err(Fault::new(format!("choose from: {}", words.join(", ")))),
        };
        visited.map_err(|fault| self.locate(fault))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 f32 char str string bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Fault> for &Item {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn visit_number<'de, V: Visitor<'de>>(
    number: &serde_json::Number,
    visitor: V,
) -> Result<V::Value, Fault> {
    match (number.as_u64(), number.as_i64()) {
        (Some(whole), _) => visitor.visit_u64(whole),
        (_, Some(negative)) => visitor.visit_i64(negative),
        _ => visitor.visit_f64(number.as_f64().unwrap_or_default()),
    }
}

/// The entries of a mapping that are still to be read.
struct Entries<'a>(&'a [(Item, Item)]);

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Fault;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Fault> {
        self.0
            .first()
            .map(|(key, _)| seed.deserialize(key).map_err(|fault| key.locate(fault)))
            .transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Fault> {
        let (key, item) = self
            .0
            .split_off_first()
            .ok_or_else(|| Fault::new("a value is missing"))?;
        seed.deserialize(item).map_err(|mut fault| {
            fault.keys.extend(key.text().map(str::to_owned));
            key.locate(fault)
        })
    }
}
