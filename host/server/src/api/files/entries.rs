//! Listing a folder. The reply is sent as it is found, so a large tree takes little memory.

use std::io;
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::body::Body;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use nodeferry_jobs::Time;
use nodeferry_sync::{Kind, RelativePath, Status, Walk};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::target::Target;
use crate::api::route::JSON;
use crate::api::{Caller, Reply};

const BATCH: usize = 1000;
/// The end of the year 9999, and of RFC 3339. A node can give its files any time.
const LAST_MILLISECOND: u64 = 253_402_300_799_999;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Choice {
    /// Names joined by `/`, from the top of the caller's folder. Without it, the top.
    path: String,
    /// `0` for the entry itself, `1` (the default) for what is in a folder, `all` for all that is below it.
    depth: Depth,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[schemars(inline)]
enum Depth {
    #[serde(rename = "0")]
    Itself,
    #[default]
    #[serde(rename = "1")]
    Inside,
    #[serde(rename = "all")]
    Below,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "FileEntry")]
pub(super) struct Entry {
    /// From the top of the caller's folder. A byte that is not UTF-8 shows as U+FFFD.
    path: String,
    #[schemars(extend("enum" = ["file", "folder", "link"]))]
    kind: &'static str,
    /// In bytes. Zero for all but a file.
    size: u64,
    modified: Time,
}

impl Entry {
    fn new(path: Option<&RelativePath>, hidden: usize, kind: &Kind, status: &Status) -> Self {
        let path = path
            .and_then(|path| path.as_bytes().get(hidden..))
            .unwrap_or_default();
        let (kind, size) = match kind {
            Kind::File => ("file", status.size),
            Kind::Folder => ("folder", 0),
            Kind::Link(_) => ("link", 0),
        };
        let modified =
            UNIX_EPOCH + Duration::from_millis(status.modified.as_millis().min(LAST_MILLISECOND));
        Self {
            path: String::from_utf8_lossy(path).into_owned(),
            kind,
            size,
            modified: Time(modified),
        }
    }
}

pub(super) async fn list(
    caller: Caller,
    Query(Choice { path, depth }): Query<Choice>,
) -> Reply<Response> {
    let target = Target::new(&caller, &path)?;
    let path = target.path.clone();
    let hidden = target.hidden;
    if depth == Depth::Itself {
        let (kind, status) = target
            .act("find", move |folder| folder.look(path.as_ref()))
            .await?;
        return Ok(
            Json([Entry::new(target.path.as_ref(), hidden, &kind, &status)]).into_response(),
        );
    }
    let walk = target.act("list", move |folder| {
        folder.look(path.as_ref())?;
        folder.walk(path.as_ref(), depth == Depth::Below)
    });
    // A failure midway breaks the reply off, so that a part is never taken for the whole.
    let items = stream::try_unfold((walk.await?, ""), move |(walk, separator)| async move {
        tokio::task::spawn_blocking(move || next_items(walk, separator, hidden)).await?
    });
    let text = |text: &str| stream::iter([Ok(Vec::from(text))]);
    Ok((
        [(CONTENT_TYPE, JSON)],
        Body::from_stream(text("[").chain(items).chain(text("]"))),
    )
        .into_response())
}

type Rest = (Walk, &'static str);

fn next_items(
    mut walk: Walk,
    mut separator: &'static str,
    hidden: usize,
) -> io::Result<Option<(Vec<u8>, Rest)>> {
    let mut text = Vec::new();
    for found in walk.by_ref().take(BATCH) {
        let (path, kind, status) = found?;
        text.extend(std::mem::replace(&mut separator, ",").bytes());
        serde_json::to_writer(&mut text, &Entry::new(Some(&path), hidden, &kind, &status))?;
    }
    Ok((!text.is_empty()).then_some((text, (walk, separator))))
}
