//! Reads the files that tell git what to ignore, as a scan comes to their folders.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use parking_lot::RwLock;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::jail::Jailed;
use super::tree::is_gone;
use crate::exclude::Matcher;
use crate::ignored::{Ignored, lines_from_top};
use crate::{Error, RelativePath, Result, globs};

pub(super) const GITIGNORE: &str = ".gitignore";
/// For one file, and again for the lines of all.
const MOST_BYTES: usize = 512 << 10;

pub(super) struct Gitignores {
    /// The way from the top of the repository to the scanned folder.
    base: PathBuf,
    read: RwLock<Known>,
}

#[derive(Default)]
struct Known {
    /// By their folders, from the top of the repository. Later ones win.
    matchers: HashMap<PathBuf, Vec<Matcher>>,
    lines: Vec<String>,
}

impl Gitignores {
    /// Starts with the user's own list, the repository's, and the files in the folders above `root`. For a tenant's
    /// folder, nothing outside it is read.
    pub(super) fn above(root: &Path) -> Result<Self> {
        let real = root
            .canonicalize()
            .ok()
            .filter(|_| Jailed::find(root).is_none());
        let above = real.iter().flat_map(|real| real.ancestors());
        let top = above
            .into_iter()
            .find(|folder| folder.join(".git").exists());
        let base = real
            .as_deref()
            .zip(top)
            .and_then(|(real, top)| real.strip_prefix(top).ok());
        let gitignores = Self {
            base: base.map(Path::to_owned).unwrap_or_default(),
            read: RwLock::default(),
        };
        gitignores.add(Path::new(""), ".git")?;
        let Some(top) = top else {
            return Ok(gitignores);
        };

        let lists = ignore::gitignore::gitconfig_excludes_path().into_iter();
        let lists = lists.chain([repository_of(top).join("info/exclude")]);
        let mut files: Vec<_> = lists.map(|file| (Path::new(""), file)).collect();
        let folders = Vec::from_iter(gitignores.base.ancestors().skip(1));
        files.extend(
            folders
                .into_iter()
                .rev()
                .map(|folder| (folder, top.join(folder).join(GITIGNORE))),
        );
        for (folder, file) in files {
            let opened = rustix::fs::open(&file, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
            let text =
                text_of(opened).map_err(|cause| Error::disk("read", file.display(), cause))?;
            gitignores.add(folder, &text)?;
        }
        Ok(gitignores)
    }

    /// Reads the file of the folder at `path`, once. As for git, it cannot be a link.
    pub(super) fn enter(&self, folder: BorrowedFd<'_>, path: Option<&RelativePath>) -> Result<()> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let from_top = path.map_or(self.base.clone(), |path| self.base.join(path.as_path()));
        let text = text_of(rustix::fs::openat(folder, GITIGNORE, flags, Mode::empty()));
        let unreadable = |cause| Error::disk("read", from_top.join(GITIGNORE).display(), cause);
        self.add(&from_top, &text.map_err(unreadable)?)
    }

    fn add(&self, folder: &Path, text: &str) -> Result<()> {
        let lines = lines_from_top(folder, text);
        if lines.is_empty() {
            return Ok(());
        }
        let matcher = Matcher::new(&lines)?;
        let known = &mut *self.read.write();
        let all = [&known.lines[..], &lines].concat();
        if all.iter().map(String::len).sum::<usize>() > MOST_BYTES {
            return Err(Error::invalid(format!(
                "the .gitignore files are over {} KiB together; copy the folder in parts",
                MOST_BYTES >> 10
            )));
        }
        globs::check_size(&all)?;
        known.lines = all;
        known
            .matchers
            .entry(folder.to_owned())
            .or_default()
            .push(matcher);
        Ok(())
    }

    /// Every folder above `path` must have been entered.
    pub(super) fn ignores(&self, path: &RelativePath, is_folder: bool) -> bool {
        let path = self.base.join(path.as_path());
        let known = self.read.read();
        let nearest_first = path
            .ancestors()
            .skip(1)
            .filter_map(|folder| known.matchers.get(folder));
        let mut matchers = nearest_first.flat_map(|matchers| matchers.iter().rev());
        matchers.find_map(|matcher| matcher.verdict(&path, is_folder)) == Some(true)
    }

    pub(super) fn into_ignored(self) -> Ignored {
        Ignored {
            base: self.base.into_os_string().into_vec(),
            lines: self.read.into_inner().lines,
        }
    }
}

/// In a worktree or a submodule, `.git` is a file that leads to the repository.
fn repository_of(top: &Path) -> PathBuf {
    let follow = |folder: &Path, file: &str| {
        let opened = rustix::fs::open(
            folder.join(file),
            OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        );
        let text = text_of(opened).ok().filter(|text| !text.is_empty())?;
        Some(folder.join(text.trim_start_matches("gitdir:").trim()))
    };
    let own = follow(top, ".git").unwrap_or_else(|| top.join(".git"));
    follow(&own, "commondir").unwrap_or(own)
}

/// Empty if there is no such file.
fn text_of(opened: Result<std::os::fd::OwnedFd, Errno>) -> io::Result<String> {
    let file = match opened {
        Err(cause) if is_gone(cause) => return Ok(String::new()),
        opened => File::from(opened?),
    };
    let mut bytes = Vec::new();
    if file.metadata()?.is_file()
        && file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)? > MOST_BYTES
    {
        return Err(io::Error::other(format!(
            "it is over {} KiB",
            MOST_BYTES >> 10
        )));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
