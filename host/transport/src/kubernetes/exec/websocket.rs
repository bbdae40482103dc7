//! An exec's messages over a WebSocket (`v4.channel.k8s.io` and `v5`).

use std::io;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, future};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{self, Message};

use super::{Received, Sent, Socket, Wire};

// A message's first byte names its channel.
pub(super) const STDIN: u8 = 0;
pub(super) const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
pub(super) const CLOSE: u8 = 255;

pub(super) fn wire(socket: WebSocketStream<impl Socket>) -> impl Wire {
    socket
        .with(|sent| future::ok::<_, tungstenite::Error>(encode(sent)))
        .sink_map_err(io::Error::other)
        .take_while(|message| future::ready(!matches!(message, Ok(Message::Close(_)))))
        .map(|message| message.map(decode).map_err(io::Error::other))
}

fn encode(sent: Sent) -> Message {
    let on = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    match sent {
        Sent::Input(bytes) => on(STDIN, &bytes),
        Sent::EndOfInput => on(CLOSE, &[STDIN]),
        Sent::Size(json) => on(RESIZE, json.as_bytes()),
        Sent::Ping { input_sent } => {
            Message::Ping(Bytes::copy_from_slice(&input_sent.to_be_bytes()))
        }
    }
}

fn decode(message: Message) -> Received {
    match message {
        Message::Binary(bytes) => match bytes.first() {
            Some(&STDOUT) => Received::Output(bytes.slice(1..)),
            Some(&STDERR) => Received::Errors(bytes.slice(1..)),
            Some(&STATUS) => Received::Status(bytes.slice(1..)),
            _ => Received::Other,
        },
        Message::Pong(echo) => echo[..].try_into().map_or(Received::Other, |count| {
            Received::InputArrived(u64::from_be_bytes(count))
        }),
        _ => Received::Other,
    }
}
