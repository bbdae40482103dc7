//! Feeds the decoders of packets, frames and messages.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nodeferry_sync::fuzzing::decode(bytes));
