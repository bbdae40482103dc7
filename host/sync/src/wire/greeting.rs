//! The first bytes in each direction. The agent speaks first.

use std::io::{BufRead, Write};

use nodeferry_base::text::printable;

use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8] = b"\0nodeferry-agent\0";
/// Both ends must speak exactly this version.
const PROTOCOL_VERSION: u16 = 3;
/// How much a node's shell may print before the agent starts.
const MAX_NOISE: usize = 1 << 20;

pub(crate) fn send(writer: &mut impl Write) -> Result<()> {
    let greeting = [MAGIC, &PROTOCOL_VERSION.to_le_bytes()].concat();
    writer
        .write_all(&greeting)
        .and_then(|()| writer.flush())
        .map_err(Error::lost)
}

pub(crate) fn expect(reader: &mut impl BufRead) -> Result<()> {
    let mut seen = Vec::new();
    while !seen.ends_with(MAGIC) {
        if seen.len() > MAX_NOISE {
            return Err(Error::protocol(
                "the node printed over 1 MiB before the agent started",
            ));
        }
        let mut byte = [0];
        if let Err(cause) = reader.read_exact(&mut byte) {
            let last = printable(seen[seen.len().saturating_sub(200)..].trim_ascii());
            return Err(Error::lost(format_args!(
                "the agent did not start ({cause}); its output was \"{last}\""
            )));
        }
        seen.extend(byte);
    }
    let mut version = [0; 2];
    reader.read_exact(&mut version).map_err(Error::lost)?;
    match u16::from_le_bytes(version) {
        PROTOCOL_VERSION => Ok(()),
        other => Err(Error::new(
            ErrorKind::Invalid,
            format!(
                "the other end speaks protocol version {other}, and this one version {PROTOCOL_VERSION}; \
                 use the same release of nodeferry and its agent"
            ),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_before_the_greeting_is_skipped() {
        let mut stream = b"Welcome!\n\0nodeferry".to_vec();
        send(&mut stream).unwrap();
        stream.extend(b"rest");
        let mut reader = &stream[..];
        expect(&mut reader).unwrap();
        assert_eq!(reader, b"rest");
    }

    #[test]
    fn a_newer_version_is_refused_by_number() {
        let error = expect(&mut &[MAGIC, &[4, 0]].concat()[..]).unwrap_err();
        assert!(error.to_string().contains("protocol version 4"), "{error}");
    }
}
