//! Headless Chromium, driven through the pipe that its developer tools speak.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::wait_until;

/// It resolves no name, so it reaches only the address that a test gives it.
const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
];

/// One tab. Dropping it ends the browser.
pub(crate) struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    _profile: TempDir,
}

impl Browser {
    pub(crate) fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"exec chromium "$@" 3<&0 4>&1 >/dev/null"#, "sh"])
            .args(FLAGS);
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        command.args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self {
            process,
            replies,
            session: None,
            _profile: profile,
        };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attached = browser.call(
            "Target.attachToTarget",
            json!({"targetId": tab["targetId"], "flatten": true}),
        );
        browser.session = Some(attached["sessionId"].clone());
        browser
    }

    /// A method of the DevTools protocol.
    #[track_caller]
    pub(crate) fn call(&mut self, method: &str, params: Value) -> Value {
        let mut request = json!({"id": 1, "method": method, "params": params});
        self.session
            .iter()
            .for_each(|session| request["sessionId"] = session.clone());
        _ = write!(self.process.stdin.as_mut().unwrap(), "{request}\0");
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            assert!(
                message.pop().is_some(),
                "chromium has ended, or is not on PATH"
            );
            let message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].clone();
            }
        }
    }

    #[track_caller]
    pub(crate) fn open(&mut self, url: &str) {
        let opened = self.call("Page.navigate", json!({"url": url}));
        assert!(opened["errorText"].is_null(), "{opened}");
        wait_until("the page has loaded", || {
            self.evaluate("document.readyState") == "complete"
        });
    }

    /// The value of some JavaScript, which the page's own policy does not restrain.
    #[track_caller]
    pub(crate) fn evaluate(&mut self, script: &str) -> Value {
        let outcome = self.call(
            "Runtime.evaluate",
            json!({"expression": script, "returnByValue": true}),
        );
        assert!(outcome["exceptionDetails"].is_null(), "{script}: {outcome}");
        outcome["result"]["value"].clone()
    }
}

impl Drop for Browser {
    /// It shuts down, with all of its processes, when the pipe closes.
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}
