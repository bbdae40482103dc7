//! Puts saves in several states to a policy that judges checkpoints.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use nodeferry_jobs::rehearsal;
use nodeferry_runtime::policy::checkpoints::{Candidate, File, Part, Verdict};
use nodeferry_runtime::policy::{Job, JobPath, Reach};
use nodeferry_runtime::{Failure, JobFiles, NodeId, Policy};

use super::simulation::dawn;
use crate::check::{Checked, require};

/// How often it may put off its answer on a save that nothing more happens to.
const MOST_WAITS: usize = 10;

/// Every file holds the same few bytes, of no format.
struct Filler;

#[async_trait]
impl JobFiles for Filler {
    async fn read(
        &self,
        _: Option<&NodeId>,
        _: &JobPath,
        range: Range<u64>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        Ok(Some(
            b"{}"
                .iter()
                .skip(range.start as usize)
                .take(range.count())
                .copied()
                .collect(),
        ))
    }
}

pub(super) async fn check(policy: &Policy, jobs: &[&Job]) -> Checked {
    for job in jobs {
        let Some(patterns) = policy.recognize(job).await? else {
            continue;
        };
        rehearsal::recognizer(patterns.clone())?;
        let plain = patterns
            .folders
            .iter()
            .find(|glob| !glob.contains(['[', '{', '\\']));
        let folder = plain.map_or("checkpoint_7".to_owned(), |glob| {
            glob.replace(['*', '?'], "7")
        });
        let marker = patterns.markers.first().map_or("index", String::as_str);

        for (names, is_open, what) in [
            (&[][..], false, "an empty folder"),
            (
                &["weights", marker],
                true,
                "a save with a file that is open",
            ),
            (&["weights", marker], false, "a finished save"),
        ] {
            let candidate = two_parts(&folder, names, is_open)?;
            judge_to_end(policy, job, &candidate)
                .await
                .map_err(|miss| miss.during(format!("for {what}")))?;
        }
    }
    Ok(())
}

fn two_parts(folder: &str, names: &[&str], is_open: bool) -> Checked<Candidate> {
    let part = |node: &str| -> Checked<Part> {
        let file = |(index, name): (usize, &&str)| -> Checked<File> {
            let path = format!("{folder}/{name}").parse()?;
            Ok(File {
                path,
                size: 2,
                modified: dawn(),
                is_open: is_open && index == 0,
                is_new: true,
                target: None,
            })
        };
        let files = names.iter().enumerate().map(file).collect::<Checked<_>>()?;
        Ok(Part {
            node: Some(node.parse()?),
            files,
            ..Part::default()
        })
    };
    let parts = vec![part("node-1")?, part("node-2")?];
    Ok(Candidate {
        path: folder.parse()?,
        is_folder: true,
        nodes: 2,
        parts,
        committed: None,
        previous: None,
        beside: Vec::new(),
    })
}

/// Follows its waits. The host itself refuses a declaration that names a file which is open, or one twice.
async fn judge_to_end(policy: &Policy, job: &Job, candidate: &Candidate) -> Checked {
    let reach = Reach {
        files: Some(Arc::new(Filler)),
        ..Reach::default()
    };
    let has_open_file = candidate
        .parts
        .iter()
        .flat_map(|part| &part.files)
        .any(|file| file.is_open);
    let mut now: SystemTime = dawn();
    for _ in 0..MOST_WAITS {
        match policy.judge(job, now, candidate, &reach).await? {
            Verdict::Commit(_) => {
                return require(!has_open_file, || {
                    "it called that complete, without the open file".to_owned()
                });
            }
            Verdict::Wait { until: None, .. } => return Ok(()),
            Verdict::Wait {
                until: Some(time), ..
            } => now = time.max(now + Duration::from_millis(1)),
        }
    }
    require(has_open_file, || {
        "it puts off its answer without end, which would hold up every flush".to_owned()
    })
}
