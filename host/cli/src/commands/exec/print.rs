//! Prints commands' output from one thread, so that lines of different nodes never mix.

use std::io::{self, IsTerminal, Write};

use nodeferry_base::text::printable;
use nodeferry_cluster::node::Stream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

pub(super) type Piece = (Stream, Vec<u8>);

/// A longer line is broken, so that a node cannot fill the memory.
const MAX_LINE: usize = 1 << 20;

pub(super) struct Printer {
    queue: mpsc::Sender<Piece>,
    thread: JoinHandle<io::Result<()>>,
}

impl Printer {
    /// Raises `cancel` if the output cannot be written.
    pub(super) fn start(cancel: CancellationToken) -> Self {
        let (queue, mut pieces) = mpsc::channel::<Piece>(4);
        let thread = tokio::task::spawn_blocking(move || {
            while let Some((stream, bytes)) = pieces.blocking_recv() {
                let written = match stream {
                    Stream::Stdout => io::stdout()
                        .write_all(&bytes)
                        .and_then(|()| io::stdout().flush()),
                    Stream::Stderr => io::stderr().write_all(&bytes),
                };
                written.inspect_err(|_| cancel.cancel())?;
            }
            Ok(())
        });
        Self { queue, thread }
    }

    pub(super) async fn print(&self, piece: Piece) {
        // If printing has failed, `finish` says why.
        let _ = self.queue.send(piece).await;
    }

    /// Prints the whole lines in `pending`, each behind the node's id, and leaves the rest.
    pub(super) async fn print_lines(&self, node: &str, stream: Stream, pending: &mut Vec<u8>) {
        let on_terminal = match stream {
            Stream::Stdout => io::stdout().is_terminal(),
            Stream::Stderr => io::stderr().is_terminal(),
        };
        self.print((stream, take_lines(node, pending, on_terminal)))
            .await;
    }

    pub(super) async fn finish(self) -> io::Result<()> {
        drop(self.queue);
        self.thread.await?
    }
}

/// On a terminal, control characters would let one node overwrite the lines of another.
fn take_lines(node: &str, pending: &mut Vec<u8>, on_terminal: bool) -> Vec<u8> {
    if pending.len() > MAX_LINE && !pending.contains(&b'\n') {
        pending.push(b'\n');
    }
    let mut printed = Vec::new();
    let Some(end) = pending.iter().rposition(|&byte| byte == b'\n') else {
        return printed;
    };
    for line in pending[..end].split(|&byte| byte == b'\n') {
        printed.extend([node, ": "].concat().bytes());
        if on_terminal {
            let columns = line
                .strip_suffix(b"\r")
                .unwrap_or(line)
                .split(|&byte| byte == b'\t');
            printed.extend(
                columns
                    .map(printable)
                    .collect::<Vec<_>>()
                    .join("\t")
                    .bytes(),
            );
        } else {
            printed.extend(line);
        }
        printed.push(b'\n');
    }
    pending.drain(..=end);
    printed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unfinished_line_waits_for_its_end() {
        let mut pending = b"one\n\n\xfftw".to_vec();
        assert_eq!(take_lines("w1", &mut pending, false), b"w1: one\nw1: \n");
        pending.extend(b"o\n");
        assert_eq!(take_lines("w1", &mut pending, false), b"w1: \xfftwo\n");
        assert!(pending.is_empty());
    }

    #[test]
    fn node_cannot_forge_anothers_line_on_a_terminal() {
        let mut pending = b"a\tb\rw2: \x1b[2Kfine\r\n".to_vec();
        assert_eq!(
            take_lines("w1", &mut pending, true),
            b"w1: a\tb\\rw2: \\u{1b}[2Kfine\n"
        );
    }

    #[test]
    fn endless_line_is_broken() {
        let mut pending = vec![b'x'; MAX_LINE + 1];
        assert_eq!(take_lines("w1", &mut pending, false).len(), MAX_LINE + 6);
        assert!(pending.is_empty());
    }
}
