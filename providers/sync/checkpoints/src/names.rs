//! Reads series, steps and ranks in names.

/// A file is one of a series only if its name says so. `sample_7.pt` may be data, and is never pruned.
const WORDS_OF_A_SERIES: [&str; 6] = ["checkpoint", "ckpt", "step", "epoch", "iter", "snapshot"];
/// A number after one of these tells apart files of one step.
const WORDS_OF_A_PART: [&str; 16] = [
    "v", "rank", "shard", "part", "proc", "process", "worker", "node", "gpu", "tp", "pp", "dp",
    "of", "fold", "seed", "trial",
];

pub(crate) fn name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Returns the path of `name` in the folder that holds `path`.
pub(crate) fn beside(path: &str, name: &str) -> String {
    path.rsplit_once('/')
        .map_or_else(|| name.to_owned(), |(parent, _)| format!("{parent}/{name}"))
}

/// Returns the number that follows `prefix` at the start of `name`.
pub(crate) fn number_after(name: &str, prefix: &str) -> Option<u64> {
    let rest = name.strip_prefix(prefix)?;
    rest[..rest
        .find(|c: char| !c.is_ascii_digit())
        .unwrap_or(rest.len())]
        .parse()
        .ok()
}

/// Returns a checkpoint's name with `*` for each number that may be its step. None if it has no step.
pub(crate) fn series(name: &str, is_folder: bool) -> Option<String> {
    let lower = name.to_ascii_lowercase();
    if !is_folder && !WORDS_OF_A_SERIES.iter().any(|word| lower.contains(word)) {
        return None;
    }
    let mut series = String::new();
    let mut start = 0;
    for run in name
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
    {
        let end = start + run.len();
        let before = lower[..start].trim_end_matches(['_', '-', '=', '.']);
        let word = before
            .rsplit(|c: char| !c.is_ascii_alphabetic())
            .next()
            .unwrap_or_default();
        let is_part =
            !is_folder && (WORDS_OF_A_PART.contains(&word) || lower[end..].starts_with("-of-"));
        series += if run[0].is_ascii_digit() && !is_part {
            "*"
        } else {
            &name[start..end]
        };
        start = end;
    }
    (series != name).then_some(series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_step_makes_a_series() {
        for (name, is_folder, expected) in [
            ("checkpoint-500", true, Some("checkpoint-*")),
            ("100", true, Some("*")),
            ("checkpoint-best", true, None),
            ("epoch=3-step=40.ckpt", false, Some("epoch=*-step=*.ckpt")),
            ("last.ckpt", false, None),
            ("last-v1.ckpt", false, None),
            ("ckpt_step10_rank1.pt", false, Some("ckpt_step*_rank1.pt")),
            (
                "step5-00001-of-00004.safetensors",
                false,
                Some("step*-00001-of-00004.safetensors"),
            ),
            ("model-00001-of-00004.safetensors", false, None),
            ("sample_7.pt", false, None),
        ] {
            assert_eq!(series(name, is_folder).as_deref(), expected, "{name}");
        }
    }
}
