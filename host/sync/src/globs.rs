//! Compiles globs over relative paths, within a bound on their cost.

use std::fmt::Display;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use nodeferry_base::text::printable;

use crate::{Error, Result};

/// Compiling takes about a thousand times this, and a tenant, a policy or a node chooses the globs.
const MOST_WILDCARD_BYTES: usize = 64 << 10;

fn has_wildcard(glob: &str) -> bool {
    glob.contains(['*', '?', '[', '{'])
}

/// Returns about how many bytes `glob` takes once it is compiled. One with no wildcard is only looked up.
pub(crate) fn compiled_size(glob: &str) -> usize {
    256 + glob.len() * if has_wildcard(glob) { 256 } else { 64 }
}

pub(crate) fn check_size(globs: &[String]) -> Result<()> {
    let with_wildcards = globs.iter().filter(|glob| has_wildcard(glob));
    if with_wildcards.map(String::len).sum::<usize>() <= MOST_WILDCARD_BYTES {
        return Ok(());
    }
    let most = MOST_WILDCARD_BYTES >> 10;
    Err(Error::invalid(format!(
        "the globs with wildcards are over {most} KiB; use fewer"
    )))
}

pub(crate) fn invalid(glob: &str, cause: impl Display) -> Error {
    Error::invalid(format!(
        "\"{}\" is not a valid glob: {cause}; put \\ before a character that stands for itself",
        printable(glob.as_bytes())
    ))
}

/// Returns a glob that matches only `text`.
pub fn escape(text: &str) -> String {
    let mut glob = String::new();
    for character in text.chars() {
        if "\\*?[]{}!# ".contains(character) {
            glob.push('\\');
        }
        glob.push(character);
    }
    glob
}

/// A glob with no `/` matches a name at any depth, and one with a `/` matches from the top.
pub(crate) fn compile(globs: &[String]) -> Result<GlobSet> {
    check_size(globs)?;
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        let trimmed = glob.trim_end_matches('/');
        let whole = match trimmed.strip_prefix("./").or(trimmed.strip_prefix('/')) {
            Some(anchored) => anchored.to_owned(),
            None if trimmed.contains('/') => trimmed.to_owned(),
            None => format!("**/{trimmed}"),
        };
        if glob.starts_with('!') {
            return Err(invalid(glob, "it cannot be negated here"));
        }
        if trimmed.is_empty() {
            return Err(invalid(glob, "it names nothing"));
        }
        let compiled = GlobBuilder::new(&whole).literal_separator(true).build();
        set.add(compiled.map_err(|error| invalid(glob, error.kind()))?);
    }
    set.build()
        .map_err(|error| Error::invalid(format!("the globs are too complex: {}", error.kind())))
}
