use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use nodeferry_sync::*;

pub(crate) const MIB: usize = 1 << 20;

/// Called with the count of bytes that have passed. It returns false to cut the connection.
pub(crate) type Tap = Arc<dyn Fn(usize) -> bool + Send + Sync>;

/// An agent on a thread.
pub(crate) struct Node {
    pub(crate) agent: Agent,
    pub(crate) identity: NodeIdentity,
    socket: UnixStream,
    served: Option<JoinHandle<()>>,
}

impl Node {
    pub(crate) fn start(name: &str) -> Self {
        Self::with(name, Vec::new(), None, None)
    }

    pub(crate) fn with(
        name: &str,
        direct: Vec<IpAddr>,
        from_node: Option<Tap>,
        to_node: Option<Tap>,
    ) -> Self {
        let (host, node) = UnixStream::pair().unwrap();
        let end = |socket: &UnixStream, tap| Tapped {
            socket: socket.try_clone().unwrap(),
            tap,
            passed: 0,
        };
        let (input, output) = (end(&node, None), end(&node, None));
        let served = thread::spawn(move || drop(serve(input, output, drop)));
        let agent = Agent::connect(end(&host, from_node), end(&host, to_node), direct).unwrap();
        Self {
            agent,
            identity: identity(name),
            socket: host,
            served: Some(served),
        }
    }

    /// Ends what the host hears from the agent.
    pub(crate) fn go_deaf(&self) {
        self.socket.shutdown(Shutdown::Read).unwrap();
    }

    pub(crate) fn at(&self, path: &Path) -> Location {
        Location::node(self.agent.clone(), self.identity.clone(), path)
    }
}

impl Drop for Node {
    /// Returns when the agent has tidied up and exited.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.served.take().unwrap().join().unwrap();
    }
}

pub(crate) fn identity(name: &str) -> NodeIdentity {
    NodeIdentity {
        name: name.into(),
        instance: format!("{name}-1"),
    }
}

/// The greeting always passes.
pub(crate) fn cut_after(bytes: usize) -> Option<Tap> {
    Some(Arc::new(move |passed| passed <= 19 + bytes))
}

/// Runs `action` once, when `bytes` have passed.
pub(crate) fn once_after(bytes: usize, action: impl Fn() + Send + Sync + 'static) -> Option<Tap> {
    let once = std::sync::Once::new();
    Some(Arc::new(move |passed| {
        if passed > bytes {
            once.call_once(&action);
        }
        true
    }))
}

struct Tapped {
    socket: UnixStream,
    tap: Option<Tap>,
    passed: usize,
}

impl Tapped {
    fn allow(&mut self, wanted: usize) -> io::Result<usize> {
        let Some(tap) = &self.tap else {
            return Ok(wanted);
        };
        let count = if tap(self.passed + wanted) {
            wanted
        } else {
            (1..wanted)
                .take_while(|count| tap(self.passed + count))
                .count()
        };
        if count == 0 && wanted > 0 {
            self.socket.shutdown(Shutdown::Both)?;
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        self.passed += count;
        Ok(count)
    }
}

impl Read for Tapped {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.socket.read(buffer)?;
        let allowed = self.allow(count)?;
        if allowed < count {
            self.socket.shutdown(Shutdown::Both)?;
        }
        Ok(allowed)
    }
}

impl Write for Tapped {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let count = self.allow(data.len())?;
        self.socket.write_all(&data[..count]).map(|()| count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Direction {
    Pull,
    Push,
}

/// A source folder, a destination that does not exist yet, and all that a pass needs.
pub(crate) struct Scene {
    pub(crate) folder: tempfile::TempDir,
    pub(crate) source: PathBuf,
    pub(crate) destination: PathBuf,
    pub(crate) direction: Direction,
    pub(crate) options: Options,
    pub(crate) scope: Scope,
    pub(crate) progress: Progress,
    pub(crate) cancel: Cancel,
}

/// Runs a test in each direction.
pub(crate) fn both_ways(test: impl Fn(Scene)) {
    [Direction::Pull, Direction::Push]
        .into_iter()
        .for_each(|direction| test(Scene::new(direction)));
}

impl Scene {
    pub(crate) fn new(direction: Direction) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (source, destination) = (
            folder.path().join("source"),
            folder.path().join("destination"),
        );
        fs::create_dir(&source).unwrap();
        let (options, scope, progress, cancel) = Default::default();
        Self {
            folder,
            source,
            destination,
            direction,
            options,
            scope,
            progress,
            cancel,
        }
    }

    pub(crate) fn with<T>(&self, node: &Node, source: &Path, act: impl FnOnce(Pass<'_>) -> T) -> T {
        let (source, destination) = &match self.direction {
            Direction::Pull => (node.at(source), Location::driver(&self.destination)),
            Direction::Push => (Location::driver(source), node.at(&self.destination)),
        };
        let ledger = &Ledger::open(&self.folder.path().join("ledgers"), destination).unwrap();
        let Self {
            options,
            scope,
            progress,
            cancel,
            ..
        } = self;
        act(Pass {
            source,
            destination,
            ledger,
            options,
            scope,
            progress,
            cancel,
        })
    }

    pub(crate) fn pass<T>(&self, act: impl FnOnce(Pass<'_>) -> T) -> T {
        self.with(&Node::start("node"), &self.source, act)
    }

    pub(crate) fn try_sync(&self) -> Result<Summary> {
        self.pass(|pass| pass.run())
    }

    #[track_caller]
    pub(crate) fn sync(&self) -> Summary {
        self.try_sync().unwrap()
    }

    /// Syncs with a tap on the stream that carries the file data.
    pub(crate) fn sync_tapped(&self, tap: Option<Tap>) -> Result<Summary> {
        let node = match self.direction {
            Direction::Pull => Node::with("node", Vec::new(), tap, None),
            Direction::Push => Node::with("node", Vec::new(), None, tap),
        };
        self.with(&node, &self.source, |pass| pass.run())
    }

    pub(crate) fn outstanding(&self) -> Vec<String> {
        self.pass(|pass| pass.outstanding())
            .unwrap()
            .iter()
            .map(|change| format!("{:?} {}", change.kind, change.path))
            .collect()
    }

    pub(crate) fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        write(&self.source.join(path), content);
    }

    pub(crate) fn copy_of(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.destination.join(path)).ok()
    }

    /// Kinds, contents, modes and times are equal, and nothing temporary is left.
    #[track_caller]
    pub(crate) fn assert_equal(&self) {
        assert_eq!(
            snapshot(&self.destination),
            snapshot(&self.source),
            "{:?}",
            self.direction
        );
    }
}

pub(crate) fn write(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

pub(crate) fn append(path: &Path, content: impl AsRef<[u8]>) {
    fs::File::options()
        .append(true)
        .open(path)
        .unwrap()
        .write_all(content.as_ref())
        .unwrap();
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Changes a file's bytes, and puts its time back.
pub(crate) fn rewrite_unnoticed(path: &Path, content: &str) {
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    fs::write(path, content).unwrap();
    set_modified(path, modified);
}

pub(crate) fn set_modified(path: &Path, time: SystemTime) {
    fs::File::open(path).unwrap().set_modified(time).unwrap();
}

pub(crate) fn inode(path: &Path) -> u64 {
    fs::metadata(path).unwrap().ino()
}

pub(crate) fn paths<const N: usize>(paths: [&str; N]) -> Vec<RelativePath> {
    paths.map(|path| RelativePath::new(path).unwrap()).into()
}

/// Incompressible, and the same for the same seed.
pub(crate) fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new()
        .update(&[seed])
        .finalize_xof()
        .fill(&mut bytes);
    bytes
}

pub(crate) fn snapshot(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut found = BTreeMap::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
        {
            let metadata = fs::symlink_metadata(&path).unwrap();
            let common = format!(
                "{:o} {}.{}",
                metadata.mode(),
                metadata.mtime(),
                metadata.mtime_nsec()
            );
            let description = match metadata.file_type() {
                kind if kind.is_symlink() => format!("-> {:?}", fs::read_link(&path).unwrap()),
                kind if kind.is_file() => {
                    format!(
                        "{common} {}",
                        &blake3::hash(&fs::read(&path).unwrap()).to_hex()[..12]
                    )
                }
                _ => common,
            };
            found.insert(path.strip_prefix(root).unwrap().to_owned(), description);
            folders.extend(metadata.is_dir().then_some(path));
        }
    }
    found
}

pub(crate) fn names(root: &Path) -> Vec<String> {
    snapshot(root)
        .into_keys()
        .map(|path| path.display().to_string())
        .collect()
}

pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "the condition never held"
        );
        thread::sleep(Duration::from_millis(5));
    }
}

/// Waits until the stamps of a tree can be trusted, so that a pass no longer hashes it.
pub(crate) fn settle(root: &Path) {
    wait_until(|| {
        Location::driver(root)
            .scan(None, &Excludes::default())
            .unwrap()
            .entries()
            .iter()
            .all(|entry| entry.settled)
    });
}

/// Permissions mean nothing to root, so a test of them runs on a thread that is not.
pub(crate) fn unprivileged(test: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            if rustix::process::geteuid().is_root() {
                rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            }
            test();
        });
    });
}
