//! A user's machine: a working folder, a home and state of its own, and no inherited variables.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use super::{Output, Run};

pub(crate) struct Sandbox {
    root: TempDir,
    variables: Vec<(String, OsString)>,
}

/// A program inherits an ignored signal from the tests, but not a handled one.
fn undo_nohup() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()
            .unwrap();
        let entered = runtime.enter();
        drop(signal(SignalKind::hangup()).unwrap());
        drop(entered);
        // Dropping it would panic inside an async test.
        runtime.shutdown_background();
    });
}

impl Sandbox {
    pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_nodeferry");

    /// It has no config file, and knows of no Kubernetes cluster.
    pub(crate) fn new() -> Self {
        undo_nohup();
        let mut sandbox = Self {
            root: tempfile::tempdir().unwrap(),
            variables: Vec::new(),
        };
        for folder in ["work", "home"] {
            fs::create_dir(sandbox.root.path().join(folder)).unwrap();
        }
        sandbox.set("HOME", sandbox.root.path().join("home"));
        sandbox.set("PATH", "/usr/local/bin:/usr/bin:/bin");
        sandbox.set("XDG_CACHE_HOME", Self::cache());
        sandbox.set("NODEFERRY_TRUSTED_FOLDERS", sandbox.path(".."));
        sandbox.set("AWS_EC2_METADATA_DISABLED", "true");
        sandbox
    }

    /// With `count` running local nodes, and `more` appended to its config file.
    pub(crate) fn with_local_nodes(count: u32, more: &str) -> Self {
        let sandbox = Self::new();
        let config = format!(
            "cluster: test\nprovider: {{plugin: local}}\nnode_types:\n  worker: {{count: {count}}}\n"
        );
        sandbox.write("nodeferry.yaml", config + more);
        sandbox.run(&["up"]).ok();
        sandbox
    }

    /// All tests share compiled plugins, since a debug build takes seconds to compile one.
    pub(crate) fn cache() -> PathBuf {
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache")
    }

    /// Sets a variable for every later command.
    pub(crate) fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.variables
            .push((name.to_owned(), value.as_ref().to_owned()));
    }

    /// A path in the working folder.
    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.path().join("work").join(relative)
    }

    /// Writes a file, and the folders above it.
    pub(crate) fn write(&self, relative: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    #[track_caller]
    pub(crate) fn read(&self, relative: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(relative)).unwrap()
    }

    /// Any program, in the working folder and with the sandbox's variables.
    pub(crate) fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.path(""))
            .env_clear()
            .envs(self.variables.iter().cloned());
        command
    }

    /// `nodeferry` with these arguments, ready for [`Run`].
    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(Self::BINARY);
        command.args(arguments);
        command
    }

    #[track_caller]
    pub(crate) fn run(&self, arguments: &[&str]) -> Output {
        self.command(arguments).run()
    }

    /// The ids of the living nodes, oldest first.
    #[track_caller]
    pub(crate) fn node_ids(&self) -> Vec<String> {
        let nodes = self.run(&["nodes", "--json"]).ok().json();
        nodes
            .as_array()
            .unwrap()
            .iter()
            .map(|node| node["id"].as_str().unwrap().to_owned())
            .collect()
    }

    /// The folder that serves as a local node's home.
    #[track_caller]
    pub(crate) fn node_home(&self, id: &str) -> PathBuf {
        let mut homes = self
            .cluster_folders()
            .into_iter()
            .map(|cluster| cluster.join(format!("local-nodes/{id}/home")));
        homes
            .find(|home| home.exists())
            .unwrap_or_else(|| panic!("there is no local node {id}"))
    }

    /// The state folders of the clusters that have been used.
    pub(crate) fn cluster_folders(&self) -> Vec<PathBuf> {
        let clusters = fs::read_dir(
            self.root
                .path()
                .join("home/.local/state/nodeferry/clusters"),
        );
        clusters
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .collect()
    }
}

impl Drop for Sandbox {
    /// A local node's command would outlive the test.
    fn drop(&mut self) {
        for cluster in self
            .cluster_folders()
            .iter()
            .filter(|cluster| cluster.join("local-nodes").exists())
        {
            let name = cluster
                .file_name()
                .unwrap()
                .to_str()
                .unwrap()
                .rsplit_once('-')
                .unwrap()
                .0;
            self.write(
                "down.yaml",
                format!("{{cluster: {name}, provider: {{plugin: local}}}}"),
            );
            let _ = self
                .command(&["down", "-f", "down.yaml", "--yes", "--force"])
                .output();
        }
    }
}
