//! Reads series, steps and ranks in names.

/// In a file's name, only a number after one of these is a step. Any other may be a rank, a layer or a seed.
const WORDS_OF_A_STEP: [&str; 9] = [
    "checkpoint",
    "ckpt",
    "step",
    "steps",
    "epoch",
    "ep",
    "iter",
    "iteration",
    "snapshot",
];
/// A number after one of these is a score that changes with the step.
const WORDS_OF_A_SCORE: [&str; 4] = ["loss", "acc", "accuracy", "score"];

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
    let mut series = String::new();
    let mut has_step = false;
    let mut start = 0;
    for run in name
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
    {
        let before = &lower[..start];
        let text = &name[start..start + run.len()];
        start += run.len();
        let word = before
            .trim_end_matches(['_', '-', '=', '.'])
            .rsplit(|c: char| !c.is_ascii_alphabetic())
            .next()
            .unwrap_or_default();
        let is_step = is_folder || WORDS_OF_A_STEP.contains(&word);
        let is_fraction = series.ends_with("*.");
        let is_score = WORDS_OF_A_SCORE.contains(&word) || is_fraction;
        let is_number = run[0].is_ascii_digit();
        has_step |= is_number && is_step;
        series += if is_number && (is_step || is_score) {
            "*"
        } else {
            text
        };
    }
    has_step.then_some(series)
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
            ("checkpoint_100_3.pt", false, Some("checkpoint_*_3.pt")),
            ("checkpoint_lr0.1.pt", false, None),
            ("ckpt_layer_1.pt", false, None),
            (
                "epoch=1-val_loss=0.21.ckpt",
                false,
                Some("epoch=*-val_loss=*.*.ckpt"),
            ),
        ] {
            assert_eq!(series(name, is_folder).as_deref(), expected, "{name}");
        }
    }
}
