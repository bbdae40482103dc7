//! What a source's `.gitignore` files leave out, as its scan reports it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::exclude::Matcher;
use crate::{RelativePath, Result, globs};

/// The lines of all the files that a scan read, as one file at the top of the repository would have them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ignored {
    /// The way from the top of the repository to the scanned folder.
    pub(crate) base: Vec<u8>,
    /// A folder's come after those of the folders above it, and so win.
    pub(crate) lines: Vec<String>,
}

impl Ignored {
    /// Returns a test of whether a path, or a folder above it, is ignored.
    pub(crate) fn test(&self) -> Result<impl Fn(&RelativePath, bool) -> bool> {
        let matcher = Matcher::new(&self.lines)?;
        let base = Path::new(OsStr::from_bytes(&self.base));
        let matches = move |path: &RelativePath, is_folder| {
            matcher.verdict(&base.join(path.as_path()), is_folder) == Some(true)
        };
        Ok(move |path: &RelativePath, is_folder| {
            matches(path, is_folder) || path.ancestors().any(|folder| matches(&folder, true))
        })
    }
}

/// Rewrites the `.gitignore` of `folder` for the top of the repository. As in git, a line that is no glob matches nothing.
pub(crate) fn lines_from_top(folder: &Path, text: &str) -> Vec<String> {
    let folder = globs::escape(&folder.join("").to_string_lossy());
    let rewrite = |line: &str| {
        let (negation, glob) = line.split_at(usize::from(line.starts_with('!')));
        let stem = glob.trim_end().trim_end_matches('/');
        if line.starts_with('#') || stem.is_empty() {
            return None;
        }
        let at_any_depth = if stem.contains('/') { "" } else { "**/" };
        let glob = with_plain_braces(glob.strip_prefix('/').unwrap_or(glob));
        Some(format!("{negation}/{folder}{at_any_depth}{glob}"))
    };
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter_map(rewrite);
    lines.filter(|line| Matcher::is_valid(line)).collect()
}

/// To git, a brace stands for itself.
fn with_plain_braces(glob: &str) -> String {
    let mut plain = String::new();
    let mut is_escaped = false;
    for character in glob.chars() {
        if matches!(character, '{' | '}') && !is_escaped {
            plain.push('\\');
        }
        is_escaped = character == '\\' && !is_escaped;
        plain.push(character);
    }
    plain
}
