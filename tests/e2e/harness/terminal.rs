//! Runs a program on a terminal of its own.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::wait_until;

pub(crate) struct Terminal {
    /// The user's side: what is written is typed, and what is read is shown.
    keyboard: File,
    child: Child,
    shown: Vec<u8>,
}

impl Terminal {
    pub(crate) fn start(mut command: Command, rows: u16, columns: u16) -> Self {
        let keyboard =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&keyboard).unwrap();
        rustix::fs::fcntl_setfl(&keyboard, OFlags::NONBLOCK).unwrap();
        tcsetwinsize(&keyboard, size(rows, columns)).unwrap();
        let name = pty::ptsname(&keyboard, []).unwrap();
        let open = || {
            rustix::fs::open(
                &name,
                OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .unwrap()
        };
        let child = command
            .env("TERM", "vt220")
            .stdin(open())
            .stdout(open())
            .stderr(open())
            .spawn()
            .unwrap();
        Self {
            keyboard: keyboard.into(),
            child,
            shown: Vec::new(),
        }
    }

    pub(crate) fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    pub(crate) fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(&self.keyboard, size(rows, columns)).unwrap();
        // The kernel signals only a program whose controlling terminal this is.
        kill_process(Pid::from_child(&self.child), Signal::WINCH).unwrap();
    }

    /// Closes the user's side, so that every write fails, and signals as the kernel and then a shell would.
    pub(crate) fn hang_up(&mut self) {
        self.keyboard = File::open("/dev/null").unwrap();
        (0..2).for_each(|_| kill_process(Pid::from_child(&self.child), Signal::HUP).unwrap());
    }

    pub(crate) fn is_raw(&self) -> bool {
        !tcgetattr(&self.keyboard)
            .unwrap()
            .local_modes
            .contains(LocalModes::ICANON)
    }

    #[track_caller]
    pub(crate) fn wait_for(&mut self, text: &str) {
        wait_until(&format!("the terminal shows {text:?}"), || {
            let ended = self.child.try_wait().unwrap().is_some();
            // It always ends with an error: there is nothing more yet, or the program has gone.
            let _ = self.keyboard.read_to_end(&mut self.shown);
            let shown = String::from_utf8_lossy(&self.shown);
            assert!(
                shown.contains(text) || !ended,
                "it ended without showing {text:?}: {shown:?}"
            );
            shown.contains(text)
        });
    }

    #[track_caller]
    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        wait_until("it ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn size(rows: u16, columns: u16) -> Winsize {
    Winsize {
        ws_row: rows,
        ws_col: columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    }
}
