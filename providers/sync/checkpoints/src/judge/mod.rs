//! Decides whether a save is complete, and which files make it up.

mod attempt;
mod layouts;
mod markers;
#[cfg(test)]
mod tests;

use nodeferry_sdk::policy::checkpoints::{Candidate, Declaration, Patterns, Verdict};
use nodeferry_sdk::{Error, Instant, Interval};

use self::attempt::{Attempt, Stop};
use crate::config::Config;
use crate::formats::{self, Ending};
use crate::names;

/// How long a closed file of no known format must stand still.
const FILE_QUIET: Interval = Interval::from_secs(1);
const ORBAX_UNFINISHED: &str = ".orbax-checkpoint-tmp";

pub(crate) fn patterns(config: &Config) -> Patterns {
    let owned = |names: &[&str]| names.iter().map(|name| (*name).to_owned()).collect();
    let signs = [
        "__*_*.distcp",
        "_CHECKPOINT_METADATA",
        "ocdbt.process_*",
        "*mp_rank_*_model_states.pt",
        "*zero_pp_rank_*_optim_states.pt",
        "random_states_*.pkl",
        "*-[0-9]*-of-[0-9]*.safetensors",
    ];
    let mut patterns = Patterns {
        files: config.files(),
        signs: owned(&signs),
        containers: owned(&["*[_-]{dir,dirs,folder,path,root,logs,out,output,outputs}"]),
        steps: owned(&["{checkpoint,ckpt,step,epoch,iter}[_-][0-9]*", "epoch=*"]),
        markers: owned(&config.last_files()),
        ..Patterns::folders(config.folders.patterns())
    };
    patterns.folders.push(format!("*{ORBAX_UNFINISHED}*"));
    if config.names_folders() {
        patterns.containers.clear();
    }
    patterns.files.push("latest".to_owned());
    patterns
}

pub(crate) fn judge(
    config: &Config,
    now: Instant,
    candidate: &Candidate,
) -> Result<Verdict, Error> {
    let declared = if candidate.is_folder {
        folder(config, now, candidate)
    } else {
        single(now, candidate)
    };
    match declared {
        Ok(declaration) => Ok(Verdict::Commit(declaration)),
        Err(Stop::Wait(reason, until)) => Ok(Verdict::wait(reason, until)),
        Err(Stop::Failed(error)) => Err(error),
    }
}

fn folder(config: &Config, now: Instant, candidate: &Candidate) -> Result<Declaration, Stop> {
    let unrenamed = format!("{}{ORBAX_UNFINISHED}", candidate.path);
    if candidate.path.contains(ORBAX_UNFINISHED)
        || candidate
            .beside
            .iter()
            .any(|path| path.starts_with(&unrenamed))
    {
        return Err(Stop::lacks("Orbax has not renamed it on every node"));
    }
    let mut attempt = Attempt::latest(candidate, now)?;
    let layout = layouts::check(&mut attempt)?;

    let has_count = config.parts.is_some();
    if let Some(expected) = config.parts.filter(|expected| attempt.nodes() < *expected) {
        return Err(Stop::lacks(format!(
            "it has {} of {expected} parts",
            attempt.nodes()
        )));
    }
    let has_every_part = has_count || layout.as_ref().is_some_and(|it| it.is_indexed);
    let proof = match &layout {
        Some(layout) if !config.names_marker() => layout.proof(&attempt, has_every_part)?,
        _ => markers::proof(config, &attempt, has_every_part)?,
    };
    Ok(Declaration {
        is_proven: proof.is_certain,
        has_every_part,
        refers_to: layout.and_then(|it| it.best).into_iter().collect(),
        note: proof.note.to_owned(),
        ..Declaration::of(attempt.files())
    })
}

/// Where several nodes have the file, the newest is the save, and the others are older saves or copies.
fn single(now: Instant, candidate: &Candidate) -> Result<Declaration, Stop> {
    let attempt = Attempt::latest(candidate, now)?;
    let (part, file) = attempt
        .files()
        .next()
        .ok_or_else(|| Stop::lacks("it has gone"))?;
    let name = names::name(&candidate.path);
    let series = names::series(name, false);
    let declaration = Declaration {
        has_every_part: true,
        step: series.is_none().then(Vec::new),
        series: Some(series.unwrap_or_else(|| name.to_owned())),
        ..Declaration::of([(part, file)])
    };

    let named = match &file.target {
        Some(target) => Some(target.clone()),
        None if name == "latest" => Some(formats::first_line(part, file)?),
        None => None,
    };
    if let Some(named) = named {
        if named.is_empty() {
            return Err(Stop::lacks("it is empty"));
        }
        // The host ignores a name that is no checkpoint's.
        let is_name =
            !matches!(names::name(&named), "" | "." | ".." | ".nodeferry") && !named.contains('\0');
        let refers_to = is_name
            .then(|| names::beside(&candidate.path, names::name(&named)))
            .into_iter()
            .collect();
        return Ok(Declaration {
            refers_to,
            is_pointer: true,
            ..declaration
        });
    }
    match formats::ending(part, file)? {
        Ending::Reached => Ok(declaration),
        Ending::CutShort => Err(Stop::lacks("it is cut short")),
        Ending::Unknown => attempt.stand_still(FILE_QUIET).map(|()| Declaration {
            is_proven: false,
            ..declaration
        }),
    }
}
