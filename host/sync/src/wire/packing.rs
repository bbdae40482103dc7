//! Compresses frames for as long as that pays.
//!
//! In floating-point numbers only the bytes with the exponent repeat, and zstd does not see that while they lie between
//! the others. So on a slow link a frame may be split into planes first: every fourth byte, from each of four starts.

use std::io;

use zstd::bulk::{Compressor, Decompressor};
use zstd::stream::raw::CParameter;

use super::channel::{Speed, prefix};

/// Below this, compression saves less than it costs.
const MIN_COMPRESSED: usize = 4 << 10;
/// A method is used for up to this many frames before the others are tried again.
const MAX_UNTRIED: u32 = 64;
/// It fits numbers of two bytes as well.
const PLANES: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Method {
    #[default]
    Raw,
    Zstd,
    Planes,
}

#[derive(Default)]
pub(super) struct Packer {
    zstd: Option<Compressor<'static>>,
    /// The one that did best at the last try.
    method: Method,
    /// Frames left before the next try, and how many that was after the last one.
    untried: u32,
    backoff: u32,
    plane: Vec<u8>,
}

impl Packer {
    /// Adds `payload` to `frame` in the form that it returns. With `Raw`, it adds nothing.
    pub(super) fn pack(&mut self, payload: &[u8], speed: Speed, frame: &mut Vec<u8>) -> Method {
        let worthwhile = match speed {
            _ if payload.len() < MIN_COMPRESSED => return Method::Raw,
            Speed::Fast => return Method::Raw,
            Speed::Medium => payload.len() / 5 * 4,
            Speed::Slow => payload.len() / 20 * 19,
        };
        let start = frame.len();
        let mut attempt = |packer: &mut Self, method| {
            frame.truncate(start);
            let packed = packer.compress(method, payload, frame);
            packed
                .ok()
                .map(|()| frame.len() - start)
                .filter(|&length| length < worthwhile)
        };
        if let Some(untried) = self.untried.checked_sub(1) {
            self.untried = untried;
            if self.method == Method::Raw || attempt(self, self.method).is_some() {
                return self.method;
            }
        }
        let plain = attempt(self, Method::Zstd);
        // Text shrinks more than numbers ever do.
        let may_be_numbers =
            speed == Speed::Slow && plain.is_none_or(|length| length > payload.len() / 2);
        let planes = may_be_numbers
            .then(|| attempt(self, Method::Planes))
            .flatten();
        let best = match (plain, planes) {
            (None, None) => Method::Raw,
            (_, Some(planes)) if plain.is_none_or(|plain| planes < plain) => Method::Planes,
            _ if may_be_numbers => {
                attempt(self, Method::Zstd).map_or(Method::Raw, |_| Method::Zstd)
            }
            _ => Method::Zstd,
        };
        self.backoff = if best == self.method {
            (self.backoff * 2).clamp(1, MAX_UNTRIED)
        } else {
            0
        };
        self.untried = self.backoff;
        self.method = best;
        best
    }

    fn compress(&mut self, method: Method, payload: &[u8], frame: &mut Vec<u8>) -> io::Result<()> {
        let zstd = match &mut self.zstd {
            Some(zstd) => zstd,
            none => none.insert(Compressor::new(1)?),
        };
        // In a plane, a short match is chance, and costs more than the bytes that it stands for. Zero is zstd's default.
        zstd.set_parameter(CParameter::HashLog(if method == Method::Planes {
            6
        } else {
            0
        }))?;
        let mut add = |bytes: &[u8]| {
            frame.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
            let mut end = io::Cursor::new(&mut *frame);
            end.set_position(end.get_ref().len() as u64);
            zstd.compress_to_buffer(bytes, &mut end).map(drop)
        };
        if method != Method::Planes {
            return add(payload);
        }
        let (words, rest) = payload.as_chunks::<PLANES>();
        for plane in 0..PLANES {
            self.plane.clear();
            self.plane.extend(words.iter().map(|word| word[plane]));
            add(&self.plane)?;
        }
        add(rest)
    }
}

#[derive(Default)]
pub(super) struct Unpacker {
    zstd: Option<Decompressor<'static>>,
    planes: Vec<u8>,
}

impl Unpacker {
    /// Fills all of `payload`, or fails.
    pub(super) fn unpack(
        &mut self,
        method: Method,
        packed: &[u8],
        payload: &mut [u8],
    ) -> io::Result<()> {
        let zstd = self.zstd.get_or_insert_default();
        let length = payload.len();
        let mut fill = |buffer: &mut [u8]| match zstd.decompress_to_buffer(packed, buffer)? {
            filled if filled == length => Ok(()),
            _ => Err(io::Error::other("it is shorter than its header says")),
        };
        if method != Method::Planes {
            return fill(payload);
        }
        let planes = prefix(&mut self.planes, length);
        fill(planes)?;
        let (words, rest) = payload.as_chunks_mut::<PLANES>();
        let count = words.len();
        let [a, b, c, d] = std::array::from_fn(|plane| &planes[plane * count..][..count]);
        for (index, word) in words.iter_mut().enumerate() {
            *word = [a[index], b[index], c[index], d[index]];
        }
        rest.copy_from_slice(&planes[PLANES * count..]);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Stamp;

    /// About normally distributed, as weights are, and cut to bfloat16.
    fn weights(count: u64) -> Vec<u8> {
        let weight = |seed| {
            let sum: u32 = Stamp::NONE
                .with(seed)
                .0
                .to_le_bytes()
                .map(u32::from)
                .iter()
                .sum();
            let fraction = (Stamp(1).with(seed).0 >> 40) as f32 / (1 << 24) as f32;
            ((sum as f32 + fraction - 1020.5) / 1e4).to_le_bytes()
        };
        (0..count)
            .flat_map(|seed| weight(seed).into_iter().skip(2))
            .collect()
    }

    fn round_trip(payload: &[u8], speed: Speed) -> (Method, usize) {
        let mut frame = vec![7; 12];
        let method = Packer::default().pack(payload, speed, &mut frame);
        if method == Method::Raw {
            return (method, payload.len());
        }
        let mut unpacked = vec![0; payload.len()];
        Unpacker::default()
            .unpack(method, &frame[12..], &mut unpacked)
            .unwrap();
        assert!(unpacked == payload && frame[..12] == [7; 12]);
        (method, frame.len() - 12)
    }

    #[test]
    fn weights_are_split_into_planes_on_a_slow_link_wherever_they_begin() {
        let weights = weights(128 << 10);
        let plain = zstd::bulk::compress(&weights, 1).unwrap().len();
        for start in 0..4 {
            let (method, length) = round_trip(&weights[start..], Speed::Slow);
            assert_eq!(method, Method::Planes);
            assert!(length < plain / 10 * 9, "{length} against {plain}");
        }
        assert_ne!(round_trip(&weights, Speed::Medium).0, Method::Planes);
    }

    #[test]
    fn text_is_compressed_plainly_and_noise_not_at_all() {
        let text = "step 1: loss 0.25\n".repeat(1000);
        let noise: Vec<_> = (0..9999)
            .flat_map(|seed| Stamp::NONE.with(seed).0.to_le_bytes())
            .collect();
        assert_eq!(round_trip(text.as_bytes(), Speed::Slow).0, Method::Zstd);
        assert_eq!(round_trip(text.as_bytes(), Speed::Fast).0, Method::Raw);
        assert_eq!(round_trip(&noise, Speed::Slow).0, Method::Raw);
    }
}
