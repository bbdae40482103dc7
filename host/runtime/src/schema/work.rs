//! Counts the checks that one config would take, before the validator is let loose on it.
//!
//! A schema that refers to itself twice doubles them with each level of the config.

use serde_json::Value;

/// The most that checking `config` can take, or none if that is over `most`.
pub(super) fn count_checks(schema: &Value, config: &Value, most: usize) -> Option<usize> {
    let mut count = Count {
        root: schema,
        left: most,
        open: Vec::new(),
    };
    count.visit(schema, config)?;
    Some(most - count.left)
}

pub(super) fn count_values(config: &Value) -> usize {
    1 + children(config).map(count_values).sum::<usize>()
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|keys| keys.values()))
}

/// The stack is the validator's too.
const MOST_DEPTH: usize = 400;

struct Count<'a> {
    root: &'a Value,
    left: usize,
    /// Each schema that is being applied, with its value.
    open: Vec<(&'a Value, &'a Value)>,
}

impl<'a> Count<'a> {
    /// `schema` may also be a list of schemas.
    fn visit(&mut self, schema: &'a Value, value: &'a Value) -> Option<()> {
        self.left = self
            .left
            .checked_sub(1)
            .filter(|_| self.open.len() < MOST_DEPTH)?;
        if self
            .open
            .iter()
            .any(|open| std::ptr::eq(open.0, schema) && std::ptr::eq(open.1, value))
        {
            return Some(());
        }
        self.open.push((schema, value));
        schema
            .as_array()
            .into_iter()
            .flatten()
            .try_for_each(|each| self.visit(each, value))?;
        // To learn what is unevaluated, the validator applies the other keywords again.
        let rounds = 1 + ["unevaluatedProperties", "unevaluatedItems"]
            .iter()
            .filter(|key| schema.get(key).is_some())
            .count();
        for _ in 0..rounds {
            let mut keywords = schema.as_object().into_iter().flatten();
            keywords.try_for_each(|(keyword, inner)| self.apply(keyword, inner, value))?;
        }
        self.open.pop();
        Some(())
    }

    fn apply(&mut self, keyword: &str, inner: &'a Value, value: &'a Value) -> Option<()> {
        match keyword {
            "$ref" => {
                let target = inner
                    .as_str()
                    .and_then(|target| self.root.pointer(target.strip_prefix('#')?));
                target.map_or(Some(()), |target| self.visit(target, value))
            }
            "allOf" | "anyOf" | "oneOf" | "not" | "if" | "then" | "else" => {
                self.visit(inner, value)
            }
            "dependentSchemas" | "dependencies" | "dependentRequired" => {
                children(inner).try_for_each(|each| self.visit(each, value))
            }
            "properties" => {
                let mut members = value.as_object().into_iter().flatten();
                members.try_for_each(|(key, member)| {
                    self.visit(inner.get(key).unwrap_or(&Value::Null), member)
                })
            }
            "patternProperties" => {
                children(inner).try_for_each(|each| self.visit_children(each, value))
            }
            "additionalProperties"
            | "unevaluatedProperties"
            | "propertyNames"
            | "items"
            | "prefixItems"
            | "additionalItems"
            | "unevaluatedItems"
            | "contains" => self.visit_children(inner, value),
            // Each word may be a fault, or be copied into one.
            "required" | "enum" | "const" => {
                self.left = self.left.checked_sub(count_values(inner))?;
                Some(())
            }
            _ => Some(()),
        }
    }

    fn visit_children(&mut self, schema: &'a Value, value: &'a Value) -> Option<()> {
        children(value).try_for_each(|child| self.visit(schema, child))
    }
}
