//! The path that a request names: where it leads, and how its failures are told.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use http::StatusCode;
use nodeferry_base::Error;
use nodeferry_sync::{Folder, Kind, RelativePath, Room, Space};

use crate::api::{Caller, Problem, Reply, problem};
use crate::tenant::Tenant;

/// What Linux allows. Checked early, so that a refusal makes none of the folders above it.
const LONGEST_NAME: usize = 255;

pub(super) struct Target {
    /// The tenant's folder or the share's. A held folder is reached from here, through no link.
    root: PathBuf,
    /// None for the root.
    pub(super) path: Option<RelativePath>,
    /// The bytes of a path that lead to the held folder, which the caller does not see.
    pub(super) hidden: usize,
    given: String,
    tenant: Arc<Tenant>,
}

impl Target {
    pub(super) fn new(caller: &Caller, given: &str) -> Reply<Self> {
        let refusal = |flaw: &str| {
            Problem::usage(format!(
                "{flaw}. Write names joined by /, from the top of your folder"
            ))
        };
        let parse = |text: &str| match text {
            "" => Ok(None),
            _ => RelativePath::new(text)
                .map(Some)
                .map_err(|error| refusal(&error.to_string())),
        };
        parse(given)?;
        // A query's stray bytes all decode to this, so two names would become one.
        if given.contains(char::REPLACEMENT_CHARACTER) {
            return Err(refusal("the path is not UTF-8"));
        } else if given.split('/').any(|name| name.len() > LONGEST_NAME) {
            return Err(refusal(&format!(
                "a name in the path is longer than {LONGEST_NAME} bytes"
            )));
        }
        let tenant = caller.tenant()?;
        let held = caller.held_folder();
        let parts: Vec<&str> = held
            .into_iter()
            .chain([given])
            .filter(|part| !part.is_empty())
            .collect();
        Ok(Self {
            root: caller
                .shared_folder()
                .unwrap_or(tenant.rights().folder())
                .to_owned(),
            path: parse(&parts.join("/"))?,
            hidden: held.map_or(0, |held| held.len() + 1),
            given: given.to_owned(),
            tenant: Arc::clone(tenant),
        })
    }

    /// For what cannot be done to the caller's folder itself.
    pub(super) fn below_top(&self) -> Reply<RelativePath> {
        let path = self.path.clone().filter(|_| !self.given.is_empty());
        path.ok_or_else(|| Problem::usage("the path is empty. Name something inside your folder"))
    }

    /// Runs `work` where it may block. `verb` says what failed, if it does.
    pub(super) async fn act<T: Send + 'static>(
        &self,
        verb: &str,
        work: impl FnOnce(&Folder) -> io::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let root = self.root.clone();
        let done = blocking(move || Folder::open(&root).map(|folder| work(&folder))).await?;
        done.map_err(Error::from)?
            .map_err(|error| self.problem(verb, &error))
    }

    /// Sets aside disk, for as long as the result is kept.
    pub(super) async fn book(&self, bytes: u64) -> Reply<Option<Room>> {
        let Some(mut room) = self.tenant.quota().room().filter(|_| bytes > 0) else {
            return Ok(None);
        };
        Ok(Some(
            blocking(move || room.add(bytes).map(|()| room))
                .await?
                .map_err(Error::from)?,
        ))
    }

    /// Books the names of the path that do not exist yet, or only those of the folders above it.
    pub(super) async fn book_entries(&self, verb: &str, only_above: bool) -> Reply<Option<Room>> {
        let Some(path) = self.path.clone() else {
            return Ok(None);
        };
        let count = move |folder: &Folder| {
            let mut missing = 0;
            for step in path.ancestors().chain((!only_above).then(|| path.clone())) {
                match folder.look(Some(&step)) {
                    Err(error) if error.kind() == ErrorKind::NotFound => missing += 1,
                    Ok((kind, _)) if kind != Kind::Folder && step != path => {
                        return Err(ErrorKind::NotADirectory.into());
                    }
                    found => _ = found?,
                }
            }
            Ok(missing)
        };
        self.book(self.act(verb, count).await? * Space::ENTRY).await
    }

    pub(super) fn problem(&self, verb: &str, error: &io::Error) -> Problem {
        let shown = if self.given.is_empty() {
            "your folder".to_owned()
        } else {
            format!("{:?}", self.given)
        };
        let problem = |kind, why: &str| Problem::new(kind, format!("cannot {verb} {shown}: {why}"));
        let conflict = |why| problem(problem::Kind::Conflict, why);
        match error.kind() {
            ErrorKind::NotFound => problem(
                problem::Kind::NotFound,
                "it does not exist. /v1/entries lists what does",
            ),
            ErrorKind::NotADirectory => {
                conflict("a file or link stands where a folder is needed. No link is followed")
            }
            ErrorKind::IsADirectory => {
                conflict("a folder stands where a file is needed. Name a file")
            }
            ErrorKind::Unsupported => {
                conflict("it is a link, and no link is followed. Name a file")
            }
            ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists => {
                conflict("the folder that would go is not empty. Delete it with recursive=true")
            }
            ErrorKind::InvalidInput => {
                problem(problem::Kind::Usage, "a folder cannot go inside itself")
            }
            ErrorKind::InvalidFilename => {
                problem(problem::Kind::Usage, "a path would be too long or too deep")
            }
            ErrorKind::PermissionDenied => problem(
                problem::Kind::Denied,
                "its mode or its folder's forbids that",
            ),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => problem(
                problem::Kind::Failure,
                "the disk is full. Delete some files, or tell the operator",
            )
            .with_status(StatusCode::INSUFFICIENT_STORAGE),
            _ => problem(problem::Kind::Failure, &error.to_string()),
        }
    }
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Reply<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(Problem::internal)
}
