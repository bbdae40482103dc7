//! kubectl's ways to name a pod: `NAMESPACE/POD`, `KIND/NAME` and `NAMESPACE/KIND/NAME`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{PlaceError, is_node_name};

/// A kind of object that leads to pods.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Kind {
    pub(crate) singular: &'static str,
    short: &'static str,
    /// Its API group. The core group has no name.
    pub(crate) group: &'static str,
}

const POD: Kind = Kind {
    singular: "pod",
    short: "po",
    group: "",
};
const KINDS: &[Kind] = &[
    POD,
    Kind {
        singular: "service",
        short: "svc",
        group: "",
    },
    Kind {
        singular: "replicationcontroller",
        short: "rc",
        group: "",
    },
    Kind {
        singular: "deployment",
        short: "deploy",
        group: "apps",
    },
    Kind {
        singular: "statefulset",
        short: "sts",
        group: "apps",
    },
    Kind {
        singular: "daemonset",
        short: "ds",
        group: "apps",
    },
    Kind {
        singular: "replicaset",
        short: "rs",
        group: "apps",
    },
    Kind {
        singular: "job",
        short: "job",
        group: "batch",
    },
];

impl Kind {
    /// Takes `deploy`, `deployment`, `Deployments` and `deployment.apps` alike, as kubectl does.
    fn named(word: &str) -> Option<&'static Self> {
        let word = word.to_ascii_lowercase();
        let (name, group) = word.split_once('.').unwrap_or((&word, ""));
        KINDS.iter().find(|kind| {
            let has_name = [kind.short, kind.singular, &kind.plural()].contains(&name);
            has_name && (group.is_empty() || group == kind.group)
        })
    }

    pub(crate) fn plural(&self) -> String {
        format!("{}s", self.singular)
    }
}

/// A pod, or an object that stands for one of its pods. Each part is safe in a URL's path.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct PodName<'a> {
    pub(crate) namespace: Option<&'a str>,
    /// None if `name` is the pod's own.
    pub(crate) workload: Option<&'static Kind>,
    pub(crate) name: &'a str,
}

impl<'a> PodName<'a> {
    /// None for a plain id or an address. A first word that is a kind is not a namespace.
    pub(crate) fn parse(word: &'a str) -> Option<Self> {
        let parts: Vec<&str> = word.split('/').collect();
        if !parts.iter().all(|part| is_node_name(part)) {
            return None;
        }
        let (namespace, kind, name) = match parts[..] {
            [first, name] => match Kind::named(first) {
                Some(kind) => (None, kind, name),
                None => (Some(first), &POD, name),
            },
            [namespace, kind, name] => (Some(namespace), Kind::named(kind)?, name),
            _ => return None,
        };
        Some(Self {
            namespace,
            workload: (*kind != POD).then_some(kind),
            name,
        })
    }

    /// Whether `NAME:path` could as well be the name of a file: see [`starts_like_a_nodes`].
    /// It is one if Kubernetes allows no such pod, or if it reads as a time of day.
    pub(super) fn is_file_name(&self, path: &[u8]) -> bool {
        let is_lower_case =
            |word: &str| !word.contains(|c: char| c.is_ascii_uppercase() || c == '_');
        let is_namespace = |word: &str| is_lower_case(word) && !word.contains('.');
        let is_valid = self.namespace.is_none_or(is_namespace) && is_lower_case(self.name);
        let is_number = self.name.bytes().all(|byte| byte.is_ascii_digit());
        let is_time = is_number && path.first().is_some_and(u8::is_ascii_digit);
        !starts_like_a_nodes(path) && (!is_valid || is_time)
    }
}

/// Whether what follows a colon is empty, or starts at `/`, `~` or `.`. A file's name seldom goes on so.
fn starts_like_a_nodes(path: &[u8]) -> bool {
    matches!(first_name(path), b"" | b"~" | b"." | b"..")
}

fn first_name(path: &[u8]) -> &[u8] {
    path.split(|&byte| byte == b'/').next().unwrap_or_default()
}

/// The local path that `word:path` means, if what is in `base` shows that it means one.
pub(super) fn local_reading(
    word: &str,
    path: &Path,
    base: &Path,
) -> Result<Option<PathBuf>, PlaceError> {
    let Some((pod, (folder, _))) = PodName::parse(word).zip(word.rsplit_once('/')) else {
        return Ok(None);
    };
    if !exists(base, Path::new(folder)) {
        return Ok(None);
    }
    let path = path.as_os_str().as_bytes();
    let joined = |path| PathBuf::from(OsStr::from_bytes(&[word.as_bytes(), b":", path].concat()));
    let whole = joined(path);
    let entry = joined(first_name(path));
    // Behind a link nothing is looked up, so a path with a colon there counts as absent.
    let has_entry = is_folder(base, Path::new(folder)) && exists(base, &entry);
    let ambiguous = || Err(PlaceError::Ambiguous(whole.to_string_lossy().into()));
    if starts_like_a_nodes(path) {
        return if has_entry { ambiguous() } else { Ok(None) };
    }
    // `deploy` and `jobs` are common names of folders, so one of those alone proves nothing.
    let is_new_in_folder = whole == entry && pod.namespace.is_some();
    if has_entry || is_new_in_folder {
        Ok(Some(whole))
    } else {
        ambiguous()
    }
}

/// Follows no link, since a tenant's could lead out of its folder.
fn exists(base: &Path, path: &Path) -> bool {
    path.parent().is_none_or(|parent| is_folder(base, parent))
        && base.join(path).symlink_metadata().is_ok()
}

fn is_folder(base: &Path, path: &Path) -> bool {
    let mut reached = base.to_owned();
    path.iter().all(|name| {
        reached.push(name);
        reached
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir())
    })
}
