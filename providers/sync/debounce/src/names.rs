//! Patterns for the name of a file or folder.

use nodeferry_sdk::{Value, json};
use serde::Deserialize;

/// One pattern or a list of them, in which `*` stands for any text and `?` for one character.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Names {
    One(String),
    Many(Vec<String>),
}

impl Names {
    /// Leaves out the rest of the glob syntax, so that the host reads a pattern just as we do.
    pub fn schema(description: &str) -> Value {
        let pattern = r"^[^/\\\[\]{}]+$";
        json!({
            "description": description,
            "type": ["string", "array"],
            "pattern": pattern,
            "items": {"type": "string", "pattern": pattern},
        })
    }

    pub fn of(patterns: &[&str]) -> Self {
        Self::Many(
            patterns
                .iter()
                .map(|pattern| (*pattern).to_owned())
                .collect(),
        )
    }

    pub fn patterns(&self) -> &[String] {
        match self {
            Self::One(pattern) => std::slice::from_ref(pattern),
            Self::Many(patterns) => patterns,
        }
    }

    /// Whether the last name of `path` fits a pattern.
    pub fn matches(&self, path: &str) -> bool {
        let name = path.rsplit_once('/').map_or(path, |(_, name)| name);
        self.patterns()
            .iter()
            .any(|pattern| fits(pattern.as_bytes(), name.as_bytes()))
    }
}

/// Only the latest `*` ever needs to take more, so no name makes this slow.
fn fits(mut pattern: &[u8], mut name: &[u8]) -> bool {
    let mut star: Option<(&[u8], &[u8])> = None;
    loop {
        (pattern, name) = match (pattern, name, star) {
            ([], [], _) => return true,
            ([b'*', rest @ ..], ..) => *star.insert((rest, name)),
            ([want, rest @ ..], [got, more @ ..], _) if want == got || *want == b'?' => {
                (rest, more)
            }
            (.., Some((rest, [_, more @ ..]))) => *star.insert((rest, more)),
            _ => return false,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_fits_the_whole_of_the_last_name() {
        let names = Names::of(&["*.log", "events.*", "step-??", "a*b*c"]);
        for path in [
            "x.log",
            ".log",
            "t/x.log.log",
            "events.",
            "events.out.1",
            "step-01",
            "abc",
            "abbcbc",
        ] {
            assert!(names.matches(path), "{path}");
        }
        for path in [
            "x.log.1",
            "x.log/weights",
            "my-events.out",
            "step-1",
            "step-001",
            "abcb",
            "",
        ] {
            assert!(!names.matches(path), "{path}");
        }
    }
}
