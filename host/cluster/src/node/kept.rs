//! A plugin's state in the home of an account on a machine: see `kept.sh`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeferry_base::state::Record;
use nodeferry_base::{Error, Result};
use nodeferry_runtime::Snapshot;
use nodeferry_transport::{Outcome, Transport};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use super::NodeError;
use super::script::{Ending, Script};

/// Room for the largest state, in Base64.
const MOST_BYTES: u64 = 2 << 20;

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    base64: String,
}

impl Record for Stored {
    const VERSION: u32 = 1;
}

/// No variable of the machine's has a say, so that every login finds the same folder.
fn folder(plugin: &str) -> String {
    format!(".local/state/nodeferry/shared/{plugin}")
}

pub(crate) async fn load(transport: &dyn Transport, plugin: &str) -> Result<Snapshot> {
    let folder = folder(plugin);
    let place = format!("{}:{folder}", transport.identity().name);
    let damaged = || Error::failure(format!("{place} is damaged. Restore or remove it"));
    let mut script = Script::run(transport, include_str!("kept.sh"), &[&folder, "load"]).await?;
    let revision = match script.next_word().await.as_deref() {
        Some("empty") => return Ok(Snapshot::default()),
        Some(word) => word
            .strip_prefix("found ")
            .and_then(|number| number.parse().ok())
            .ok_or_else(damaged)?,
        None => return Err(explain(script.ending, &place).await),
    };
    // The value is one line. Its end shows that it is whole, with no wait for the session's.
    let mut line = Vec::new();
    let _ = (&mut script.stdout)
        .take(MOST_BYTES)
        .read_until(b'\n', &mut line)
        .await;
    if !line.ends_with(b"\n")
        && let (Outcome::Unknown(why), _) = script.ending.wait().await
    {
        return Err(NodeError::Lost(why).into());
    }
    let value = STANDARD
        .decode(Stored::decode(&line, &place)?.base64)
        .map_err(|_| damaged())?;
    Ok(Snapshot { value, revision })
}

/// After an error, the value may or may not have been stored.
pub(crate) async fn swap(
    transport: &dyn Transport,
    plugin: &str,
    revision: u64,
    value: &[u8],
) -> Result<bool> {
    // No state gets that far, and some shells could not add one to it.
    if revision >= i32::MAX as u64 {
        return Ok(false);
    }
    let folder = folder(plugin);
    let place = format!("{}:{folder}", transport.identity().name);
    let mut line = Stored {
        base64: STANDARD.encode(value),
    }
    .encode()
    .map_err(|error| Error::failure(format!("cannot write {place}: {error}")))?;
    line.push(b'\n');
    let arguments = [
        &folder,
        "swap",
        &revision.to_string(),
        &line.len().to_string(),
    ];
    let mut script = Script::run(transport, include_str!("kept.sh"), &arguments).await?;
    // If it stopped reading, it says why.
    let _ = script.stdin.write_all(&line).await;
    script.stdin = Box::new(tokio::io::sink());
    match script.next_word().await.as_deref() {
        Some("stored") => Ok(true),
        Some("stale") => Ok(false),
        _ => Err(explain(script.ending, &place).await),
    }
}

async fn explain(ending: Ending, place: &str) -> Error {
    match ending.wait().await {
        (Outcome::Unknown(why), _) => NodeError::Lost(why).into(),
        (Outcome::NotStarted(said), _) | (Outcome::Exited(_), said) => Error::failure(format!(
            "cannot use {place}: {said}. Check that the account's home is writable and has room"
        )),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::PathBuf;

    use futures::future::join_all;
    use nodeferry_transport::{Identity, LocalTransport};
    use tempfile::TempDir;

    use super::*;

    fn machine() -> (TempDir, LocalTransport) {
        let home = tempfile::tempdir().unwrap();
        let identity = Identity {
            name: "gpu1".into(),
            instance: String::new(),
        };
        let transport = LocalTransport::new(identity, home.path().into());
        (home, transport)
    }

    /// The head, and then the values.
    fn files(home: &TempDir) -> Vec<PathBuf> {
        let entries = fs::read_dir(home.path().join(folder("pool"))).unwrap();
        let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
    }

    #[tokio::test]
    async fn no_change_is_lost_among_writers_that_race_from_the_start() {
        let (home, machine) = machine();
        let append = async |byte: u8| loop {
            let Snapshot {
                mut value,
                revision,
            } = load(&machine, "pool").await.unwrap();
            value.push(byte);
            if swap(&machine, "pool", revision, &value).await.unwrap() {
                break;
            }
        };
        join_all((0..8).map(append)).await;
        let Snapshot {
            mut value,
            revision,
        } = load(&machine, "pool").await.unwrap();
        value.sort();
        assert_eq!((value, revision), ((0..8).collect(), 8));
        for stale in [0, 7, 9, u64::MAX] {
            assert!(!swap(&machine, "pool", stale, b"late").await.unwrap());
        }
        assert_eq!(files(&home).len(), 2);
        assert_eq!(load(&machine, "other").await.unwrap(), Snapshot::default());
    }

    #[tokio::test]
    async fn value_that_is_cut_short_is_not_stored() {
        let (_home, machine) = machine();
        let largest = vec![0xff; 1 << 20];
        assert!(swap(&machine, "pool", 0, &largest).await.unwrap());
        let arguments = [&folder("pool"), "swap", "1", "100"];
        let mut script = Script::run(&machine, include_str!("kept.sh"), &arguments)
            .await
            .unwrap();
        script.stdin.write_all(b"{").await.unwrap();
        drop(script.stdin);
        assert_eq!(script.ending.wait().await.0, Outcome::Exited(1));
        assert!(
            load(&machine, "pool").await.unwrap()
                == Snapshot {
                    value: largest,
                    revision: 1
                }
        );
    }

    #[tokio::test]
    async fn newer_format_and_missing_file_are_refused_and_never_taken_for_empty() {
        let (home, machine) = machine();
        assert!(swap(&machine, "pool", 0, b"claims").await.unwrap());
        let error = async || load(&machine, "pool").await.unwrap_err().to_string();
        fs::write(&files(&home)[1], "{\"version\": 2}\n").unwrap();
        assert!(error().await.contains("newer nodeferry"));
        for file in files(&home).iter().rev() {
            fs::remove_file(file).unwrap();
            assert!(error().await.contains("is damaged"));
        }
    }
}
