//! Checks a config against its plugin's own JSON Schema.

mod work;

use std::collections::HashSet;

use jsonschema::error::{TypeKind, ValidationErrorKind};
use jsonschema::{JsonType, PatternOptions, ValidationError, Validator};
use nodeferry_base::text::printable_within;
use serde_json::{Value, json};

use self::work::{count_checks, count_values};
use crate::error::{ErrorKind, Failure};
use crate::text::{quoted, sentence};

const MOST_FAULTS_SHOWN: usize = 5;
const MOST_VALUES: usize = 200_000;
/// Each check that fails takes memory, so beyond this many a config is only said to fit or not.
const MOST_CHECKS_EXPLAINED: usize = 20_000;
/// What a large config may take besides, for each of its values.
const CHECKS_OF_A_VALUE: usize = 32;
/// The memory for one value of a schema: in the description, in the document and in the validator.
const BYTES_OF_A_VALUE: usize = 1024;
const MOST_DEPTH: usize = 100;
const MOST_PATTERNS: usize = 64;
/// Compiled. A pattern of ten characters can stand for megabytes.
const MOST_PATTERN_BYTES: usize = 1 << 20;

pub(crate) struct Schema {
    document: Value,
    validator: Validator,
    /// The most memory that the validator's compiled patterns can take.
    pattern_bytes: usize,
}

impl Schema {
    pub(crate) fn new(document: &Value) -> Result<Self, Failure> {
        let invalid = |fault: String| {
            ErrorKind::Unloadable.because(sentence(&format!(
                "its config schema is not valid: {fault}"
            )))
        };
        let mut expansion = Expansion {
            root: document,
            open: Vec::new(),
            values: 0,
            patterns: HashSet::new(),
        };
        expansion.visit(document).map_err(invalid)?;
        let linear = PatternOptions::regex()
            .size_limit(MOST_PATTERN_BYTES)
            .dfa_size_limit(MOST_PATTERN_BYTES);
        let validator = jsonschema::options()
            .offline()
            .with_pattern_options(linear)
            .build(document);
        let validator = validator.map_err(|error| invalid(error.to_string()))?;
        let pattern_bytes = expansion.patterns.len() * 2 * MOST_PATTERN_BYTES;
        Ok(Self {
            document: document.clone(),
            validator,
            pattern_bytes,
        })
    }

    /// Returns an estimate from above of the memory that it holds.
    pub(crate) fn bytes(&self) -> usize {
        self.pattern_bytes + count_values(&self.document) * BYTES_OF_A_VALUE
    }

    /// Returns the config as a plugin receives it. Null, which is what an absent key gives, is `{}`.
    pub(crate) fn check(&self, config: &Value) -> Result<String, Failure> {
        let empty = json!({});
        let config = if config.is_null() { &empty } else { config };
        let most = MOST_CHECKS_EXPLAINED + CHECKS_OF_A_VALUE * count_values(config);
        let refuse = |why: String| Err(ErrorKind::InvalidConfig.because(format!("config: {why}")));
        match count_checks(&self.document, config, most) {
            None => {
                return refuse(format!(
                    "its schema would take over {most} checks of it. Flatten it, or simplify the schema"
                ));
            }
            Some(..=MOST_CHECKS_EXPLAINED) => {}
            Some(_) if self.validator.is_valid(config) => return Ok(config.to_string()),
            Some(_) => {
                return refuse(
                    "it does not fit its schema, and is too large to say where. Try a part of it"
                        .into(),
                );
            }
        }
        let config = &self.unquoted(config);
        let faults: Vec<_> = self
            .validator
            .iter_errors(config)
            .take(MOST_FAULTS_SHOWN)
            .map(|fault| self.explain(&fault))
            .collect();
        if faults.is_empty() {
            Ok(config.to_string())
        } else {
            Err(ErrorKind::InvalidConfig.because(faults.join("; ")))
        }
    }

    /// Reads text as a number or a boolean where the schema refuses text: `{$env}` gives nothing else.
    fn unquoted(&self, config: &Value) -> Value {
        let mut unquoted = config.clone();
        for fault in self.validator.iter_errors(config) {
            if matches!(fault.kind(), ValidationErrorKind::Type { .. })
                && let Some(value) = unquoted.pointer_mut(fault.instance_path().as_str())
                && let Some(scalar) = value.as_str().and_then(scalar)
            {
                *value = scalar;
            }
        }
        unquoted
    }

    /// Shows no value, which may be a secret.
    fn explain(&self, fault: &ValidationError<'_>) -> String {
        let place = format!("config{}", fault.instance_path().as_str().replace('/', "."));
        let object = fault
            .schema_path()
            .as_str()
            .strip_suffix("/additionalProperties");
        let cause = match (fault.kind(), object) {
            (ValidationErrorKind::AdditionalProperties { unexpected }, Some(object)) => {
                let properties = self
                    .document
                    .pointer(&format!("{object}/properties"))
                    .and_then(Value::as_object);
                let known: Vec<_> = properties
                    .into_iter()
                    .flatten()
                    .map(|(key, _)| key.as_str())
                    .collect();
                unexpected
                    .iter()
                    .map(|key| unknown_key(key, &known))
                    .collect::<Vec<_>>()
                    .join("; ")
            }
            (ValidationErrorKind::FalseSchema, Some(_)) => "no key is allowed here".to_owned(),
            (ValidationErrorKind::Type { kind }, _) => format!("expected {}", expected(kind)),
            _ => fault.masked_with("the value").to_string(),
        };
        printable_within(format!("{place}: {cause}"), 600)
    }
}

/// In YAML's words, as the user wrote it.
fn expected(kind: &TypeKind) -> String {
    let types = match kind {
        TypeKind::Single(only) => vec![*only],
        TypeKind::Multiple(types) => types
            .iter()
            .filter(|each| *each != JsonType::Null)
            .collect(),
    };
    let words = types.into_iter().map(|each| match each {
        JsonType::Array => "a list",
        JsonType::Boolean => "true or false",
        JsonType::Integer => "a whole number",
        JsonType::Null => "no value",
        JsonType::Number => "a number",
        JsonType::Object => "a mapping",
        JsonType::String => "text",
    });
    words.collect::<Vec<_>>().join(" or ")
}

fn scalar(text: &str) -> Option<Value> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true.into()),
        "false" | "no" | "off" => Some(false.into()),
        number => number.parse().ok().map(Value::Number),
    }
}

/// A process's first schema also pays for compiling the meta-schema. This pays that ahead of time.
pub(crate) fn warm_up() {
    drop(Schema::new(&json!({"type": "object"})));
}

/// Measures a schema with its references written out. The validator runs outside the sandbox, and a
/// few lines of references can stand for billions of checks, or a chain deeper than the stack.
struct Expansion<'a> {
    root: &'a Value,
    /// From the root to the value being visited.
    open: Vec<&'a Value>,
    values: usize,
    patterns: HashSet<&'a str>,
}

impl<'a> Expansion<'a> {
    fn visit(&mut self, value: &'a Value) -> Result<(), String> {
        self.values += 1;
        if self.values > MOST_VALUES || self.open.len() > MOST_DEPTH {
            return Err(format!(
                "written out, it has over {MOST_VALUES} values or {MOST_DEPTH} levels"
            ));
        }
        // A recursive schema goes only as deep as the user's config does.
        if self.open.iter().any(|open| std::ptr::eq(*open, value)) {
            return Ok(());
        }
        self.open.push(value);
        let of_keys = value["patternProperties"].as_object().into_iter().flatten();
        self.patterns.extend(
            of_keys
                .map(|(pattern, _)| pattern.as_str())
                .chain(value["pattern"].as_str()),
        );
        if self.patterns.len() > MOST_PATTERNS {
            return Err(format!("it has over {MOST_PATTERNS} patterns"));
        }
        value
            .as_array()
            .into_iter()
            .flatten()
            .try_for_each(|item| self.visit(item))?;
        for (key, member) in value.as_object().into_iter().flatten() {
            let next = match (key.as_str(), member.as_str()) {
                // The validator decodes `%61` as `a`, and so would follow a path other than the one measured.
                ("$ref", Some(target)) if target.contains('%') => None,
                ("$ref", Some(target)) => target
                    .strip_prefix('#')
                    .and_then(|at| self.root.pointer(at)),
                ("$dynamicRef" | "$recursiveRef", Some(_)) => None,
                ("$id", Some(_)) if self.open.len() > 1 => None,
                ("id", Some(_)) if self.open.len() > 1 && self.is_in_draft_4() => None,
                _ => Some(member),
            };
            self.visit(next.ok_or_else(|| {
                format!("{key} {member}: use only `$ref`s such as \"#/$defs/name\"")
            })?)?;
        }
        self.open.pop();
        Ok(())
    }

    /// There `id` is what `$id` is later: it changes what the references under it mean.
    fn is_in_draft_4(&self) -> bool {
        self.open.iter().any(|open| {
            open["$schema"]
                .as_str()
                .is_some_and(|draft| draft.contains("draft-04"))
        })
    }
}

fn unknown_key(key: &str, known: &[&str]) -> String {
    let help = match nodeferry_base::text::meant(key, known.iter().copied()) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "no key is allowed here".to_owned(),
        None => format!("the keys are {}", known.join(", ")),
    };
    format!("unknown key {} ({help})", quoted(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(config: Value) -> String {
        let properties = json!({"every": {"type": "string"}, "keep": {"type": "integer"}});
        let schema =
            json!({"type": "object", "additionalProperties": false, "properties": properties});
        Schema::new(&schema)
            .unwrap()
            .check(&config)
            .unwrap_err()
            .message
    }

    #[test]
    fn an_unknown_key_gets_the_nearest_or_else_all() {
        assert_eq!(
            fault(json!({"evrey": "5m"})),
            "config: unknown key `evrey` (did you mean `every`?)"
        );
        assert_eq!(
            fault(json!({"colour": 1})),
            "config: unknown key `colour` (the keys are every, keep)"
        );
    }

    #[test]
    fn a_wrong_value_is_placed_and_not_shown() {
        assert_eq!(
            fault(json!({"keep": "secret"})),
            "config.keep: expected a whole number"
        );
    }

    #[test]
    fn a_schema_cannot_exhaust_the_host() {
        let chain = |length: usize, width: usize| {
            let link =
                |next| json!({"allOf": vec![json!({"$ref": format!("#/$defs/{next}")}); width]});
            let links = (0..length).map(|index| (index.to_string(), link(index + 1)));
            let defs: serde_json::Map<_, _> =
                links.chain([(length.to_string(), json!({}))]).collect();
            Schema::new(&json!({"$ref": "#/$defs/0", "$defs": defs}))
                .map(drop)
                .map_err(|f| f.message)
        };
        assert_eq!(chain(5, 2), Ok(()));
        assert!(chain(20, 9).unwrap_err().contains("written out"));
        assert!(chain(5000, 1).unwrap_err().contains("written out"));
    }

    #[test]
    fn patterns_cannot_exhaust_the_host() {
        let with = |patterns: Vec<String>| {
            Schema::new(
                &json!({"allOf": Vec::from_iter(patterns.iter().map(|text| json!({"pattern": text})))}),
            )
        };
        let numbered = |count| {
            (0..count)
                .map(|index| format!("^[a-z]+{index}?$"))
                .collect()
        };
        assert!(with(numbered(64)).is_ok());
        assert!(
            with(numbered(65))
                .err()
                .unwrap()
                .message
                .contains("over 64 patterns")
        );
        for costly in ["^(a|b.){9000}c+$", r"^(a+)+\1$"] {
            assert!(with(vec![costly.to_owned()]).is_err(), "{costly}");
        }
    }

    #[test]
    fn a_reference_that_the_validator_would_read_differently_is_refused() {
        let draft_4 = "http://json-schema.org/draft-04/schema#";
        for schema in [
            json!({"$ref": "#/$defs/%61", "$defs": {"%61": {}, "a": {}}}),
            json!({"properties": {"a": {"$id": "urn:other"}}}),
            json!({"$schema": draft_4, "properties": {"a": {"id": "urn:other"}}}),
            json!({"properties": {"a": {"$schema": draft_4, "id": "urn:other"}}}),
        ] {
            assert!(
                Schema::new(&schema)
                    .err()
                    .unwrap()
                    .message
                    .contains("use only `$ref`s"),
                "{schema}"
            );
        }
        assert!(Schema::new(&json!({"properties": {"id": {"default": {"id": "a"}}}})).is_ok());
    }

    #[test]
    fn text_becomes_the_number_or_boolean_that_the_schema_asks_for() {
        let properties = json!({
            "keep": {"type": ["integer", "null"], "minimum": 1},
            "a/b": {"items": {"type": "boolean"}},
            "name": {"type": ["string", "number"]},
        });
        let schema = Schema::new(&json!({"properties": properties})).unwrap();
        let checked =
            schema.check(&json!({"keep": "3", "a/b": ["true", "No"], "name": "7", "free": "7"}));
        let expected = json!({"keep": 3, "a/b": [true, false], "name": "7", "free": "7"});
        assert_eq!(checked, Ok(expected.to_string()));
        for keep in ["0", "1.5", "yes", ""] {
            assert!(schema.check(&json!({"keep": keep})).is_err(), "{keep}");
        }
    }

    #[test]
    fn a_recursive_schema_works() {
        let tree = json!({"type": "object", "additionalProperties": {"$ref": "#"}, "allOf": [{"$ref": "#"}]});
        let schema = Schema::new(&tree).unwrap();
        assert!(schema.check(&json!({"a": {"b": {}}})).is_ok());
        assert!(
            schema
                .check(&json!({"a": {"b": 1}}))
                .unwrap_err()
                .message
                .starts_with("config.a.b:")
        );
    }

    #[test]
    fn a_recursive_schema_cannot_double_the_work_with_each_level() {
        let inner = json!({"properties": {"a": {"$ref": "#"}}});
        let nested = |levels| (0..levels).fold(json!({}), |config, _| json!({"a": config}));
        for schema in [
            json!({"allOf": [inner, inner]}),
            json!({"allOf": [inner], "unevaluatedProperties": false}),
        ] {
            let schema = Schema::new(&schema).unwrap();
            assert!(schema.check(&nested(4)).is_ok());
            assert!(
                schema
                    .check(&nested(30))
                    .unwrap_err()
                    .message
                    .contains("checks of it")
            );
        }
    }

    #[test]
    fn a_large_config_is_still_checked() {
        let schema = Schema::new(&json!({"items": {"type": "integer"}})).unwrap();
        assert!(schema.check(&json!(vec![1; 50_000])).is_ok());
        assert!(schema.check(&json!(vec![true; 50_000])).is_err());
    }

    #[test]
    fn a_schema_cannot_make_the_host_read_a_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}").unwrap();
        let schema = json!({"$ref": format!("file://{}", file.path().display())});
        assert_eq!(
            Schema::new(&schema).err().unwrap().kind,
            ErrorKind::Unloadable
        );
    }
}
