//! One end of a leg: a path on the driver or on a node, or a place in a bucket.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeferry_base::{Error, Result};
use nodeferry_bucket::Bucket;
use nodeferry_sync::{Cancel, Excludes, Kind, Listing, Location, Shape};
use tokio::task::spawn_blocking;

use crate::node::{NodeError, NodeLink, tar};

#[derive(Clone)]
pub(super) enum End {
    Driver(PathBuf),
    Node(NodeLink, PathBuf),
    Bucket(Bucket),
}

/// How files can be moved to and from an end.
pub(super) enum Access<'a> {
    Passes(Location),
    Tar {
        link: &'a NodeLink,
        path: &'a Path,
        why: String,
    },
    Bucket(Location),
}

/// What a path stands for if it is itself a link.
#[derive(Clone, Copy)]
pub(super) enum IfLink {
    Follow,
    Keep,
}

impl IfLink {
    pub(super) fn apply(self, location: Location) -> Location {
        match self {
            Self::Follow => location,
            Self::Keep => location.unfollowed(),
        }
    }
}

impl End {
    /// Connects, if that has not been done or the connection has died.
    pub(super) async fn access(&self) -> Result<Access<'_>> {
        match self {
            Self::Driver(path) => Ok(Access::Passes(Location::driver(path))),
            Self::Bucket(bucket) => {
                let shared = bucket.clone();
                Ok(Access::Bucket(
                    spawn_blocking(move || shared.location(&Cancel::new())).await??,
                ))
            }
            Self::Node(link, path) => {
                link.location(path)
                    .await
                    .map(Access::Passes)
                    .or_else(|error| {
                        let why = NodeError::unfit(&error).map(String::from).ok_or(error)?;
                        Ok(Access::Tar { link, path, why })
                    })
            }
        }
    }

    /// What is there, if anything.
    pub(super) async fn kind(&self, link: IfLink) -> Result<Option<Kind>> {
        Ok(match self.access().await? {
            Access::Passes(location) | Access::Bucket(location) => {
                spawn_blocking(move || link.apply(location).kind()).await??
            }
            Access::Tar { link, path, .. } => tar::kind(link, path).await?,
        })
    }

    /// The same for a source, with its listing if it is a single file on a node. That costs no more, and spares the pass
    /// a round trip.
    pub(super) async fn glance(&self, link: IfLink) -> Result<(Option<Kind>, Option<Listing>)> {
        let (Self::Node(..), Access::Passes(location)) = (self, self.access().await?) else {
            return Ok((self.kind(link).await?, None));
        };
        let top = move || link.apply(location).scan(Some(&[]), &Excludes::default());
        let listing = spawn_blocking(top).await??;
        Ok(match listing.survey.shape {
            Shape::Missing => (None, None),
            Shape::Folder => (Some(Kind::Folder), None),
            Shape::Single => (
                listing.entries().first().map(|only| only.kind.clone()),
                Some(listing),
            ),
        })
    }

    /// What it is called inside another folder. `folder/.` has no name: it stands for the contents.
    pub(super) fn name(&self) -> Option<&OsStr> {
        match self {
            Self::Node(_, path) if path == Path::new("~") => None,
            Self::Driver(path) | Self::Node(_, path) => last_name(path),
            Self::Bucket(bucket) => bucket.url().file_name().map(OsStr::new),
        }
    }

    pub(super) fn ends_with_slash(&self) -> bool {
        match self {
            Self::Driver(path) | Self::Node(_, path) => path.as_os_str().as_bytes().ends_with(b"/"),
            Self::Bucket(bucket) => bucket.url().names_folder(),
        }
    }

    pub(super) fn join(&self, name: &OsStr) -> Result<Self> {
        Ok(match self {
            Self::Driver(path) => Self::Driver(path.join(name)),
            Self::Node(link, path) => Self::Node(link.clone(), path.join(name)),
            Self::Bucket(bucket) => {
                let refusal =
                    || Error::failure(format!("a bucket cannot hold {name:?}, which is not UTF-8"));
                Self::Bucket(bucket.join(name.to_str().ok_or_else(refusal)?)?)
            }
        })
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(path) => write!(f, "{}", path.display()),
            Self::Node(link, path) => write!(f, "{}:{}", link.name(), path.display()),
            Self::Bucket(bucket) => write!(f, "{}", bucket.url()),
        }
    }
}

/// The name that `path` ends in, unless that is `.` or `..`.
pub fn last_name(path: &Path) -> Option<&OsStr> {
    let name = path
        .as_os_str()
        .as_bytes()
        .rsplit(|&byte| byte == b'/')
        .find(|name| !name.is_empty())?;
    (name != b"." && name != b"..").then(|| OsStr::from_bytes(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_ends_in_a_real_name_has_one() {
        for (path, name) in [
            ("data", Some("data")),
            ("/a/data//", Some("data")),
            ("a/.hidden", Some(".hidden")),
            ("data/.", None),
            ("data/./", None),
            ("..", None),
            ("/", None),
        ] {
            assert_eq!(last_name(Path::new(path)), name.map(OsStr::new), "{path}");
        }
    }
}
