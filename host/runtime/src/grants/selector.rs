//! Kubernetes label selectors. The server applies one to a list; for a single object, the host must.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::quoted;

pub(crate) type Labels = BTreeMap<String, String>;

/// A well-formed selector, to which a `,` and any other can only add conditions. Empty matches all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector {
    text: String,
    terms: Vec<Term>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Term {
    key: String,
    /// None stands for any value.
    values: Option<Vec<String>>,
    negated: bool,
}

impl Selector {
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether it has every condition of `other`.
    pub(super) fn is_within(&self, other: &Self) -> bool {
        other.terms.iter().all(|term| self.terms.contains(term))
    }

    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.terms.iter().all(
            |Term {
                 key,
                 values,
                 negated,
             }| {
                let has = labels
                    .get(key)
                    .is_some_and(|value| values.as_ref().is_none_or(|any| any.contains(value)));
                has != *negated
            },
        )
    }
}

fn word(text: &str) -> Option<String> {
    let text = text.trim_matches(' ');
    text.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
        .then(|| text.to_owned())
}

fn term(text: &str) -> Option<Term> {
    let text = text.trim_matches(' ');
    let (key, values, negated) = if let Some((head, set)) = text.split_once('(') {
        let (key, operator) = head.trim_end_matches(' ').rsplit_once(' ')?;
        let negated = [("in", false), ("notin", true)]
            .into_iter()
            .find(|(name, _)| *name == operator)?
            .1;
        (
            key,
            Some(
                set.strip_suffix(')')?
                    .split(',')
                    .map(word)
                    .collect::<Option<_>>()?,
            ),
            negated,
        )
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, Some(vec![word(value)?]), true)
    } else if let Some((key, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
        (key, Some(vec![word(value)?]), false)
    } else {
        text.strip_prefix('!')
            .map_or((text, None, false), |key| (key, None, true))
    };
    Some(Term {
        key: word(key).filter(|key| !key.is_empty())?,
        values,
        negated,
    })
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let mut in_set = false;
        let between_terms = |character| {
            in_set = (in_set || character == '(') && character != ')';
            character == ',' && !in_set
        };
        let terms = if text.is_empty() {
            Some(Vec::new())
        } else {
            text.split(between_terms).map(term).collect()
        };
        let terms = terms.ok_or_else(|| {
            format!(
                "{} is not a label selector, such as `app=ray` or `tier in (a,b),!legacy`",
                quoted(text)
            )
        })?;
        Ok(Self {
            text: text.to_owned(),
            terms,
        })
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.text
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_as_kubernetes_does() {
        let labels = Labels::from([
            ("a.io/app".into(), "ray".into()),
            ("empty".into(), String::new()),
        ]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for text in [
            "",
            "a.io/app=ray",
            "a.io/app == ray, empty=",
            "x!=1",
            "!x",
            "empty",
            "a.io/app in (b, ray),x notin (1)",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in [
            "a.io/app=dask",
            "a.io/app!=ray",
            "x",
            "x=",
            "!empty",
            "x in (1)",
            "empty,a.io/app notin (ray)",
        ] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_selector_that_more_text_could_widen_is_refused() {
        for text in [
            "a in (b", "a in (b,", "a in", "a=b,", ",", "=b", "a=b c", "a&b", "!a=b", "a of (b)",
        ] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
