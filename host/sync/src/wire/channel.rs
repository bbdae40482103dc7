//! Messages in checked, and sometimes compressed, frames.
//!
//! A frame is three `u32`: the length on the wire, the length once decompressed (zero if it is not
//! compressed), and a CRC-32 of both and of the payload. The payload is whole postcard messages,
//! so small files are compressed together.

use std::io;
use std::sync::{Arc, Weak};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::message::Piece;
use super::packing::{Method, Packer, Unpacker};
use crate::cancel::Interrupt;
use crate::{Cancel, Error, Result};

/// The most bytes in a frame, compressed or not.
pub(crate) const MAX_FRAME: usize = 8 << 20;
/// A frame is sent once it holds this much.
const FULL_FRAME: usize = 128 << 10;
const HEADER: usize = 12;
/// Set in the second word of a frame whose payload was split into planes.
const IN_PLANES: u32 = 1 << 31;

/// How a link compares with the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Speed {
    /// It moves bytes faster than they can be compressed.
    Fast,
    Medium,
    /// Any saving is worth its time.
    Slow,
}

/// A reliable stream of bytes in both directions.
pub(crate) trait Carrier: Interrupt {
    fn read_exact(&self, buffer: &mut [u8]) -> io::Result<()>;
    fn write_all(&self, data: &[u8]) -> io::Result<()>;

    fn speed(&self) -> Speed {
        Speed::Medium
    }
}

/// One conversation between host and agent. It closes when both halves are dropped.
pub struct Channel {
    sender: Sender,
    receiver: Receiver,
}

impl Channel {
    pub(crate) fn new(carrier: Arc<dyn Carrier>) -> Self {
        let receiver = Receiver {
            carrier: carrier.clone(),
            frame: Vec::new(),
            unread: 0..0,
            packed: Vec::new(),
            unpacker: Unpacker::default(),
            bytes: 0,
        };
        let sender = Sender {
            carrier,
            frame: vec![0; HEADER],
            packed: Vec::new(),
            packer: Packer::default(),
            unflushed: 0,
            bytes: 0,
        };
        Self { sender, receiver }
    }

    /// Queues a message. It goes out when its frame is full, or on [`Self::flush`].
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.sender.send(message)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.sender.flush()
    }

    pub fn receive<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        self.receiver.receive()
    }

    pub fn split(self) -> (Sender, Receiver) {
        (self.sender, self.receiver)
    }

    /// Closes the channel when `cancel` is raised, so that blocked calls return.
    pub(crate) fn close_on(&self, cancel: &Cancel) {
        cancel.register(Arc::downgrade(&self.sender.carrier) as Weak<dyn Interrupt>);
    }

    /// Queues a piece. It goes out once enough of the files is accounted for, since the data that it stands
    /// for may be waiting at the other end, having come another way.
    pub(crate) fn send_piece(&mut self, piece: &Piece<'_>) -> Result<()> {
        self.sender.unflushed = self.sender.unflushed.saturating_add(piece.length());
        self.send(piece)?;
        if self.sender.unflushed >= FULL_FRAME as u64 {
            self.flush()
        } else {
            Ok(())
        }
    }

    /// Sends `message` at once.
    pub(crate) fn say(&mut self, message: &impl Serialize) -> Result<()> {
        self.send(message)?;
        self.flush()
    }

    /// Receives the `Result` that ends an operation.
    pub(crate) fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T>>()?
    }

    /// The bytes sent and received so far.
    pub(crate) fn wire_bytes(&self) -> u64 {
        self.sender.bytes + self.receiver.bytes
    }
}

pub struct Sender {
    carrier: Arc<dyn Carrier>,
    /// Room for the header, and then the messages.
    frame: Vec<u8>,
    /// The same once they are compressed.
    packed: Vec<u8>,
    packer: Packer,
    /// The bytes of files that the queued pieces stand for.
    unflushed: u64,
    bytes: u64,
}

impl Sender {
    /// Queues a message. It goes out when its frame is full, or on [`Self::flush`].
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let start = self.frame.len();
        if postcard::to_io(message, &mut self.frame).is_err()
            || self.frame.len() > HEADER + MAX_FRAME
        {
            self.frame.truncate(start);
            return Err(Error::invalid(
                "a message does not fit the frame limit of 8 MiB",
            ));
        }
        if self.frame.len() >= FULL_FRAME {
            self.flush()
        } else {
            Ok(())
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.unflushed = 0;
        let length = self.frame.len() - HEADER;
        if length == 0 {
            return Ok(());
        }
        self.packed.resize(HEADER, 0);
        let method = self.packer.pack(
            &self.frame[HEADER..],
            self.carrier.speed(),
            &mut self.packed,
        );
        let (frame, unpacked_length) = match method {
            Method::Raw => (&mut self.frame, 0),
            Method::Zstd => (&mut self.packed, length as u32),
            Method::Planes => (&mut self.packed, length as u32 | IN_PLANES),
        };
        let (header, payload) = frame.split_at_mut(HEADER);
        header[..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        header[4..8].copy_from_slice(&unpacked_length.to_le_bytes());
        let checksum = checksum(header, payload);
        header[8..].copy_from_slice(&checksum.to_le_bytes());
        self.bytes += frame.len() as u64;
        let sent = self.carrier.write_all(frame);
        self.frame.truncate(HEADER);
        sent.map_err(Error::lost)
    }
}

fn checksum(header: &[u8], payload: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(&header[..8]);
    crc.update(payload);
    crc.finalize()
}

pub struct Receiver {
    carrier: Arc<dyn Carrier>,
    frame: Vec<u8>,
    unread: std::ops::Range<usize>,
    packed: Vec<u8>,
    unpacker: Unpacker,
    bytes: u64,
}

impl Receiver {
    /// Waits for the next message. A closed channel or a dead connection is an error.
    pub fn receive<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        if self.unread.is_empty() {
            self.read_frame()?;
        }
        let (message, rest) = postcard::take_from_bytes(&self.frame[self.unread.clone()]).map_err(|error| match error {
            postcard::Error::SerdeDeCustom => Error::protocol(
                "it holds a bad value, such as a path that is absolute, has .. in it, or is over 4096 bytes or 128 names",
            ),
            other => Error::protocol(format_args!("a message is malformed ({other})")),
        })?;
        self.unread.start = self.unread.end - rest.len();
        Ok(message)
    }

    fn read_frame(&mut self) -> Result<()> {
        let mut header = [[0; 4]; 3];
        self.carrier
            .read_exact(header.as_flattened_mut())
            .map_err(lost)?;
        let [length, unpacked_length, expected] = header.map(u32::from_le_bytes);
        let length = length as usize;
        let method = match unpacked_length {
            0 => Method::Raw,
            IN_PLANES.. => Method::Planes,
            _ => Method::Zstd,
        };
        let unpacked_length = (unpacked_length & !IN_PLANES) as usize;
        if length.max(unpacked_length) > MAX_FRAME {
            return Err(Error::protocol("a frame is over the limit of 8 MiB"));
        }

        let payload = prefix(
            if method == Method::Raw {
                &mut self.frame
            } else {
                &mut self.packed
            },
            length,
        );
        self.carrier.read_exact(payload).map_err(lost)?;
        self.bytes += (HEADER + length) as u64;
        if checksum(header.as_flattened(), payload) != expected {
            return Err(Error::protocol("a frame was damaged on the way"));
        }
        if method == Method::Raw {
            self.unread = 0..length;
            return Ok(());
        }
        let payload = prefix(&mut self.frame, unpacked_length);
        let unpacked = self
            .unpacker
            .unpack(method, &self.packed[..length], payload);
        unpacked.map_err(|error| {
            Error::protocol(format_args!("a frame does not decompress ({error})"))
        })?;
        self.unread = 0..unpacked_length;
        Ok(())
    }
}

fn lost(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::lost("the other end closed it"),
        _ => Error::lost(cause),
    }
}

/// The first `length` bytes of a buffer that only grows, so that it is zeroed once.
pub(crate) fn prefix(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        *buffer = vec![0; length];
    }
    &mut buffer[..length]
}
