//! The quotas on a request's body.

use nodeferry_base::size::spell_size;
use nodeferry_base::{Cause, Code, Result};

/// A value of a few bytes takes hundreds once it is parsed, and a config's stay in memory.
const BYTES_FOR_A_VALUE: u64 = 64;

/// The most bytes that a body may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SizeLimit {
    pub(super) quota: &'static str,
    pub(super) bytes: u64,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "over the quota `{}`: the body has more than {}{counting}. Send less, or ask the operator for more",
    limit.quota,
    spell_size(limit.bytes)
)]
struct TooLarge {
    limit: SizeLimit,
    counting: String,
}

impl SizeLimit {
    pub(crate) fn check(self, bytes: u64) -> Result<()> {
        if bytes > self.bytes {
            Err(TooLarge {
                limit: self,
                counting: String::new(),
            }
            .into())
        } else {
            Ok(())
        }
    }

    pub(crate) fn check_json(self, json: &[u8]) -> Result<()> {
        if weight(json) <= self.bytes {
            return Ok(());
        }
        let counting = format!(", counting {BYTES_FOR_A_VALUE} more bytes for each of its values");
        Err(TooLarge {
            limit: self,
            counting,
        }
        .into())
    }
}

impl Cause for TooLarge {
    fn code(&self) -> Code {
        Code::TooLarge
    }

    fn quota(&self) -> Option<&str> {
        Some(self.limit.quota)
    }
}

/// What `json` counts for, found without parsing it.
pub(crate) fn weight(json: &[u8]) -> u64 {
    let mut bytes = json.iter();
    let mut is_text = false;
    let mut values = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_text = !is_text,
            b'\\' => _ = bytes.next(),
            b'{' | b'[' | b',' if !is_text => values += 1,
            _ => {}
        }
    }
    json.len() as u64 + values * BYTES_FOR_A_VALUE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_weigh_and_text_that_looks_like_them_does_not() {
        for (json, values) in [
            (r#"{"a":[1,2],"b":3}"#, 4),
            (r#"["[,\"{,","\\",1]"#, 3),
            ("7", 0),
        ] {
            assert_eq!(
                weight(json.as_bytes()),
                json.len() as u64 + values * BYTES_FOR_A_VALUE,
                "{json}"
            );
        }
    }
}
