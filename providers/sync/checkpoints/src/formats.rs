//! Tells from a file's own format whether all of it was written. Nothing is ever unpickled.

use std::collections::BTreeSet;

use nodeferry_sdk::policy::checkpoints::{File, Part};
use nodeferry_sdk::policy::files;
use nodeferry_sdk::{Result, Value};
use serde::de::DeserializeOwned;

/// The files whose format is looked at.
pub(crate) const CHECKED: [&str; 7] = [
    "*.ckpt",
    "*.pt",
    "*.pth",
    "*.pth.tar",
    "*.safetensors",
    "*.bin",
    "*.pkl",
];

const ZIP_START: &[u8] = b"PK\x03\x04";
const ZIP_END: &[u8] = b"PK\x05\x06";
/// Of a zip's end record. `torch.save` writes no comment after it.
const ZIP_END_BYTES: u32 = 22;
/// A longer JSON file, or header, is not read.
const MOST_JSON_BYTES: u64 = 4 << 20;
/// Nor is a longer index of a distributed checkpoint.
const MOST_INDEX_BYTES: u64 = 32 << 20;
const CHUNK: u32 = 1 << 20;
/// Enough for the name of a shard.
const OVERLAP: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Reached,
    CutShort,
    /// The format is not one that shows.
    Unknown,
}

fn read(part: &Part, file: &File, offset: u64, length: u32) -> Result<Vec<u8>> {
    files::read(part.node.as_deref(), &file.path, offset, length)
}

/// Checks the zip of `torch.save`, or a safetensors file.
pub(crate) fn ending(part: &Part, file: &File) -> Result<Ending> {
    if file.target.is_some() || !CHECKED.iter().any(|glob| file.path.ends_with(&glob[1..])) {
        return Ok(Ending::Unknown);
    }
    let start = read(part, file, 0, 9)?;
    let is_whole = if ZIP_START.starts_with(&start) {
        false
    } else if start.starts_with(ZIP_START) {
        read(
            part,
            file,
            file.size.saturating_sub(ZIP_END_BYTES.into()),
            4,
        )? == ZIP_END
    } else if let Some((length, [b'{'])) = start.split_first_chunk()
        && file.path.ends_with(".safetensors")
    {
        return ending_of_tensors(part, file, u64::from_le_bytes(*length));
    } else {
        return Ok(Ending::Unknown);
    };
    Ok(if is_whole {
        Ending::Reached
    } else {
        Ending::CutShort
    })
}

/// A safetensors file is the length of a header, the header, and as much data as that accounts for.
fn ending_of_tensors(part: &Part, file: &File, header: u64) -> Result<Ending> {
    #[derive(serde::Deserialize)]
    struct Tensor {
        #[serde(default)]
        data_offsets: [u64; 2],
    }
    if header > MOST_JSON_BYTES {
        return Ok(Ending::Unknown);
    }
    let tensors: Option<std::collections::BTreeMap<String, Tensor>> =
        serde_json::from_slice(&read(part, file, 8, header as u32)?).ok();
    let data = tensors.map(|tensors| {
        tensors
            .values()
            .map(|it| it.data_offsets[1])
            .max()
            .unwrap_or(0)
    });
    let is_whole = data.is_some_and(|data| data.saturating_add(8 + header) == file.size);
    Ok(if is_whole {
        Ending::Reached
    } else {
        Ending::CutShort
    })
}

/// None if it is not, or not yet, such a document.
pub(crate) fn json<T: DeserializeOwned>(part: &Part, file: &File) -> Result<Option<T>> {
    Ok(serde_json::from_slice(&read(part, file, 0, file.size.min(MOST_JSON_BYTES) as u32)?).ok())
}

/// Returns the value of a key near the start of a JSON object that may be very long, and whether the object ends.
pub(crate) fn early_value(part: &Part, file: &File, key: &str) -> Result<(Option<Value>, bool)> {
    let start = String::from_utf8_lossy(&read(part, file, 0, 8 << 10)?).into_owned();
    let value = start
        .split_once(&format!("\"{key}\":"))
        .and_then(|(_, rest)| {
            serde_json::Deserializer::from_str(rest)
                .into_iter()
                .next()?
                .ok()
        });
    // Only the outermost brace is not indented.
    let end = read(part, file, file.size.saturating_sub(8), 8)?;
    let has_end =
        end.trim_ascii_end().ends_with(b"\n}") || serde_json::from_str::<Value>(&start).is_ok();
    Ok((value, has_end))
}

/// Returns the first line of a small text file.
pub(crate) fn first_line(part: &Part, file: &File) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(part, file, 0, 256)?)
        .lines()
        .next()
        .unwrap_or_default()
        .trim()
        .to_owned())
}

/// Returns the shards that the `.metadata` of a distributed checkpoint names. It is a pickle, in which
/// they stand as plain text. There are none if it is too long to read.
pub(crate) fn shards_in(part: &Part, index: &File) -> Result<BTreeSet<String>> {
    let mut shards = BTreeSet::new();
    let length = if index.size > MOST_INDEX_BYTES {
        0
    } else {
        index.size
    };
    for offset in (0..length).step_by(CHUNK as usize) {
        let chunk = read(
            part,
            index,
            offset,
            (length - offset).min((CHUNK + OVERLAP).into()) as u32,
        )?;
        for end in memchr::memmem::find_iter(&chunk, b".distcp") {
            let stem = chunk[..end]
                .iter()
                .rev()
                .take_while(|byte| matches!(byte, b'_' | b'0'..=b'9'))
                .count();
            let stem = String::from_utf8_lossy(&chunk[end - stem..end]);
            shards.extend(
                stem.rfind("__")
                    .map(|start| format!("{}.distcp", &stem[start..])),
            );
        }
    }
    Ok(shards)
}
