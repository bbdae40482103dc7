//! Which key holds which path. docs/buckets.md describes this format to users.
//!
//! A file is a plain object under its own name. A link, a folder, or a file whose name cannot be a
//! key has a stand-in instead: the object `FOLDER/.nodeferry/v1/FORM/NAME`. `FOLDER` is the nearest
//! folder above it that a key can name, so a listing of any prefix finds the stand-ins below it.

use std::fmt::Write;

use nodeferry_sync::{Entry, KEPT_FOLDERS, Kind, PRIVATE_FOLDER, RelativePath};

use crate::error::{Error, Result};
use crate::url::{LONGEST_KEY, check_key};

const FORMAT: u32 = 1;
/// The longest `NAME`. MinIO refuses a part of a key that is over 255 bytes.
const LONGEST_NAME: usize = 240;
/// What a key needs after `FOLDER` for a stand-in with a hashed name.
const ROOM: usize = 64;
/// Starts a `NAME` that is a hash. No escaped name starts like this.
const HASHED: &str = "%%";
/// Beside the forms: the folder of the objects that spell out hashed names.
const NAMES: &str = "name";

/// What an object stands for. A link's object holds its target, and a folder's is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    File,
    Link,
    Folder,
}

impl Form {
    const ALL: [Self; 3] = [Self::File, Self::Link, Self::Folder];

    pub(crate) fn of(entry: &Entry) -> Self {
        match entry.kind {
            Kind::File => Self::File,
            Kind::Link(_) => Self::Link,
            Kind::Folder => Self::Folder,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Link => "link",
            Self::Folder => "folder",
        }
    }
}

/// Where to write a path.
pub(crate) struct Address {
    pub(crate) key: String,
    /// If the key has a hash for a name: the key and content of the object that spells it out.
    pub(crate) spelling: Option<(String, Vec<u8>)>,
}

/// `prefix` is empty, or ends with a slash.
pub(crate) fn address(prefix: &str, path: &RelativePath, form: Form) -> Result<Address> {
    if let Some(key) = plain_key(prefix, path).filter(|_| form == Form::File) {
        return Ok(Address {
            key,
            spelling: None,
        });
    }
    let (stand_ins, rest) = stand_ins_of(prefix, path);
    let name = escape(rest);
    let key = format!("{stand_ins}{}/{name}", form.name());
    if name.len() <= LONGEST_NAME && key.len() <= LONGEST_KEY {
        return Ok(Address {
            key,
            spelling: None,
        });
    }
    let name = hashed(rest);
    let key = format!("{stand_ins}{}/{name}", form.name());
    check_key(&key).map_err(|reason| Error::Name {
        name: path.to_string(),
        reason: reason.to_owned(),
    })?;
    Ok(Address {
        key,
        spelling: Some((format!("{stand_ins}{NAMES}/{name}"), rest.to_vec())),
    })
}

/// The prefixes to list, to find `path` and all that is in it.
pub(crate) fn prefixes(prefix: &str, path: &RelativePath) -> impl Iterator<Item = String> + use<> {
    plain_key(prefix, path)
        .into_iter()
        .chain([stand_ins_of(prefix, path).0])
}

fn plain_key(prefix: &str, path: &RelativePath) -> Option<String> {
    let key = format!("{prefix}{}", str::from_utf8(path.as_bytes()).ok()?);
    check_key(&key).is_ok().then_some(key)
}

/// The prefix of the stand-ins that `path` would be among, and the rest of the path from their folder.
fn stand_ins_of<'p>(prefix: &str, path: &'p RelativePath) -> (String, &'p [u8]) {
    let mut keys = path
        .ancestors()
        .rev()
        .filter_map(|folder| plain_key(prefix, &folder));
    let folder = match keys.find(|key| key.len() + ROOM <= LONGEST_KEY) {
        Some(key) => key + "/",
        None => prefix.to_owned(),
    };
    (
        format!("{folder}{PRIVATE_FOLDER}/v{FORMAT}/"),
        &path.as_bytes()[folder.len() - prefix.len()..],
    )
}

/// What a key means. In each case, `folder` is empty or ends with a slash.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Meaning<'k> {
    Plain,
    StandIn {
        folder: &'k str,
        form: Form,
        name: &'k str,
    },
    /// It is a version that is kept in `folder`'s private folder.
    Kept {
        folder: &'k str,
    },
    NewerFormat,
    /// Anything else in a private folder.
    Private,
}

/// `name` is a key without the pass's prefix. It comes from the bucket, and may be anything.
pub(crate) fn meaning(name: &str) -> Meaning<'_> {
    let Some(depth) = name.split('/').position(|part| part == PRIVATE_FOLDER) else {
        return Meaning::Plain;
    };
    let folder = &name[..name.split('/').take(depth).map(|part| part.len() + 1).sum()];
    let inside: Vec<_> = name.split('/').skip(depth + 1).collect();
    let [first, _, ..] = inside[..] else {
        return Meaning::Private;
    };
    if KEPT_FOLDERS.contains(&first) {
        return Meaning::Kept { folder };
    }
    match (
        first
            .strip_prefix('v')
            .and_then(|number| number.parse::<u32>().ok()),
        &inside[1..],
    ) {
        (Some(FORMAT), &[form, name]) => {
            let form = Form::ALL.into_iter().find(|known| known.name() == form);
            form.map_or(Meaning::Private, |form| Meaning::StandIn {
                folder,
                form,
                name,
            })
        }
        (Some(format), _) if format > FORMAT => Meaning::NewerFormat,
        _ => Meaning::Private,
    }
}

/// If a stand-in's name is a hash: the key of the object that spells it out.
pub(crate) fn spelling_key(key: &str) -> Option<String> {
    let (rest, name) = key.rsplit_once('/')?;
    let (stand_ins, _form) = rest.rsplit_once('/')?;
    let is_hashed =
        name.starts_with(HASHED) && stand_ins.ends_with(&format!("{PRIVATE_FOLDER}/v{FORMAT}"));
    is_hashed.then(|| format!("{stand_ins}/{NAMES}/{name}"))
}

/// Returns the keys of the stand-ins whose name the object `spelling` spells out.
pub(crate) fn keys_spelled_by(spelling: &str) -> impl Iterator<Item = String> {
    let parts = spelling.rsplit_once(&format!("/{NAMES}/")).into_iter();
    parts.flat_map(|(stand_ins, name)| {
        Form::ALL.map(|form| format!("{stand_ins}/{}/{name}", form.name()))
    })
}

pub(crate) fn hashed(name: &[u8]) -> String {
    format!("{HASHED}{}", &blake3::hash(name).to_hex()[..32])
}

fn escape(name: &[u8]) -> String {
    let mut text = String::new();
    for &byte in name {
        if byte.is_ascii_graphic() && !b"%/\\".contains(&byte) {
            text.push(byte.into());
        } else {
            let _ = write!(text, "%{byte:02X}");
        }
    }
    text
}

pub(crate) fn unescape(name: &str) -> Option<Vec<u8>> {
    let mut pieces = name.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(path: &[u8], form: Form) -> String {
        address("run/", &RelativePath::new(path).unwrap(), form)
            .unwrap()
            .key
    }

    #[test]
    fn stand_in_is_in_the_nearest_folder_that_a_key_can_name() {
        assert_eq!(key(b"a/b", Form::File), "run/a/b");
        assert_eq!(key(b"latest", Form::Link), "run/.nodeferry/v1/link/latest");
        assert_eq!(key(b"a/b", Form::Folder), "run/a/.nodeferry/v1/folder/b");
        assert_eq!(
            key(b"a/b\n/50%\xe9", Form::File),
            "run/a/.nodeferry/v1/file/b%0A%2F50%25%E9"
        );
        assert_eq!(unescape("b%0A%2F50%25%E9").unwrap(), b"b\n/50%\xe9");
    }

    #[test]
    fn path_of_any_length_has_a_key() {
        for length in 1..=250 {
            let path = RelativePath::new(vec!["x".repeat(length); 16].join("/")).unwrap();
            for form in [Form::File, Form::Folder] {
                let Address { key, spelling } = address("run/", &path, form).unwrap();
                assert_eq!(check_key(&key), Ok(()));
                assert_eq!(spelling_key(&key), spelling.map(|(key, _)| key));
            }
        }
    }

    #[test]
    fn key_is_read_by_its_outermost_private_folder() {
        for (name, expected) in [
            ("a/b.nodeferry/c", Meaning::Plain),
            (
                "a/.nodeferry/v1/link/b",
                Meaning::StandIn {
                    folder: "a/",
                    form: Form::Link,
                    name: "b",
                },
            ),
            (
                ".nodeferry/conflicts/n/.nodeferry/v1/link/b",
                Meaning::Kept { folder: "" },
            ),
            (".nodeferry/v2/link/b", Meaning::NewerFormat),
            (".nodeferry/tmp/x", Meaning::Private),
            (".nodeferry", Meaning::Private),
        ] {
            assert_eq!(meaning(name), expected, "{name}");
        }
    }
}
