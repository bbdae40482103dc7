//! What each framework writes, and in what order.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sdk::Interval;
use serde::Deserialize;

use super::attempt::{Attempt, Stop};
use super::markers::Proof;
use crate::formats::{self, Ending};
use crate::names;

/// How long to wait for a rank that no barrier has waited for: if some node has no part, and if each has.
const SLOW_NODE: Interval = Interval::from_secs(2);
const SLOW_RANK: Interval = Interval::from_millis(250);
/// The format of no more files than this is checked, which keeps a call within its limits.
const MOST_CHECKED: usize = 12;

/// A known layout that lacks nothing, as far as its own files tell.
#[derive(Default)]
pub(super) struct Layout {
    /// Whether an index names every part.
    pub(super) is_indexed: bool,
    /// Whether a rank may write after the last file that shows.
    has_stragglers: bool,
    /// The checkpoint that it names as the best.
    pub(super) best: Option<String>,
}

impl Layout {
    pub(super) fn proof(&self, attempt: &Attempt<'_>, has_every_part: bool) -> Result<Proof, Stop> {
        let files = attempt.files().count();
        let is_like_before = attempt
            .candidate
            .previous
            .as_ref()
            .is_some_and(|it| files >= it.files as usize);
        if self.has_stragglers && !(is_like_before || attempt.is_hinted()) {
            let has_all = has_every_part || attempt.nodes() >= attempt.candidate.nodes as usize;
            attempt.stand_still(if has_all { SLOW_RANK } else { SLOW_NODE })?;
        }
        Ok(Proof::CERTAIN)
    }
}

/// Leaves out of `attempt` what an earlier one left behind. None if the layout is not known.
pub(super) fn check(attempt: &mut Attempt<'_>) -> Result<Option<Layout>, Stop> {
    let path = &attempt.candidate.path;
    let is_indexed = distributed(attempt)?;
    let is_trainers = |name: &str| {
        matches!(name, "trainer_state.json" | "training_args.bin") || name.starts_with("rng_state")
    };
    let layout = if attempt.has(is_trainers)
        && (attempt.get("trainer_state.json").is_some() || !attempt.is_hinted())
    {
        trainer(attempt)?
    } else if attempt.has(|name| name.starts_with("random_states_") || name == "optimizer.bin") {
        ranks(attempt, "random_states_")?;
        Layout {
            has_stragglers: true,
            ..Layout::default()
        }
    } else if attempt
        .has(|name| name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt"))
    {
        deepspeed(attempt)?
    } else if attempt.has(|name| name == "_CHECKPOINT_METADATA" || name.contains("ocdbt.process_"))
    {
        // The rename is its commit. `commit_success.txt` is not written on every file system.
        attempt.require("_CHECKPOINT_METADATA")?;
        Layout::default()
    } else if attempt.has(|name| name.ends_with(".distcp") && !name.contains('/')) {
        if path.ends_with(".ckpt") {
            attempt.require_last("meta.pt", &attempt.names(|name| name == ".metadata"))?;
        }
        Layout {
            is_indexed,
            has_stragglers: !is_indexed,
            best: None,
        }
    } else if attempt.has(|name| name.contains("-of-") && name.ends_with(".safetensors"))
        && !is_named_as_step(path)
    {
        pretrained(attempt)?
    } else {
        check_formats(attempt)?;
        return Ok(None);
    };
    check_formats(attempt)?;
    Ok(Some(layout))
}

/// In such a folder the weights are only the first of what is saved.
fn is_named_as_step(path: &str) -> bool {
    names::series(names::name(path), false).is_some()
}

/// A writer that was killed has closed its file too.
fn check_formats(attempt: &Attempt<'_>) -> Result<(), Stop> {
    // The last to be written are the ones that can be cut short. An empty one may be meant so.
    let mut new: Vec<_> = attempt
        .files()
        .filter(|(_, file)| file.is_new && file.size > 0)
        .collect();
    new.sort_by_key(|(_, file)| std::cmp::Reverse(file.modified));
    let mut checked = BTreeMap::<_, usize>::new();
    for (part, file) in new {
        let of_node = checked.entry(&part.node).or_default();
        *of_node += 1;
        if *of_node <= MOST_CHECKED && formats::ending(part, file)? == Ending::CutShort {
            return Err(Stop::lacks(format!(
                "{} is cut short",
                names::name(&file.path)
            )));
        }
    }
    Ok(())
}

/// PyTorch's distributed checkpoint, at any depth. Returns whether each one's index could be read.
fn distributed(attempt: &mut Attempt<'_>) -> Result<bool, Stop> {
    let is_shard = |path: &str| path.ends_with(".distcp");
    let folders: BTreeSet<_> = attempt
        .names(is_shard)
        .into_iter()
        .map(|shard| names::beside(shard, ""))
        .collect();
    let mut is_indexed = true;
    for folder in folders {
        let is_here = |path: &str| names::beside(path, "") == folder;
        let shards = attempt.names(|path| is_here(path) && is_shard(path));
        let indexes = attempt.names(|path| is_here(path) && path.ends_with(".metadata"));
        shards
            .iter()
            .chain(&indexes)
            .for_each(|path| attempt.take_newest(path));

        let index = format!("{folder}.metadata");
        let named = match attempt.get(&index) {
            Some((part, file)) => formats::shards_in(part, file)?,
            // Without collectives, each rank writes an index of its own.
            None if !indexes.is_empty() => BTreeSet::new(),
            None => return Err(Stop::lacks(format!("no node has {index}"))),
        };
        let named: Vec<_> = named
            .into_iter()
            .map(|name| format!("{folder}{name}"))
            .collect();
        named
            .iter()
            .try_for_each(|shard| attempt.require(shard).map(drop))?;
        let (used, unused): (Vec<_>, Vec<_>) = shards
            .into_iter()
            .partition(|shard| named.is_empty() || named.iter().any(|it| it == shard));
        if let Some(shard) = attempt.stale(&used).first() {
            return Err(Stop::lacks(format!("{shard} is of an earlier attempt")));
        }
        // A rank that had nothing to save writes an empty shard, which the index does not name.
        for shard in unused {
            if attempt.get(shard).is_some_and(|(_, file)| file.size > 0) {
                attempt.leave_out(shard);
            }
        }
        if attempt.get(&index).is_some() {
            attempt.require_last(&index, &used)?;
        } else {
            for shard in &used {
                let rank = names::number_after(names::name(shard), "__").unwrap_or(0);
                attempt.require_last(&format!("{folder}__{rank}.metadata"), &[shard])?;
            }
        }
        if named.is_empty() {
            is_indexed = false;
            without_gap(
                used.iter()
                    .filter_map(|shard| names::number_after(names::name(shard), "__")),
                "shard",
            )?;
        }
    }
    Ok(is_indexed)
}

/// Hugging Face's Trainer. Process 0 writes `trainer_state.json` last, and waits for no other.
fn trainer(attempt: &mut Attempt<'_>) -> Result<Layout, Stop> {
    const STATE: &str = "trainer_state.json";
    if attempt.get("checkpoint-is-incomplete.txt").is_some() {
        return Err(Stop::lacks("it has checkpoint-is-incomplete.txt"));
    }
    let (part, state) = attempt.require(STATE)?;
    let (best, has_end) = formats::early_value(part, state, "best_model_checkpoint")?;
    if !has_end {
        return Err(Stop::lacks(format!("{STATE} is cut short")));
    }
    let is_written_before = |name: &str| {
        let is_weights = name.ends_with(".safetensors") || name.ends_with(".bin");
        matches!(name, "optimizer.pt" | "scheduler.pt" | "config.json")
            || is_weights && !name.contains('/')
    };
    if !attempt.only_adds() {
        attempt.require_last(STATE, &attempt.names(is_written_before))?;
    }
    indexed_shards(attempt)?;
    let has_ranks = attempt.has(|name| name.starts_with("rng_state_"));
    if has_ranks && ranks(attempt, "rng_state_")? < 2 {
        return Err(Stop::lacks("no node has rng_state_1.pth"));
    }
    let best = best
        .as_ref()
        .and_then(|path| path.as_str())
        .map(|path| names::name(path.trim_end_matches('/')));
    let best = best
        .filter(|name| name.starts_with("checkpoint-"))
        .map(|name| names::beside(&attempt.candidate.path, name));
    Ok(Layout {
        best,
        has_stragglers: has_ranks,
        is_indexed: false,
    })
}

/// `save_pretrained`, in shards. It writes their index last, but a download may fetch that first.
fn pretrained(attempt: &Attempt<'_>) -> Result<Layout, Stop> {
    let indexes = indexed_shards(attempt)?;
    if indexes.is_empty() {
        return Err(Stop::lacks("no node has the index of its shards"));
    }
    for (index, shards) in indexes
        .iter()
        .filter(|_| attempt.candidate.committed.is_some())
    {
        attempt.require_last(index, &Vec::from_iter(shards.iter().map(String::as_str)))?;
    }
    Ok(Layout {
        is_indexed: true,
        ..Layout::default()
    })
}

/// Requires each shard of weights that an index names. Returns those, by index.
fn indexed_shards<'a>(attempt: &Attempt<'a>) -> Result<BTreeMap<&'a str, BTreeSet<String>>, Stop> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut indexes = BTreeMap::new();
    for index in attempt.names(|name| name.ends_with(".index.json") && !name.contains('/')) {
        let (part, file) = attempt.require(index)?;
        if let Some(Index { weight_map }) = formats::json(part, file)? {
            let shards: BTreeSet<_> = weight_map.into_values().collect();
            shards
                .iter()
                .try_for_each(|shard| attempt.require(shard).map(drop))?;
            indexes.insert(index, shards);
        }
    }
    Ok(indexes)
}

/// Rank 0 writes `latest` before the last barrier, so that proves nothing. Each rank's file is a zip.
fn deepspeed(attempt: &mut Attempt<'_>) -> Result<Layout, Stop> {
    let states = attempt.names(|name| name.ends_with("_states.pt"));
    states.iter().for_each(|name| attempt.take_newest(name));
    let optimizers = attempt.names(|name| name.ends_with("_optim_states.pt"));
    attempt
        .stale(&optimizers)
        .into_iter()
        .for_each(|name| attempt.leave_out(name));
    if !attempt.has(|name| name.ends_with("_model_states.pt")) {
        return Err(Stop::lacks("no node has the model's states"));
    }
    if let Some((_, file)) = attempt
        .files()
        .find(|(_, file)| file.size == 0 && file.path.ends_with("_states.pt"))
    {
        return Err(Stop::lacks(format!("{} is empty", names::name(&file.path))));
    }
    let rank = |name: &&str| names::number_after(name.split_once("zero_pp_rank_")?.1, "");
    let present = attempt.names(|name| name.ends_with("_optim_states.pt"));
    if without_gap(present.iter().filter_map(rank), "optimizer's states")? == 0 {
        // Without ZeRO there are none. With it they come after the model's, and `latest` after them.
        attempt.require_pointer()?;
    }
    Ok(Layout {
        has_stragglers: true,
        ..Layout::default()
    })
}

/// Checks the files that each rank writes one of, and returns how many ranks there are.
fn ranks(attempt: &mut Attempt<'_>, prefix: &str) -> Result<usize, Stop> {
    let all = attempt.names(|name| name.starts_with(prefix));
    all.iter().for_each(|name| attempt.take_newest(name));
    attempt
        .stale(&all)
        .into_iter()
        .for_each(|name| attempt.leave_out(name));
    let fresh = attempt.names(|name| name.starts_with(prefix));
    if let Some(empty) = fresh
        .iter()
        .find(|name| attempt.get(name).is_some_and(|(_, file)| file.size == 0))
    {
        return Err(Stop::lacks(format!("{empty} is empty")));
    }
    match without_gap(
        fresh
            .iter()
            .filter_map(|name| names::number_after(name, prefix)),
        prefix.trim_end_matches('_'),
    )? {
        0 => Err(Stop::lacks(format!("no node has {prefix}0"))),
        count => Ok(count),
    }
}

/// Requires ranks from 0 up, and returns how many there are.
fn without_gap(ranks: impl Iterator<Item = u64>, what: &str) -> Result<usize, Stop> {
    let ranks: BTreeSet<_> = ranks.collect();
    match (0..).zip(&ranks).find(|(expected, rank)| expected != *rank) {
        Some((missing, _)) => Err(Stop::lacks(format!(
            "no node has the {what} of rank {missing}"
        ))),
        None => Ok(ranks.len()),
    }
}
