//! An exec's messages over SPDY/3.1, as far as Kubernetes uses it: no flow control, and no header
//! that a client must read.
//!
//! Nodes speak SPDY, so the API server only relays it. A WebSocket it must translate, which takes
//! it three times the processor time for output, and ten times for input.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use futures::{SinkExt, StreamExt};
use tokio_util::codec::{Decoder, Encoder, Framed};

use super::{Received, Sent, Socket, Wire};
use crate::Command;

/// The first half of a control frame's first word. A data frame has its stream's id in that word.
const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const PING: u32 = CONTROL | 6;
/// The second word holds flags above a length of 24 bits.
const FIN: u32 = 1 << 24;
const HEADER: usize = 8;
const READ_BUFFER: usize = 256 << 10;

// A client's streams have odd ids, and open in this order.
const STATUS: u32 = 1;
const STDIN: u32 = 3;
const STDOUT: u32 = 5;
const STDERR: u32 = 7;
const RESIZE: u32 = 9;

/// Opens the command's streams. The node starts it once it has them all.
pub(super) async fn wire(socket: impl Socket, command: Command) -> io::Result<impl Wire> {
    let terminal = command.terminal.is_some();
    let streams = [
        (STATUS, "error", true),
        (STDIN, "stdin", command.stdin),
        (STDOUT, "stdout", true),
        (STDERR, "stderr", !terminal),
        (RESIZE, "resize", terminal),
    ];
    let mut framed = Framed::new(socket, Codec);
    let mut unanswered = 0;
    for (id, name, _) in streams.into_iter().filter(|(.., wanted)| *wanted) {
        open_stream(framed.write_buffer_mut(), id, name);
        unanswered += 1;
    }
    framed.flush().await?;

    // The node drops what arrives on a stream that it has not answered.
    while unanswered > 0 {
        if let Received::StreamOpened =
            framed.next().await.ok_or(io::ErrorKind::UnexpectedEof)??
        {
            unanswered -= 1;
        }
    }
    Ok(framed)
}

fn open_stream(frames: &mut BytesMut, id: u32, name: &str) {
    let mut headers = 1_u32.to_be_bytes().to_vec();
    for text in ["streamtype", name] {
        headers.put_u32(text.len() as u32);
        headers.put_slice(text.as_bytes());
    }
    let mut body = id.to_be_bytes().to_vec();
    // No associated stream, priority or slot.
    body.put_bytes(0, 6);
    // All headers form one zlib stream. Stored blocks need no compressor, and an empty one flushes.
    if id == STATUS {
        body.put_slice(&[0x78, 0x01]);
    }
    for block in [&headers[..], &[]] {
        body.put_u8(0);
        body.put_u16_le(block.len() as u16);
        body.put_u16_le(!(block.len() as u16));
        body.put_slice(block);
    }
    put_frame(frames, SYN_STREAM, 0, &body);
}

fn put_frame(frames: &mut BytesMut, kind: u32, flags: u32, body: &[u8]) {
    frames.put_u32(kind);
    frames.put_u32(flags | body.len() as u32);
    frames.put_slice(body);
}

struct Codec;

impl Encoder<Sent> for Codec {
    type Error = io::Error;

    fn encode(&mut self, sent: Sent, frames: &mut BytesMut) -> io::Result<()> {
        match sent {
            Sent::Input(bytes) => put_frame(frames, STDIN, 0, &bytes),
            Sent::EndOfInput => put_frame(frames, STDIN, FIN, &[]),
            Sent::Size(json) => put_frame(frames, RESIZE, 0, json.as_bytes()),
            // Its answer may overtake the input before it, and so says nothing about that.
            Sent::Ping { .. } => put_frame(frames, PING, 0, &1_u32.to_be_bytes()),
        }
        Ok(())
    }
}

impl Decoder for Codec {
    type Item = Received;
    type Error = io::Error;

    fn decode(&mut self, frames: &mut BytesMut) -> io::Result<Option<Received>> {
        let Some(mut header) = frames.get(..HEADER) else {
            return Ok(None);
        };
        let kind = header.get_u32();
        let length = (header.get_u32() % FIN) as usize;
        if frames.len() < HEADER + length {
            frames.reserve((HEADER + length - frames.len()).max(READ_BUFFER / 2));
            return Ok(None);
        }
        let body = frames.split_to(HEADER + length).freeze().slice(HEADER..);
        Ok(Some(match kind {
            STDOUT => Received::Output(body),
            STDERR => Received::Errors(body),
            STATUS => Received::Status(body),
            SYN_REPLY => Received::StreamOpened,
            _ => Received::Other,
        }))
    }
}
