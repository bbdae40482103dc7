//! What host and agent say on a channel that runs a command.
//!
//! The host sends one [`Start`] and then any [`Input`]. The agent answers with [`Output`], and ends
//! with `Exited` or `NotStarted`. A channel that closes earlier ends the command.

use serde::{Deserialize, Serialize};

/// The most bytes in one message.
pub const CHUNK: usize = 64 << 10;

/// How many [`Input::Data`] the host may send ahead of their [`Output::InputTaken`]. The agent can
/// therefore always read on, and a command that ignores its input cannot hold up a `Cancel`.
pub const INPUT_WINDOW: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// The program and its arguments. No shell reads them.
    pub argv: Vec<Vec<u8>>,
    /// Set beside the node's own.
    pub variables: Vec<(String, String)>,
    /// Without it, and without a terminal, the command's input is empty.
    pub stdin: bool,
    pub terminal: Option<Terminal>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    /// The value for `TERM`.
    pub kind: String,
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    Data(#[serde(with = "in_one_piece")] Vec<u8>),
    End,
    Resize {
        rows: u16,
        columns: u16,
    },
    /// Ends the command and its process group.
    Cancel,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    /// With a terminal, this is all of the output.
    Stdout(#[serde(with = "in_one_piece")] Vec<u8>),
    Stderr(#[serde(with = "in_one_piece")] Vec<u8>),
    InputTaken,
    /// The exit code, or 128 plus the signal that killed the command.
    Exited(u8),
    NotStarted {
        /// Whether the program does not exist, as opposed to being unable to run.
        missing: bool,
        reason: String,
    },
}

/// Left to itself, serde takes a `Vec<u8>` one byte at a time.
mod in_one_piece {
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<u8>, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Vec::from)
    }
}
