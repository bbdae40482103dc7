//! Compares folders, with code that shares nothing with the product's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// All that is under a folder, `.nodeferry` included.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Tree(pub(crate) BTreeMap<PathBuf, Item>);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Item {
    /// `modified` is in whole seconds, which is all that tar keeps.
    File {
        size: u64,
        hash: blake3::Hash,
        mode: u32,
        modified: i64,
    },
    Folder {
        mode: u32,
    },
    Link(PathBuf),
    Special,
}

impl Tree {
    #[track_caller]
    pub(crate) fn read(root: &Path) -> Self {
        assert!(root.is_dir(), "{} is not a folder", root.display());
        let (mut items, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).unwrap() {
                let path = entry.unwrap().path();
                let item = Item::read(&path);
                items.insert(path.strip_prefix(root).unwrap().to_owned(), item);
                if !path.is_symlink() && path.is_dir() {
                    folders.push(path);
                }
            }
        }
        Self(items)
    }

    /// Leaves out the records of checkpoints, and their private folder if it holds nothing else.
    pub(crate) fn without_records(mut self) -> Self {
        self.0.retain(|path, _| {
            !path.starts_with(".nodeferry/checkpoints") && path != Path::new(".nodeferry")
        });
        self
    }

    /// Fails with the first differences. Two empty trees prove nothing, and fail too.
    #[track_caller]
    pub(crate) fn assert_same(&self, other: &Self) {
        assert!(
            !self.0.is_empty() || !other.0.is_empty(),
            "both trees are empty"
        );
        let paths: BTreeSet<&PathBuf> = self.0.keys().chain(other.0.keys()).collect();
        let differences: Vec<String> = (paths
            .into_iter()
            .map(|path| (path, self.0.get(path), other.0.get(path))))
        .filter(|(_, left, right)| left != right)
        .map(|(path, left, right)| format!("{path:?}\n   left: {left:?}\n  right: {right:?}"))
        .collect();
        let first = &differences[..differences.len().min(10)];
        assert!(
            differences.is_empty(),
            "{} paths differ:\n{}",
            differences.len(),
            first.join("\n")
        );
    }
}

impl Item {
    fn read(path: &Path) -> Self {
        let metadata = fs::symlink_metadata(path).unwrap();
        let mode = metadata.mode() & 0o7777;
        if metadata.is_file() {
            let hash = blake3::Hasher::new()
                .update_reader(File::open(path).unwrap())
                .unwrap()
                .finalize();
            Self::File {
                size: metadata.len(),
                hash,
                mode,
                modified: metadata.mtime(),
            }
        } else if metadata.is_dir() {
            Self::Folder { mode }
        } else if metadata.is_symlink() {
            Self::Link(fs::read_link(path).unwrap())
        } else {
            Self::Special
        }
    }
}

/// Names, contents, modes, link targets and files' times must all agree.
#[track_caller]
pub(crate) fn assert_same_tree(left: impl AsRef<Path>, right: impl AsRef<Path>) {
    Tree::read(left.as_ref()).assert_same(&Tree::read(right.as_ref()));
}
