//! Globs over relative paths.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use nodeferry_base::text::printable;

use crate::{Charge, Error, Memory, RelativePath, Result};

/// Compiling takes about a thousand times this, and a tenant or a policy chooses the globs.
const MOST_WILDCARD_BYTES: usize = 64 << 10;

/// Paths that a pass neither copies nor deletes.
///
/// As in `.gitignore`: a glob with no `/` matches a name at any depth, one with a `/` matches from
/// the top, and one that ends in `/` matches only folders.
#[derive(Clone, Debug, Default)]
pub struct Excludes {
    globs: Vec<String>,
    any: GlobSet,
    folders: GlobSet,
    _charge: Option<Charge>,
}

impl Excludes {
    pub fn new(globs: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let globs: Vec<String> = globs.into_iter().map(Into::into).collect();
        let any = compile(
            globs
                .iter()
                .map(String::as_str)
                .filter(|glob| !glob.ends_with('/')),
        )?;
        let folders = compile(
            globs
                .iter()
                .map(String::as_str)
                .filter(|glob| glob.ends_with('/')),
        )?;
        Ok(Self {
            globs,
            any,
            folders,
            _charge: None,
        })
    }

    /// Has what was compiled count against `memory`, for as long as any clone of it lives.
    pub fn charged(self, memory: Option<&Memory>) -> Result<Self> {
        let bytes = self.globs.iter().map(|glob| compiled_size(glob)).sum();
        Ok(Self {
            _charge: memory.map(|memory| memory.charge(bytes)).transpose()?,
            ..self
        })
    }

    /// Looks at `path` alone: a scan never enters an excluded folder.
    pub fn matches(&self, path: &RelativePath, is_folder: bool) -> bool {
        !self.globs.is_empty()
            && (self.any.is_match(path.as_path())
                || is_folder && self.folders.is_match(path.as_path()))
    }

    /// Whether `path`, or a folder above it, is excluded.
    pub fn covers(&self, path: &RelativePath, is_folder: bool) -> bool {
        !self.globs.is_empty()
            && (self.matches(path, is_folder)
                || path.ancestors().any(|folder| self.matches(&folder, true)))
    }

    pub fn globs(&self) -> &[String] {
        &self.globs
    }
}

fn has_wildcard(glob: &str) -> bool {
    glob.contains(['*', '?', '[', '{'])
}

/// Returns about how many bytes `glob` takes once it is compiled. One with no wildcard is only looked up.
pub(crate) fn compiled_size(glob: &str) -> usize {
    256 + glob.len() * if has_wildcard(glob) { 256 } else { 64 }
}

pub(crate) fn compile<'a>(globs: impl IntoIterator<Item = &'a str>) -> Result<GlobSet> {
    let mut set = GlobSetBuilder::new();
    let mut wildcard_bytes = 0;
    for glob in globs {
        wildcard_bytes += if has_wildcard(glob) { glob.len() } else { 0 };
        if wildcard_bytes > MOST_WILDCARD_BYTES {
            let most = MOST_WILDCARD_BYTES >> 10;
            return Err(Error::invalid(format!(
                "the globs with wildcards are over {most} KiB; use fewer"
            )));
        }
        let trimmed = glob.trim_end_matches('/');
        let whole = match trimmed.strip_prefix("./").or(trimmed.strip_prefix('/')) {
            Some(anchored) => anchored.to_owned(),
            None if trimmed.contains('/') => trimmed.to_owned(),
            None => format!("**/{trimmed}"),
        };
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!(
                "\"{}\" is not a valid glob: {cause}; put \\ before a character that stands for itself",
                printable(glob.as_bytes())
            ))
        };
        if glob.starts_with('!') {
            return Err(invalid(&"an exclusion cannot be negated"));
        }
        if trimmed.is_empty() {
            return Err(invalid(&"it names nothing"));
        }
        set.add(
            GlobBuilder::new(&whole)
                .literal_separator(true)
                .build()
                .map_err(|error| invalid(error.kind()))?,
        );
    }
    set.build()
        .map_err(|error| Error::invalid(format!("the globs are too complex: {}", error.kind())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_match_as_in_gitignore() {
        for (glob, path, is_folder, expected) in [
            ("*.tmp", "a/b/c.tmp", false, true),
            ("*.tmp", "c.tmp.txt", false, false),
            ("/top", "top", false, true),
            ("/top", "a/top", false, false),
            ("./top", "top", false, true),
            ("a/*.log", "a/x.log", false, true),
            ("a/*.log", "a/b/x.log", false, false),
            ("a/**/x", "a/b/c/x", false, true),
            ("cache/", "a/cache", true, true),
            ("cache/", "a/cache", false, false),
            (r"trial\[0\]", "trial[0]", false, true),
        ] {
            let excludes = Excludes::new([glob]).unwrap();
            assert_eq!(
                excludes.matches(&RelativePath::new(path).unwrap(), is_folder),
                expected,
                "{glob} {path}"
            );
        }
    }

    #[test]
    fn a_broken_glob_is_named() {
        assert!(
            Excludes::new(["trial[0"])
                .unwrap_err()
                .to_string()
                .contains("\"trial[0\" is not a valid glob")
        );
        assert!(Excludes::new([""]).is_err() && Excludes::new(["!keep.log"]).is_err());
    }
}
