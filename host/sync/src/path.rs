//! Paths that cannot leave the folder they belong to.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use nodeferry_base::text::printable;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

/// The folder in a destination that holds partial files and conflicts. It is never synced.
pub const PRIVATE_FOLDER: &str = ".nodeferry";
/// The most bytes in a path.
const MAX_PATH: usize = 4096;
/// The most names in a path.
pub(crate) const MAX_DEPTH: usize = 128;

/// Names joined by `/`, none of them empty, `.`, `..` or `.nodeferry`. Any other byte but NUL is fine.
///
/// Paths sort so that a folder is followed at once by all that is in it. Clones share their bytes, since a
/// listing, the ledger and a job may each hold the same million.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RelativePath(Arc<[u8]>);

impl RelativePath {
    pub fn new(path: impl Into<Vec<u8>>) -> Result<Self> {
        let path = path.into();
        match flaw(&path) {
            None => Ok(Self(path.into())),
            Some(flaw) => {
                let start = printable(&path[..path.len().min(200)]);
                Err(Error::invalid(format!(
                    "refused the path \"{start}\": {flaw}"
                )))
            }
        }
    }

    pub fn join(&self, name: &[u8]) -> Result<Self> {
        Self::new([&self.0[..], b"/", name].concat())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn first_name(&self) -> &[u8] {
        self.as_bytes()
            .split(|&byte| byte == b'/')
            .next()
            .unwrap_or_default()
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// The last name.
    pub fn name(&self) -> &[u8] {
        self.split().1
    }

    /// The folder's path, which is empty at the top, and the last name.
    pub(crate) fn split(&self) -> (&[u8], &[u8]) {
        match self.0.iter().rposition(|&byte| byte == b'/') {
            Some(slash) => (&self.0[..slash], &self.0[slash + 1..]),
            None => (&[], &self.0),
        }
    }

    pub fn parent(&self) -> Option<Self> {
        self.ancestors().next_back()
    }

    /// The folders above this path, outermost first.
    pub fn ancestors(&self) -> impl DoubleEndedIterator<Item = Self> {
        (0..self.0.len())
            .filter(|&index| self.0[index] == b'/')
            .map(|slash| Self(self.0[..slash].into()))
    }

    /// Whether `other` is this path or lies inside it.
    pub fn contains(&self, other: &Self) -> bool {
        other
            .0
            .strip_prefix(&*self.0)
            .is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
    }
}

fn flaw(path: &[u8]) -> Option<String> {
    if path.len() > MAX_PATH {
        return Some(format!("it is longer than {MAX_PATH} bytes"));
    }
    if path.contains(&0) {
        return Some("it holds a NUL byte".into());
    }
    path.split(|&byte| byte == b'/')
        .enumerate()
        .find_map(|(depth, name)| match name {
            _ if depth == MAX_DEPTH => Some(format!("it is more than {MAX_DEPTH} names deep")),
            b"" => Some("it is absolute, or has an empty name".into()),
            b"." | b".." => Some("it has . or .. as a name".into()),
            _ if is_private(name) => Some(format!("the name {} is reserved", printable(name))),
            _ => None,
        })
}

/// The private folder, in any letter case since some file systems ignore it, and the agent's own.
pub fn is_private(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(PRIVATE_FOLDER.as_bytes()) || name.starts_with(b".nodeferry-agent-")
}

impl Ord for RelativePath {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |byte: u8| if byte == b'/' { 0 } else { byte };
        // Neighbours share a long start, which is skipped a word at a time.
        let words = self
            .0
            .as_chunks::<8>()
            .0
            .iter()
            .zip(other.0.as_chunks::<8>().0);
        let same = 8 * words.take_while(|(ours, theirs)| ours == theirs).count();
        match self.0[same..]
            .iter()
            .zip(&other.0[same..])
            .find(|(ours, theirs)| ours != theirs)
        {
            Some((&ours, &theirs)) => rank(ours).cmp(&rank(theirs)),
            None => self.0.len().cmp(&other.0.len()),
        }
    }
}

impl PartialOrd for RelativePath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&printable(&self.0))
    }
}

impl fmt::Debug for RelativePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{self}\"")
    }
}

impl Serialize for RelativePath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for RelativePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(<&[u8]>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// Paths that each stand for everything in them. Only the outermost are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subtrees(Vec<RelativePath>);

impl Subtrees {
    /// The member that is `path`, or holds it.
    pub fn around(&self, path: &RelativePath) -> Option<&RelativePath> {
        let before = self
            .0
            .partition_point(|member| member <= path)
            .checked_sub(1)?;
        self.0.get(before).filter(|member| member.contains(path))
    }

    pub fn covers(&self, path: &RelativePath) -> bool {
        self.around(path).is_some()
    }

    /// Whether a member lies inside `folder`.
    pub fn leads_to_member(&self, folder: &RelativePath) -> bool {
        let next = self.0.partition_point(|member| member < folder);
        self.0
            .get(next)
            .is_some_and(|member| folder.contains(member))
    }
}

impl FromIterator<RelativePath> for Subtrees {
    fn from_iter<I: IntoIterator<Item = RelativePath>>(paths: I) -> Self {
        let mut paths = Vec::from_iter(paths);
        paths.sort_unstable();
        paths.dedup_by(|later, earlier| earlier.contains(later));
        Self(paths)
    }
}

impl std::ops::Deref for Subtrees {
    type Target = [RelativePath];

    fn deref(&self) -> &[RelativePath] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelativePath {
        RelativePath::new(text).unwrap()
    }

    #[test]
    fn paths_that_could_escape_are_refused() {
        for bad in [
            "",
            "/etc/passwd",
            "..",
            "a/../b",
            "a/",
            "a//b",
            "./a",
            "a\0b",
            ".nodeferry",
            "a/.NodeFerry/b",
        ] {
            assert!(RelativePath::new(bad).is_err(), "{bad:?}");
            let encoded = postcard::to_stdvec(bad).unwrap();
            assert!(
                postcard::from_bytes::<RelativePath>(&encoded).is_err(),
                "{bad:?}"
            );
        }
    }

    #[test]
    fn length_and_depth_are_refused_just_past_their_limits() {
        assert!(RelativePath::new("x".repeat(MAX_PATH)).is_ok());
        assert!(
            RelativePath::new("x".repeat(MAX_PATH + 1))
                .unwrap_err()
                .to_string()
                .contains("4096 bytes")
        );
        assert!(RelativePath::new(vec!["x"; MAX_DEPTH].join("/")).is_ok());
        let too_deep = RelativePath::new(vec!["x"; MAX_DEPTH + 1].join("/"));
        assert!(too_deep.unwrap_err().to_string().contains("128 names deep"));
    }

    #[test]
    fn a_folder_is_followed_by_its_contents() {
        let mut paths = ["a.txt", "a/z", "a", "a b", "a/b/c"].map(path);
        paths.sort();
        assert_eq!(paths, ["a", "a/b/c", "a/z", "a b", "a.txt"].map(path));
    }

    #[test]
    fn subtrees_cover_contents_but_not_longer_names() {
        let subtrees = Subtrees::from_iter(["a/b/c", "a/b", "d"].map(path));
        assert_eq!(*subtrees, ["a/b", "d"].map(path));
        assert!(subtrees.covers(&path("a/b/x")) && subtrees.covers(&path("d")));
        assert!(!subtrees.covers(&path("a/bc")) && !subtrees.covers(&path("a")));
        assert!(subtrees.leads_to_member(&path("a")) && !subtrees.leads_to_member(&path("c")));
    }

    #[test]
    fn display_escapes_what_could_drive_a_terminal() {
        assert_eq!(
            RelativePath::new(*b"a\x1b[2J\n\xff").unwrap().to_string(),
            "a\\u{1b}[2J\\n\\xff"
        );
    }
}
