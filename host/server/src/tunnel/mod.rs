//! One process of a transport, carried over a WebSocket.
//!
//! A binary message is a piece of a stream, which its first byte names. A text message is JSON: an
//! [`Order`] from the client, or a [`Report`] from the server. The client starts with `start`, and
//! the server's last message follows all of the output.

mod attach;
mod relay;

use std::time::Duration;

use nodeferry_transport::{Command, TerminalSize};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

pub(crate) use self::attach::attach;
pub(crate) use self::relay::Relay;
use crate::api::problem::Problem;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;

const PIECE: usize = 64 << 10;
/// Bounds what the other side can make this one hold. Only a command could come near it.
const LARGEST_MESSAGE: usize = 1 << 20;
/// Keeps proxies from closing a quiet connection, and finds a dead one while nothing is being read.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(10);

pub(crate) trait Connection: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Connection for T {}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Start {
        argv: Vec<String>,
        #[serde(default)]
        stdin: bool,
        terminal: Option<Size>,
    },
    Resize(Size),
    CloseStdin {},
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Report {
    Started {
        can_close_stdin: bool,
    },
    Exit(i32),
    NotStarted(String),
    Unknown(String),
    /// In place of `started`, in the shape of any other error of the API.
    #[serde(untagged)]
    Refused(Problem),
}

#[derive(Serialize, Deserialize)]
struct Size {
    rows: u16,
    columns: u16,
}

impl From<TerminalSize> for Size {
    fn from(TerminalSize { rows, columns }: TerminalSize) -> Self {
        Self { rows, columns }
    }
}

impl From<Size> for TerminalSize {
    fn from(Size { rows, columns }: Size) -> Self {
        Self { rows, columns }
    }
}

impl From<&Command> for Order {
    fn from(
        Command {
            argv,
            stdin,
            terminal,
        }: &Command,
    ) -> Self {
        Self::Start {
            argv: argv.clone(),
            stdin: *stdin,
            terminal: terminal.map(Size::from),
        }
    }
}

async fn socket<C: Connection>(connection: C, role: Role) -> WebSocketStream<C> {
    let most = Some(LARGEST_MESSAGE);
    let config = WebSocketConfig::default()
        .max_message_size(most)
        .max_frame_size(most)
        .read_buffer_size(PIECE)
        // Answers to pings would else pile up for a peer that reads nothing.
        .max_write_buffer_size(2 * LARGEST_MESSAGE);
    WebSocketStream::from_raw_socket(connection, role, Some(config)).await
}

fn encode(control: &impl Serialize) -> Message {
    Message::text(serde_json::to_string(control).unwrap_or_default())
}

fn decode<T: DeserializeOwned>(message: &Message) -> Option<T> {
    let Message::Text(text) = message else {
        return None;
    };
    serde_json::from_str(text).ok()
}

/// The next piece of a stream, or None at its end. Nothing is lost if this is cancelled.
async fn read_piece(stream: u8, reader: &mut (impl AsyncRead + Unpin)) -> Option<Message> {
    let mut piece = Vec::with_capacity(1 + PIECE);
    piece.push(stream);
    matches!(reader.read_buf(&mut piece).await, Ok(1..)).then(|| Message::binary(piece))
}
