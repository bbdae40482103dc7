//! What happens to a simulated job. Each timeline ends when the policy has asked for all that changed.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nodeferry_runtime::policy::{Change, ChangeKind, Event, Hint, Hold, JobPath, SettledFolder};

use super::simulation::Simulation;
use crate::check::{Checked, Miss, require};

/// With names so long that no policy can keep them all in its state.
const BACKLOG: usize = 5000;
const ODD_NAMES: [&[u8]; 7] = [
    b"a name with spaces",
    b"line\nbreak",
    b"not UTF-8 \xff\xfe/\xc3.log",
    "日本語/🚀.txt".as_bytes(),
    b"[glob]*?{a,b}",
    b"-rf/.hidden/...",
    b"x",
];

#[derive(Clone, Copy)]
pub(super) enum Timeline {
    Delivery,
    OddNames,
    Nodes,
    FailedPass,
    Restart,
    Hints,
    Flush,
    Backlog,
    Holds,
    Prunes,
}

impl Timeline {
    pub(super) async fn play(self, job: &mut Simulation<'_>) -> Checked {
        job.start().await?;
        job.join("node-1").await?;
        job.settle().await?;
        match self {
            Self::Delivery => {
                for step in 1..=3 {
                    job.write(&training(step, job.now)?).await?;
                    job.settle().await?;
                }
                settled(job, 3).await?;
                job.idle().await?;
            }
            Self::OddNames => job.write(&oddities(job.now)?).await?,
            Self::Nodes => {
                job.join("node-2").await?;
                job.write(&training(1, job.now)?).await?;
                job.leave("node-1").await?;
                job.settle().await?;
                job.join("node-3").await?;
                job.settle().await?;
            }
            Self::FailedPass => {
                job.failures = 3;
                job.write(&training(1, job.now)?).await?;
                job.settle().await?;
            }
            Self::Restart => {
                job.write(&training(1, job.now)?).await?;
                job.start().await?;
            }
            Self::Hints => {
                job.write(&training(1, job.now)?).await?;
                let folder = Some("trial/checkpoint_1".parse()?);
                for (name, path) in [
                    ("finished", folder),
                    ("finished", None),
                    ("no-such-hint", None),
                ] {
                    job.tell(Event::Hint(Hint {
                        name: name.to_owned(),
                        path,
                        node: None,
                        value: Some(serde_json::json!({"loss": 0.5})),
                    }))
                    .await?;
                }
            }
            Self::Holds => holds(job).await?,
            Self::Prunes => prunes(job).await?,
            Self::Flush => {
                job.write(&training(1, job.now)?).await?;
                job.flush().await?;
            }
            Self::Backlog => {
                job.repeats = false;
                let path = |n| format!("experiment/trial_{:04}/{n:0220}.bin", n / 100);
                let files =
                    (0..BACKLOG).map(|n| change(path(n).as_bytes(), ChangeKind::File, 1, job.now));
                job.write(&files.collect::<Checked<Vec<_>>>()?).await?;
            }
        }
        job.settle().await?;
        // A policy that has lost its way shows it at the next change.
        job.write(&training(4, job.now)?).await?;
        job.settle().await
    }
}

fn change(path: &[u8], kind: ChangeKind, size: u64, modified: SystemTime) -> Checked<Change> {
    Ok(Change {
        path: JobPath::from_bytes(path)?,
        kind,
        size,
        modified,
    })
}

/// A log grows, and a checkpoint is written with its marker.
fn training(step: u64, now: SystemTime) -> Checked<Vec<Change>> {
    let checkpoint = format!("trial/checkpoint_{step}");
    let changes = [
        (checkpoint.clone(), ChangeKind::Folder, 0),
        (format!("{checkpoint}/.done"), ChangeKind::File, 0),
        (
            format!("{checkpoint}/weights.pt"),
            ChangeKind::File,
            50 << 20,
        ),
        ("trial/train.log".to_owned(), ChangeKind::File, 100 * step),
    ];
    changes
        .into_iter()
        .map(|(path, kind, size)| change(path.as_bytes(), kind, size, now))
        .collect()
}

fn oddities(now: SystemTime) -> Checked<Vec<Change>> {
    let others = [
        change(b"empty folder", ChangeKind::Folder, 0, now),
        change(b"latest", ChangeKind::Link, 0, now),
        change(b"removed.log", ChangeKind::Removed, 0, UNIX_EPOCH),
        change(b"huge", ChangeKind::File, 1 << 50, now),
        change(
            b"from a fast clock",
            ChangeKind::File,
            1,
            now + Duration::from_secs(3600),
        ),
        change(
            ("deep/".repeat(100) + "file").as_bytes(),
            ChangeKind::File,
            1,
            now,
        ),
    ];
    ODD_NAMES
        .iter()
        .map(|name| change(name, ChangeKind::File, 1, now))
        .chain(others)
        .collect()
}

/// Tells of the checkpoints so far, if the host would.
async fn settled(job: &mut Simulation<'_>, steps: u64) -> Checked {
    if !job.hears_of_settled_folders() {
        return Ok(());
    }
    let folder = |step| -> Checked<_> {
        let modified = job.now - Duration::from_secs(steps - step);
        Ok(SettledFolder {
            path: format!("trial/checkpoint_{step}").parse()?,
            modified,
            finished: true,
            unproven: false,
            is_file: false,
        })
    };
    let folders = (1..=steps).map(folder).collect::<Checked<_>>()?;
    job.tell(Event::Settled(folders)).await
}

/// A folder that it holds is written slowly, and then finished in every way there is.
async fn holds(job: &mut Simulation<'_>) -> Checked {
    let is_plain = |hold: &&Hold| !hold.folders.contains(['[', '{', '\\']);
    let Some(hold) = job
        .holds
        .iter()
        .find(is_plain)
        .filter(|_| !job.starts_at_nodes_with_judge())
        .cloned()
    else {
        return Ok(());
    };
    let folder: JobPath = hold.folders.replace(['*', '?'], "7").parse()?;
    let file = |name: &str, now| {
        change(
            format!("{folder}/{name}").as_bytes(),
            ChangeKind::File,
            1,
            now,
        )
    };
    job.held = Some(folder.clone());
    job.write(&[
        change(folder.as_bytes(), ChangeKind::Folder, 0, job.now)?,
        file("weights", job.now)?,
    ])
    .await?;
    job.run_passes().await?;
    require(!job.grouped.contains(&folder), || {
        format!("it called {folder} finished as its first file was written")
    })?;

    if let Some(marker) = hold.markers.first() {
        job.held = None;
        job.write(&[file(marker, job.now)?]).await?;
    } else {
        job.tell(Event::Hint(Hint {
            name: "finished".to_owned(),
            path: Some(folder),
            node: None,
            value: None,
        }))
        .await?;
    }
    job.settle().await?;
    job.held = None;
    Ok(())
}

async fn prunes(job: &mut Simulation<'_>) -> Checked {
    const STEPS: u64 = 20;
    settled(job, STEPS).await?;
    let newest = format!("trial/checkpoint_{STEPS}");
    let takes_newest =
        |path: &&JobPath| std::path::Path::new(&newest).starts_with(path.to_string());
    match job
        .pruned
        .iter()
        .find(takes_newest)
        .filter(|_| job.may_lose_last_copy())
    {
        Some(path) => Err(Miss::Broken(format!(
            "it pruned {path}, and with it the newest checkpoint"
        ))),
        None => Ok(()),
    }
}
