//! Takes what people type for kubectl as they mean it, where a flag of ours has the same letter.

use std::ffi::OsString;
use std::path::Path;

/// After `logs`, `-f` is `--follow`, unless it names a config file.
pub(crate) fn translate(
    command: impl Fn() -> clap::Command,
    mut words: Vec<OsString>,
) -> Vec<OsString> {
    let Some(logs) = words.iter().position(|word| word == "logs") else {
        return words;
    };
    let before = command()
        .ignore_errors(true)
        .try_get_matches_from(&words[..=logs]);
    if !before.is_ok_and(|matches| matches.subcommand_name() == Some("logs")) {
        return words;
    }
    for index in logs..words.len() {
        if words[index] == "-f" && !words.get(index + 1).map(Path::new).is_some_and(is_config) {
            words[index] = "--follow".into();
        }
    }
    words
}

fn is_config(path: &Path) -> bool {
    let extension = path.extension().and_then(|extension| extension.to_str());
    matches!(extension, Some("yaml" | "yml" | "json"))
        || path.metadata().is_ok_and(|found| !found.is_dir())
}
