//! A pod whose `/data` is the sandbox's folder `pod`, so that a test sees its files at first hand.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use super::{Namespace, Pod, Sandbox, wait_until};

pub(crate) struct SharedPod {
    pub(crate) namespace: Namespace,
    pub(crate) sandbox: Sandbox,
}

impl SharedPod {
    /// Its name is `w`.
    pub(crate) fn start() -> Self {
        Self::start_as(Pod::busybox("w"))
    }

    pub(crate) fn start_as(pod: Pod) -> Self {
        let namespace = Namespace::new();
        let sandbox = namespace.sandbox();
        fs::create_dir(sandbox.path("pod")).unwrap();
        fs::set_permissions(sandbox.path("pod"), Permissions::from_mode(0o777)).unwrap();
        namespace.start([pod.mount(&sandbox.path("pod"), "/data")]);
        Self { namespace, sandbox }
    }

    /// Runs a script in the pod through kubectl, and returns what it printed.
    #[track_caller]
    pub(crate) fn shell(&self, script: &str) -> String {
        self.namespace.shell("w", script).ok().text()
    }

    /// Whether a living process in the pod has `text` in its command line.
    pub(crate) fn runs(&self, text: &str) -> bool {
        self.shell("ps -o args").contains(text)
    }

    #[track_caller]
    pub(crate) fn wait_until_no_agent_runs(&self) {
        wait_until("the agent has exited", || !self.runs("nodeferry-agent"));
    }
}

/// Bytes that do not compress, the same for the same seed.
pub(crate) fn noise(seed: &str, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new()
        .update(seed.as_bytes())
        .finalize_xof()
        .fill(&mut bytes);
    bytes
}

/// Waits until a partial file in `destination` holds the first quarter of `content`.
#[track_caller]
pub(crate) fn wait_until_midway(destination: &Path, content: &[u8]) {
    fn found_in(path: &Path, offset: usize, expected: &[u8]) -> bool {
        let mut found = vec![0; expected.len()];
        match fs::read_dir(path) {
            Ok(entries) => entries
                .flatten()
                .any(|entry| found_in(&entry.path(), offset, expected)),
            Err(_) => {
                File::open(path)
                    .and_then(|file| file.read_exact_at(&mut found, offset as u64))
                    .is_ok()
                    && found == expected
            }
        }
    }
    let offset = content.len() / 4;
    wait_until("the transfer is midway", || {
        found_in(
            &destination.join(".nodeferry"),
            offset,
            &content[offset..][..16],
        )
    });
}
