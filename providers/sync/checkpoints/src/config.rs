//! What a checkpoint is, and when it counts as finished.

use debounce::{Names, Settings, ancestors};
use nodeferry_sdk::policy::{Change, ChangeKind};
use nodeferry_sdk::{Interval, Value, json};
use serde::Deserialize;

const DEFAULT_MARKERS: [&str; 3] = [".done", "DONE", "_SUCCESS"];
const FRAMEWORK_MARKERS: [&str; 4] = [
    ".metadata",
    "trainer_state.json",
    "meta.pt",
    "commit_success.txt",
];
/// Any with such an ending, unless it is only numbered, as `sample_7.pt` is. That is data, and there may be millions.
const DEFAULT_FILES: [&str; 3] = [
    "*.ckpt",
    "*[!0-9].{pt,pth,pth.tar,safetensors}",
    "*{checkpoint,ckpt,step,epoch,iter,snapshot,model,weight,optim,state,rank,shard,consolidated}*.{pt,pth,pth.tar,safetensors}",
];
const DEFAULT_QUIET: Interval = Interval::from_secs(30);

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(default = "default_folders")]
    pub folders: Names,
    marker: Option<Names>,
    quiet: Option<Interval>,
    pub keep: Option<usize>,
    files: Option<Names>,
    pub parts: Option<usize>,
    pub pin: Option<Names>,
    pub best: Option<Best>,
    #[serde(flatten)]
    pub flow: Settings,
}

/// Which checkpoints `keep` spares for their score.
#[derive(Deserialize)]
pub(crate) struct Best {
    #[serde(default = "one")]
    pub keep: usize,
    pub file: String,
    pub key: String,
    pub mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    Min,
    Max,
}

fn one() -> usize {
    1
}

/// Not `checkpoint*`, which would take a `checkpoints` folder for one endless checkpoint.
fn default_folders() -> Names {
    Names::of(&[
        "checkpoint_*",
        "checkpoint-*",
        "ckpt_*",
        "ckpt-*",
        "*.ckpt",
        "global_step*",
    ])
}

impl Config {
    pub fn schema() -> Value {
        Settings::schema(json!({
            "folders": Names::schema("The names of checkpoint folders, at any depth."),
            "marker": {
                "description": "The exact name of a file that is written last, or a list of such names.",
                "type": ["string", "array"],
                "pattern": "^[^*?/]+$",
                "items": {"type": "string", "pattern": "^[^*?/]+$"},
            },
            "quiet": Interval::schema(
                "A folder that has not changed for this long is finished. 30s, unless `marker` is set."
            ),
            "files": Names::schema("The names of files that are checkpoints by themselves."),
            "parts": {
                "description": "How many nodes write a part of each checkpoint folder.",
                "type": "integer",
                "minimum": 1,
            },
            "pin": Names::schema("The names of checkpoints that are never pruned or deleted."),
            "best": {
                "description": "Spares the checkpoints of each series that have the best score.",
                "type": "object",
                "additionalProperties": false,
                "required": ["file", "key", "mode"],
                "properties": {
                    "keep": {"description": "How many. The default is 1.", "type": "integer", "minimum": 1},
                    "file": {"description": "A JSON file in each checkpoint.", "type": "string", "minLength": 1},
                    "key": {"description": "The key of the score in it.", "type": "string"},
                    "mode": {"enum": ["min", "max"]},
                },
            },
            "keep": {
                "description": "Prunes all but this many whole checkpoints of each series, by step.",
                "type": "integer",
                "minimum": 1,
            },
        }))
    }

    pub fn markers(&self) -> Vec<&str> {
        match &self.marker {
            Some(names) => names.patterns().iter().map(String::as_str).collect(),
            None => DEFAULT_MARKERS.into(),
        }
    }

    /// Whether the user has said what finishes a checkpoint, so that no framework's habits count.
    pub fn names_marker(&self) -> bool {
        self.marker.is_some()
    }

    /// The files that are written last: the user's, or else every framework's.
    pub fn last_files(&self) -> Vec<&str> {
        let mut names = self.markers();
        names.extend(FRAMEWORK_MARKERS.iter().filter(|_| !self.names_marker()));
        names
    }

    /// Whether the user has said which folders are checkpoints.
    pub fn names_folders(&self) -> bool {
        self.folders.patterns() != default_folders().patterns()
    }

    /// The globs for checkpoints of one file.
    pub fn files(&self) -> Vec<String> {
        self.files.as_ref().map_or_else(
            || DEFAULT_FILES.map(str::to_owned).into(),
            |names| names.patterns().to_vec(),
        )
    }

    pub fn is_pinned(&self, path: &str) -> bool {
        self.pin.as_ref().is_some_and(|names| names.matches(path))
    }

    /// A user who names a marker does not want a pause in the writing taken for the end.
    pub fn quiet(&self) -> Option<Interval> {
        self.quiet
            .or(self.marker.is_none().then_some(DEFAULT_QUIET))
    }

    /// Whether the user has vouched that a folder which stands still is a whole checkpoint.
    pub fn trusts_quiet(&self) -> bool {
        self.quiet.is_some()
    }

    /// The checkpoint folder that a change is part of.
    pub fn checkpoint_of<'a>(&self, change: &'a Change) -> Option<&'a str> {
        let itself = (change.kind == ChangeKind::Folder).then_some(&*change.path);
        ancestors(&change.path)
            .chain(itself)
            .find(|folder| self.folders.matches(folder))
    }
}
