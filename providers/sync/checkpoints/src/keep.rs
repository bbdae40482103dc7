//! Which checkpoints `keep` lets go. Only settled folders count, so those that stay are on every hop.

use std::collections::BTreeMap;

use nodeferry_sdk::policy::{Decision, Job, Prune, SettledFolder, files};
use nodeferry_sdk::{Value, log};

use crate::config::{Best, Config, Mode};
use crate::names;

/// Together these keep one decision within its grant.
const MOST_SCORED: usize = 200;
const MOST_SCORE_BYTES: u32 = 256 << 10;

/// `folders` come in the order of their steps.
pub(crate) fn prune_older(
    job: &Job<Config>,
    folders: Vec<SettledFolder>,
    has_warned: &mut bool,
    decision: &mut Decision,
) {
    let config = &job.config;
    let Some(keep) = config.keep else { return };
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for folder in folders
        .iter()
        .filter(|it| it.finished && !config.is_pinned(&it.path))
    {
        let series = names::series(names::name(&folder.path), !folder.is_file());
        all.entry(series).or_default().push(folder);
    }
    let stepless = all.remove(&None).unwrap_or_default();
    if all.is_empty() && stepless.len() > keep && !std::mem::replace(has_warned, true) {
        let example = &stepless[0].path;
        log::warn(format!(
            "`keep` prunes nothing beside {example}, because no name there has a step, as `ckpt_100.pt` has"
        ));
    }

    let mut doomed = Vec::new();
    for series in all.values() {
        let mut older = older_than_kept(config, keep, series);
        if let Some(best) = config.best.as_ref().filter(|_| !older.is_empty()) {
            let spared = best_of(best, series);
            older.retain(|path| !spared.contains(path));
        }
        doomed.extend(older);
    }
    if !doomed.is_empty() {
        decision.act(Prune::new(job.may_prune.clone(), doomed));
    }
}

/// Returns those that `keep` newer ones have taken the place of, oldest first.
fn older_than_kept<'a>(config: &Config, keep: usize, series: &[&'a SettledFolder]) -> Vec<&'a str> {
    let mut whole = 0;
    let mut unproven = 0;
    let mut older = Vec::new();
    for folder in series.iter().rev() {
        // A save that crashed stands still too, so it never takes the place of one that is whole.
        let counts_unproven = folder.is_unproven() && config.trusts_quiet();
        if whole + if counts_unproven { unproven } else { 0 } >= keep {
            older.push(folder.path.as_str());
        }
        *if folder.is_unproven() {
            &mut unproven
        } else {
            &mut whole
        } += 1;
    }
    if !config.trusts_quiet() && whole == 0 && unproven == keep + 1 {
        log::warn(
            "`keep` prunes nothing, because no checkpoint has a marker. Set `marker` to the file that is \
             written last, or set `quiet` to count folders that stand still",
        );
    }
    older.reverse();
    older
}

/// Returns the `best.keep` checkpoints of `series` with the best scores, and any whose score cannot be read now.
fn best_of<'a>(best: &Best, series: &[&'a SettledFolder]) -> Vec<&'a str> {
    let mut spared = Vec::new();
    let mut scored = Vec::new();
    for folder in series.iter().take(MOST_SCORED) {
        match files::read(
            None,
            &format!("{}/{}", folder.path, best.file),
            0,
            MOST_SCORE_BYTES,
        ) {
            Ok(text) => match score(&text, &best.key) {
                Some(score) if score.is_nan() => {}
                Some(score) => scored.push((
                    if best.mode == Mode::Min {
                        score
                    } else {
                        -score
                    },
                    folder.path.as_str(),
                )),
                None => {
                    log::warn(format!(
                        "{} is kept: its {} has no number under `{}`",
                        folder.path, best.file, best.key
                    ));
                    spared.push(folder.path.as_str());
                }
            },
            // An evaluator may be yet to write it.
            Err(_) => spared.push(folder.path.as_str()),
        }
    }
    spared.extend(
        series
            .iter()
            .skip(MOST_SCORED)
            .map(|folder| folder.path.as_str()),
    );
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    spared.extend(scored.into_iter().take(best.keep).map(|(_, path)| path));
    spared
}

/// A dot in `key` may lead into an object. Python writes `NaN` for a run that has diverged, which is the worst score.
fn score(text: &[u8], key: &str) -> Option<f64> {
    let text = String::from_utf8_lossy(text)
        .replace("-Infinity", "null")
        .replace("Infinity", "null")
        .replace("NaN", "null");
    let document: Value = serde_json::from_str(&text).ok()?;
    let value = document.get(key).or_else(|| {
        key.split('.')
            .try_fold(&document, |inner, name| inner.get(name))
    })?;
    value.as_f64().or(value.is_null().then_some(f64::NAN))
}
