//! The fuzzers' way in to the decoders. Any input may be refused; none may panic or hang.

use std::io::{self, Cursor, Read};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::cancel::Interrupt;
use crate::disk::watch::Report;
use crate::wire::channel::Carrier;
use crate::wire::message::{Operation, Outcome, Piece, Signature};
use crate::wire::mux::{Mux, Role};
use crate::{Channel, ChannelKind, Entry, Excludes, Listing, Result, Shape, Survey};

/// Reads `bytes` as packets, as frames, and, behind a right checksum, as messages.
pub fn decode(bytes: &[u8]) {
    if let Ok(mux) = Mux::start(Role::Agent, Cursor::new(bytes.to_vec()), io::sink()) {
        while let Ok(stream) = mux.accept() {
            let _ = io::copy(&mut &stream, &mut io::sink());
        }
    }
    decode_messages(bytes);
    for unpacked_length in [0, 1 << 16] {
        let lengths = [bytes.len() as u32, unpacked_length]
            .map(u32::to_le_bytes)
            .concat();
        let checksum = crc32fast::hash(&[&lengths, bytes].concat());
        decode_messages(&[&lengths, &checksum.to_le_bytes()[..], bytes].concat());
    }
}

fn decode_messages(frames: &[u8]) {
    let each = |receive: fn(&mut Channel) -> Result<()>| {
        let mut channel = Channel::new(Arc::new(Recording::of(frames)));
        while receive(&mut channel).is_ok() {}
    };
    each(|channel| channel.receive::<ChannelKind>().map(drop));
    each(|channel| channel.receive::<Operation>().map(drop));
    each(|channel| channel.receive::<Piece<'_>>().map(drop));
    each(|channel| channel.receive::<Report>().map(drop));
    each(|channel| channel.answer::<Survey>().map(drop));
    each(|channel| channel.answer::<Vec<Outcome>>().map(drop));
    each(|channel| channel.answer::<Vec<Signature>>().map(drop));
    each(|channel| {
        let entries = channel.receive::<Option<Vec<Entry>>>()?.unwrap_or_default();
        Listing::new(
            entries,
            Survey {
                shape: Shape::Folder,
                ..Survey::default()
            },
            None,
            &Excludes::default(),
        )
        .map(drop)
    });
}

/// Plays back its bytes, and adds to them what it is sent.
struct Recording(Mutex<Cursor<Vec<u8>>>);

impl Recording {
    fn of(bytes: &[u8]) -> Self {
        Self(Mutex::new(Cursor::new(bytes.to_vec())))
    }
}

impl Interrupt for Recording {
    fn interrupt(&self) {}
}

impl Carrier for Recording {
    fn read_exact(&self, buffer: &mut [u8]) -> io::Result<()> {
        self.0.lock().read_exact(buffer)
    }

    fn write_all(&self, data: &[u8]) -> io::Result<()> {
        self.0.lock().get_mut().extend_from_slice(data);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::ErrorKind;
    use crate::wire::channel::MAX_FRAME;

    fn frame_of(text: &str) -> Vec<u8> {
        let recording = Arc::new(Recording::of(&[]));
        Channel::new(recording.clone()).say(&text).unwrap();
        recording.0.lock().get_ref().clone()
    }

    fn text_of(frame: &[u8]) -> Result<String> {
        Channel::new(Arc::new(Recording::of(frame))).receive()
    }

    #[test]
    fn a_frame_with_any_bit_flipped_or_any_end_missing_is_refused() {
        for text in ["plain".to_owned(), "compressed ".repeat(1000)] {
            let frame = frame_of(&text);
            assert!(frame.len() < 100);
            assert_eq!(text_of(&frame).unwrap(), text);
            for bit in 0..frame.len() * 8 {
                let mut damaged = frame.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(
                    text_of(&damaged).is_err() && text_of(&frame[..bit / 8]).is_err(),
                    "{bit}"
                );
            }
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_before_it_is_read() {
        let over = MAX_FRAME as u32 + 1;
        for header in [[over, 0, 0], [10, over, 0]] {
            let error = text_of(header.map(u32::to_le_bytes).as_flattened()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Protocol);
            assert!(
                error.to_string().contains("over the limit of 8 MiB"),
                "{error}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// Mostly small bytes, which are the tags and lengths that lead deep into a message.
        #[test]
        fn no_input_panics_a_decoder(bytes in vec(prop_oneof![4 => 0..4_u8, 2 => 0..16_u8, 1 => any::<u8>()], 0..120)) {
            decode(&bytes);
        }
    }
}
