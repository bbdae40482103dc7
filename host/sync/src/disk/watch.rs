//! Follows the changes in a folder with inotify, and by polling wherever that fails.

use std::collections::{BTreeSet, HashMap};
use std::io::{PipeReader, PipeWriter, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::address::Address;
use super::file_system::FileSystem;
use super::gitignore::GITIGNORE;
use super::jail::Jailed;
use super::root::Root;
use super::scan::scan;
use super::tree;
use crate::Survey;
use crate::cancel::Interrupt;
use crate::{Cancel, Entry, Error, Excludes, RelativePath, Result, Shape, Stamp, Subtrees};

/// Events that come this close together are reported together.
const GATHER: Duration = Duration::from_millis(5);
/// How often a missing folder is looked for, and the shortest time between polls.
const RETRY: Duration = Duration::from_millis(200);
/// How often to check that the path still leads to the watched folder. No event tells of a link or
/// a folder above it that is replaced.
const RECHECK: Duration = Duration::from_secs(1);
/// Polling waits this many times as long as its scan took, and so uses under 1% of a core.
const POLL_FACTOR: u32 = 150;
const SLOWEST_POLL: Duration = Duration::from_secs(30);
/// With more paths than this, a whole scan is the cheaper way to learn what changed.
pub(crate) const MAX_PATHS: usize = 1000;
/// With the folders above them and the longest paths, so many files still fit a frame.
const MOST_DESCRIBED: usize = 200;

/// What may have changed.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Paths {
        /// Each stands for all that is in it.
        paths: Vec<RelativePath>,
        /// A scan of those that are files. That spares the host one for each line of a log.
        entries: Vec<Entry>,
        survey: Box<Survey>,
    },
    Everything,
}

pub(crate) struct LocalWatcher {
    address: Address,
    excludes: Excludes,
    cancel: Cancel,
    /// Becomes readable when `cancel` is raised.
    alarm: (PipeReader, Arc<PipeWriter>),
    method: Method,
}

enum Method {
    /// Nothing is watched yet: at the start, and after events were lost.
    Unarmed,
    /// There is nothing to watch, and that has been reported.
    Missing,
    Inotify(Watches),
    Polling {
        tree: Stamp,
        pause: Duration,
    },
}

impl Interrupt for PipeWriter {
    fn interrupt(&self) {
        let _ = (&*self).write(&[0]);
    }
}

impl LocalWatcher {
    pub(crate) fn new(address: Address, excludes: Excludes, cancel: Cancel) -> Result<Self> {
        let (reader, writer) = std::io::pipe()
            .map_err(|cause| Error::disk("watch", address.as_path().display(), cause))?;
        let writer = Arc::new(writer);
        cancel.register(Arc::downgrade(&writer) as Weak<dyn Interrupt>);
        Ok(Self {
            address,
            excludes,
            cancel,
            alarm: (reader, writer),
            method: Method::Unarmed,
        })
    }

    pub(crate) fn next(&mut self) -> Result<Report> {
        let is_missing = |address: &Address| address.stat().ok().flatten().is_none();
        loop {
            self.cancel.check()?;
            match &mut self.method {
                Method::Missing if is_missing(&self.address) => self.cancel.sleep(RETRY)?,
                Method::Unarmed if is_missing(&self.address) => {
                    self.method = Method::Missing;
                    return Ok(Report::Everything);
                }
                Method::Unarmed | Method::Missing => {
                    self.method = Watches::new(&self.address, &self.excludes)
                        .map_or_else(|| self.poll(), Method::Inotify);
                    return Ok(Report::Everything);
                }
                Method::Inotify(watches) => {
                    match watches.wait(&self.address, &self.excludes, &self.alarm.0) {
                        None => self.method = Method::Unarmed,
                        Some(paths) if paths.is_empty() => {}
                        Some(paths) if paths.len() > MAX_PATHS => return Ok(Report::Everything),
                        Some(paths) => {
                            return Ok(self.describe(&paths).unwrap_or(Report::Everything));
                        }
                    }
                }
                &mut Method::Polling {
                    tree: before,
                    pause,
                } => {
                    self.cancel.sleep(pause)?;
                    self.method = self.poll();
                    if !matches!(self.method, Method::Polling { tree, .. } if tree == before) {
                        return Ok(Report::Everything);
                    }
                }
            }
        }
    }

    /// None if the location cannot be read.
    fn describe(&self, paths: &Subtrees) -> Option<Report> {
        let mut cursor = Root::existing(&self.address).ok()?.cursor();
        let is_file = |path: &&RelativePath| matches!(cursor.stat(path), Ok(Some(stat)) if tree::is_file(&stat));
        let files = paths
            .iter()
            .filter(is_file)
            .take(MOST_DESCRIBED)
            .cloned()
            .collect();
        let mut entries = Vec::new();
        let survey = scan(&self.address, Some(&files), &self.excludes, &mut |found| {
            entries.extend(found);
            // A file may have become a large folder since.
            if entries.len() > MOST_DESCRIBED * 4 {
                Err(Error::cancelled())
            } else {
                Ok(())
            }
        });
        Some(Report::Paths {
            paths: paths.to_vec(),
            entries,
            survey: Box::new(survey.ok()?),
        })
    }

    /// Sums the stamps of the whole tree, so that only a change costs the host a scan.
    fn poll(&self) -> Method {
        let started = Instant::now();
        let mut sum = 0_u64;
        let _ = scan(&self.address, None, &self.excludes, &mut |entries| {
            // A file that settles changes the sum once more, in case its stamp hid a write.
            sum = entries.iter().fold(sum, |sum, entry| {
                sum.wrapping_add(entry.stamp().0 ^ u64::from(entry.settled))
            });
            self.cancel.check()
        });
        Method::Polling {
            tree: Stamp(sum),
            pause: (started.elapsed() * POLL_FACTOR).clamp(RETRY, SLOWEST_POLL),
        }
    }
}

struct Watches {
    inotify: OwnedFd,
    root: PathBuf,
    /// The device and inode that `root` led to.
    identity: (u64, u64),
    /// The folder behind each watch. The root's has no path.
    folders: HashMap<i32, Option<RelativePath>>,
}

impl Watches {
    /// None if inotify is out of watches, or would miss writes.
    fn new(address: &Address, excludes: &Excludes) -> Option<Self> {
        let root = address.resolve();
        let identity = identify(&root)?;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let mut watches = Self {
            inotify,
            root,
            identity,
            folders: HashMap::new(),
        };
        watches.add(None)?;
        watches.add_below(address, None, excludes)?;
        Some(watches)
    }

    /// Returns whether the folder is newly watched.
    fn add(&mut self, folder: Option<&RelativePath>) -> Option<bool> {
        let events = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MOVE_SELF
            | WatchFlags::ONLYDIR
            | WatchFlags::EXCL_UNLINK;
        let path = folder.map_or_else(
            || self.root.clone(),
            |folder| self.root.join(folder.as_path()),
        );
        // inotify hears nothing of other machines' writes, and such a mount may lie below the root.
        let file_system = rustix::fs::statfs(&path)
            .as_ref()
            .map(FileSystem::from)
            .ok();
        if matches!(file_system, Some(FileSystem::Shared | FileSystem::Virtual)) {
            return None;
        }
        let added = match Jailed::find(&path).map(|jailed| jailed.folder(false)) {
            // inotify takes no descriptor, and would follow a link on the way.
            Some(Ok(open)) => inotify::add_watch(
                &self.inotify,
                format!("/proc/self/fd/{}", open.as_raw_fd()),
                events,
            ),
            Some(Err(cause)) => Err(Errno::from_io_error(&cause).unwrap_or(Errno::INVAL)),
            None if folder.is_some() => {
                inotify::add_watch(&self.inotify, &path, events | WatchFlags::DONT_FOLLOW)
            }
            None => inotify::add_watch(&self.inotify, &path, events),
        };
        match added {
            Ok(watch) => Some(self.folders.insert(watch, folder.cloned()).is_none()),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if folder.is_some() => Some(false),
            Err(_) => None,
        }
    }

    /// A folder can gain another between its scan and its watch, so new ones are scanned again.
    fn add_below(
        &mut self,
        address: &Address,
        mut paths: Option<Subtrees>,
        excludes: &Excludes,
    ) -> Option<()> {
        while paths.as_ref().is_none_or(|paths| !paths.is_empty()) {
            let mut found = Vec::new();
            let survey = scan(address, paths.as_ref(), excludes, &mut |entries| {
                found.extend(
                    entries
                        .into_iter()
                        .filter(|entry| entry.is_folder())
                        .map(|entry| entry.path),
                );
                Ok(())
            });
            survey.ok().filter(|survey| survey.shape == Shape::Folder)?;
            let mut new = Vec::new();
            for folder in found {
                new.extend(self.add(Some(&folder))?.then_some(folder));
            }
            paths = Some(new.into_iter().collect());
        }
        Some(())
    }

    /// Waits for events. None if some were lost, or the path no longer leads to the folder.
    fn wait(
        &mut self,
        address: &Address,
        excludes: &Excludes,
        alarm: &PipeReader,
    ) -> Option<Subtrees> {
        let mut either = [
            PollFd::new(&self.inotify, PollFlags::IN),
            PollFd::new(alarm, PollFlags::IN),
        ];
        let ready = rustix::event::poll(&mut either, Timespec::try_from(RECHECK).ok().as_ref());
        if identify(&self.root) != Some(self.identity) {
            return None;
        } else if ready == Ok(0) {
            return Some(Subtrees::default());
        }
        let _ = rustix::event::poll(&mut either[1..], Timespec::try_from(GATHER).ok().as_ref());

        let mut touched = BTreeSet::new();
        let mut new_folders = Vec::new();
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let started = Instant::now();
        // A busy writer could keep this loop going for ever.
        while !(events.is_buffer_empty() && started.elapsed() > GATHER)
            && let Ok(event) = events.next()
        {
            let flags = event.events();
            let folder = self.folders.get(&event.wd());
            let root_is_gone = folder == Some(&None)
                && flags.intersects(ReadFlags::IGNORED | ReadFlags::MOVE_SELF);
            if root_is_gone || flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return None;
            }
            let path = folder
                .zip(event.file_name())
                .and_then(|(folder, name)| match folder {
                    Some(folder) => folder.join(name.to_bytes()).ok(),
                    None => RelativePath::new(name.to_bytes()).ok(),
                });
            if flags.contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            }
            // Other folders may need watching now.
            let is_gitignore = event
                .file_name()
                .is_some_and(|name| name.to_bytes() == GITIGNORE.as_bytes());
            if is_gitignore && excludes.reads_gitignore() {
                return None;
            }
            let is_folder = flags.contains(ReadFlags::ISDIR);
            let Some(path) = path.filter(|path| !excludes.matches(path, is_folder)) else {
                continue;
            };
            if is_folder
                && flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO | ReadFlags::ATTRIB)
            {
                new_folders.push(path.clone());
            }
            touched.insert(path);
        }
        self.add_below(address, Some(new_folders.into_iter().collect()), excludes)?;
        Some(touched.into_iter().collect())
    }
}

fn identify(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|found| (found.dev(), found.ino()))
}
