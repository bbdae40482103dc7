//! Proves a checkpoint of no known layout: by a marker, by a hint, or failing both by a pause.

use nodeferry_sdk::Interval;
use nodeferry_sdk::policy::checkpoints::Part;

use super::attempt::{Attempt, Stop, inside};
use crate::config::Config;

/// How long a part must stand still if the marker is another node's, or an earlier save's.
const DOUBT: Interval = Interval::from_secs(3);
/// Notes of how a run marks its checkpoints.
const EACH_NODE_MARKS: &str = "each";
const ONE_NODE_MARKS: &str = "one";

pub(super) struct Proof {
    pub(super) is_certain: bool,
    pub(super) note: &'static str,
}

impl Proof {
    pub(super) const CERTAIN: Self = Self {
        is_certain: true,
        note: "",
    };
}

pub(super) fn proof(
    config: &Config,
    attempt: &Attempt<'_>,
    has_every_part: bool,
) -> Result<Proof, Stop> {
    let candidate = attempt.candidate;
    if attempt.only_adds()
        && let Some(committed) = candidate.committed.as_ref().filter(|it| it.is_proven)
    {
        // What an evaluator adds needs no marker. A part that comes late does, if the others had theirs.
        let is_late = |part: &Part| {
            part.files.iter().all(|file| file.is_new) && !is_marked(config, attempt, part)
        };
        if committed.note != EACH_NODE_MARKS || !candidate.parts.iter().any(is_late) {
            let note = if committed.note == EACH_NODE_MARKS {
                EACH_NODE_MARKS
            } else {
                ONE_NODE_MARKS
            };
            return Ok(Proof {
                is_certain: true,
                note,
            });
        }
    }
    let writers = candidate
        .parts
        .iter()
        .filter(|part| part.node.is_some() && !part.files.is_empty());
    let (marked, unmarked): (Vec<_>, Vec<_>) =
        writers.partition(|part| is_marked(config, attempt, part));
    let before = candidate.previous.as_ref().or(candidate.committed.as_ref());
    let habit = before.map(|it| it.note.as_str());

    if unmarked.is_empty() {
        let markers = config.markers();
        let is_old = |name: &&str| attempt.get(name).is_some_and(|(_, file)| !file.is_new);
        let is_saved_again =
            candidate.committed.is_some() && !attempt.is_hinted() && markers.iter().any(is_old);
        if is_saved_again && !attempt.only_adds() {
            let was_proven = candidate.committed.as_ref().is_some_and(|it| it.is_proven);
            return attempt.stand_still(DOUBT).map(|()| Proof {
                is_certain: was_proven && attempt.only_amends(),
                note: EACH_NODE_MARKS,
            });
        }
        return Ok(Proof {
            is_certain: true,
            note: EACH_NODE_MARKS,
        });
    }
    let marks_each = marked.len() > 1 || habit == Some(EACH_NODE_MARKS) && before.is_some();
    if marked.len() == 1 && !marks_each {
        // Either one node marks the save after a barrier, or the others have yet to mark theirs.
        let is_like_before = habit == Some(ONE_NODE_MARKS)
            && before.is_some_and(|it| attempt.files().count() >= it.files as usize);
        if !is_like_before {
            attempt.stand_still(DOUBT)?;
        }
        return Ok(Proof {
            is_certain: is_like_before || has_every_part,
            note: ONE_NODE_MARKS,
        });
    }
    match config.quiet().filter(|_| marked.is_empty()) {
        Some(quiet) => attempt.stand_still(quiet).map(|()| Proof {
            is_certain: false,
            note: "",
        }),
        None => {
            let node = unmarked
                .first()
                .and_then(|part| part.node.as_deref())
                .unwrap_or_default();
            Err(Stop::lacks(format!("the part of {node} has no marker")))
        }
    }
}

fn is_marked(config: &Config, attempt: &Attempt<'_>, part: &Part) -> bool {
    let markers = config.markers();
    part.is_hinted
        || part
            .files
            .iter()
            .any(|file| markers.contains(&inside(attempt.candidate, file)))
}
