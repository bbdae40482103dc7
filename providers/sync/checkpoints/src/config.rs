//! What a checkpoint is, and when it counts as finished.

use debounce::{Names, Settings, ancestors};
use nodeferry_sdk::policy::{Change, ChangeKind};
use nodeferry_sdk::{Interval, Value, json};
use serde::Deserialize;

const DEFAULT_MARKERS: [&str; 3] = [".done", "DONE", "_SUCCESS"];
const DEFAULT_QUIET: Interval = Interval::from_secs(30);

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(default = "default_folders")]
    pub folders: Names,
    marker: Option<Names>,
    quiet: Option<Interval>,
    pub keep: Option<usize>,
    #[serde(flatten)]
    pub flow: Settings,
}

/// Not `checkpoint*`, which would take a `checkpoints` folder for one endless checkpoint.
fn default_folders() -> Names {
    Names::of(&["checkpoint_*", "checkpoint-*", "ckpt_*", "ckpt-*"])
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
