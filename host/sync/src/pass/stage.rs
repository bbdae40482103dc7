//! Brings the parts of checkpoints to the destination's private folder, where they wait for their commit.
//!
//! A stage keeps no ledger. After a restart or a power cut, its files are compared by content.

use super::commit::in_store;
use super::context::Pass;
use super::likeness::Earlier;
use super::options::{Options, Purpose, Scope};
use crate::disk::commit::Committer;
use crate::ledger::book::{Origin, Record};
use crate::{
    Digest, Entry, Ledger, Links, Location, PRIVATE_FOLDER, RelativePath, Result, Summary,
};

/// One job's stage, on the driver or in a store. Each source has a folder in it.
pub struct Stage {
    pub(super) destination: Location,
    /// Its path in the private folder.
    pub(super) folder: RelativePath,
}

/// A file that has reached a stage, in the very version that was listed.
pub struct StagedFile {
    pub entry: Entry,
    /// None for a link.
    pub hash: Option<Digest>,
    pub(super) origin: Origin,
    pub(super) record: Record,
    /// Its path in the private folder.
    pub(super) staged_at: RelativePath,
}

impl Stage {
    /// `job` tells it from the stages of other jobs.
    pub fn new(destination: &Location, job: &str) -> Result<Self> {
        let folder = RelativePath::new(format!("stage/{}", short_hash(job.as_bytes())))?;
        Ok(Self {
            destination: destination.clone(),
            folder,
        })
    }

    fn folder_of(&self, source: &Origin) -> Result<RelativePath> {
        let node = source
            .node
            .as_ref()
            .map(|node| format!("{} {}", node.name, node.instance));
        self.folder
            .join(short_hash(node.unwrap_or_default().as_bytes()).as_bytes())
    }

    /// Empties it. What came from a source that is not among the `living` may be all that is left of its
    /// part, and goes to the incomplete folder. Returns whether there was any such.
    pub fn clear(&self, living: &[crate::NodeIdentity]) -> Result<bool> {
        let origin = |node: &crate::NodeIdentity| Origin {
            node: Some(node.clone()),
            path: Vec::new(),
        };
        let living = living
            .iter()
            .map(|node| self.folder_of(&origin(node)))
            .collect::<Result<Vec<_>>>()?;
        if self.destination.is_store() {
            return in_store::clear(self, &living.into_iter().collect());
        }
        if !self
            .destination
            .join(PRIVATE_FOLDER)
            .join(self.folder.as_path())
            .is_folder()
        {
            return Ok(false);
        }
        Committer::open(&self.destination.address)?.clear_stage(&self.folder, &living)
    }

    /// Finishes the commits that a kill or an outage has cut off. Only a store can have any.
    pub fn finish_interrupted(&self) -> Result<()> {
        if self.destination.is_store() {
            in_store::finish_interrupted(self)
        } else {
            Ok(())
        }
    }
}

impl Pass<'_> {
    /// Brings `files` to the stage. Any that the source no longer has in that version is left out of the result.
    pub fn stage(&self, stage: &Stage, files: &[&Entry]) -> Result<(Vec<StagedFile>, Summary)> {
        let origin = self.source.origin();
        let folder = stage.folder_of(&origin)?;
        let destination = &self
            .destination
            .join(PRIVATE_FOLDER)
            .join(folder.as_path())
            .unfollowed();
        let ledger = &Ledger::default();
        let options = &Options {
            purpose: Purpose::Copy,
            links: Links::Keep,
            delete: false,
            fsync: false,
            peers: None,
            ..self.options.clone()
        };
        let paths = files.iter().map(|file| file.path.clone()).collect();
        let scope = &Scope {
            paths: Some(paths),
            takes_unfinished: true,
            earlier: Some(Earlier {
                location: self.destination.clone(),
                ledger: self.ledger.clone(),
            }),
            ..Scope::default()
        };
        let copied = Pass {
            destination,
            ledger,
            options,
            scope,
            ..*self
        }
        .run()?;

        let arrived: Vec<_> = ledger.update(|book| {
            let record_of = |file: &Entry| {
                book.records(&file.path)
                    .first()
                    .copied()
                    .filter(|it| it.version.stamp == file.stamp())
            };
            files
                .iter()
                .filter_map(|&file| Some((file, record_of(file)?)))
                .collect()
        })?;
        let sizes: Vec<_> = arrived
            .iter()
            .map(|(file, _)| (file.path.clone(), file.size()))
            .collect();
        // A store cannot hash. The source does, and its word holds if the file has not changed by then.
        let holder = if destination.is_store() {
            self.source
        } else {
            destination
        };
        let hashes = holder.hash_files(&sizes, self.cancel)?;
        let now = destination
            .is_store()
            .then(|| self.source.scan(scope.paths.as_deref(), &options.excludes))
            .transpose()?;
        let is_unchanged = |file: &Entry| {
            now.as_ref().is_none_or(|now| {
                now.get(&file.path)
                    .is_some_and(|now| now.stamp() == file.stamp())
            })
        };
        let mut staged = Vec::new();
        for ((file, record), hash) in arrived.into_iter().zip(hashes) {
            if hash.is_some() == file.is_file() && is_unchanged(file) {
                let staged_at = folder.join(file.path.as_bytes())?;
                staged.push(StagedFile {
                    entry: file.clone(),
                    hash,
                    origin: origin.clone(),
                    record,
                    staged_at,
                });
            }
        }
        let Summary {
            data_bytes,
            wire_bytes,
            routes,
            incarnation,
            ..
        } = copied;
        Ok((
            staged,
            Summary {
                data_bytes,
                wire_bytes,
                routes,
                incarnation,
                ..Summary::default()
            },
        ))
    }
}

fn short_hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..16].to_owned()
}
