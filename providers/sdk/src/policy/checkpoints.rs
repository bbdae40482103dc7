//! Tells the host what a checkpoint is, so that it can commit one whose parts are on several nodes.

use super::contract;
use super::{Job, Policy};
use crate::bindings::checkpoints::exports::nodeferry::plugin::checkpoints::Guest;
pub use crate::bindings::checkpoints::nodeferry::plugin::checkpoint_types::{
    Candidate, Choice, Committed, Declaration, File, Part, Patterns, Verdict, Wait,
};
use crate::{Instant, Result};

/// Export it by `export_policy!(Mine, checkpoints)`. It applies to jobs that bring files from nodes.
pub trait Checkpoints: Policy {
    /// Says which paths may be checkpoints. No pass copies those.
    fn recognize(job: &Job<Self::Config>) -> Result<Patterns>;

    /// Says whether a save is complete, given what every node has of it.
    fn judge(job: &Job<Self::Config>, now: Instant, candidate: &Candidate) -> Result<Verdict>;
}

impl<P: Checkpoints> Guest for P {
    fn recognize(job: contract::Job) -> Result<Patterns> {
        <P as Checkpoints>::recognize(&Job::parse::<P>(job)?)
    }

    fn judge(job: contract::Job, now: Instant, candidate: Candidate) -> Result<Verdict> {
        <P as Checkpoints>::judge(&Job::parse::<P>(job)?, now, &candidate)
    }
}

impl Patterns {
    /// Folders whose names match these globs.
    pub fn folders(globs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let folders = globs.into_iter().map(Into::into).collect();
        Self {
            folders,
            files: Vec::new(),
            signs: Vec::new(),
            containers: Vec::new(),
            steps: Vec::new(),
            markers: Vec::new(),
            extra: Vec::new(),
        }
    }
}

impl Candidate {
    /// Returns every file, with the part that has it.
    pub fn files(&self) -> impl Iterator<Item = (&Part, &File)> + Clone {
        self.parts
            .iter()
            .flat_map(|part| part.files.iter().map(move |file| (part, file)))
    }
}

impl Declaration {
    /// A save that is proven to be complete, and is made of these files.
    pub fn of<'a>(files: impl IntoIterator<Item = (&'a Part, &'a File)>) -> Self {
        let choose = |(part, file): (&Part, &File)| Choice {
            node: part.node.clone(),
            path: file.path.clone(),
        };
        Self {
            files: files.into_iter().map(choose).collect(),
            is_proven: true,
            has_every_part: false,
            series: None,
            step: None,
            refers_to: Vec::new(),
            is_pointer: false,
            note: String::new(),
            extra: Vec::new(),
        }
    }
}

impl Verdict {
    /// Waits until some part changes, or else until `until`.
    pub fn wait(reason: impl Into<String>, until: Option<Instant>) -> Self {
        Self::Wait(Wait {
            reason: reason.into(),
            until,
            extra: Vec::new(),
        })
    }
}
