//! The caller's folder: the tenant's, the part that a token is held to, or a share.

mod download;
mod entries;
mod target;
mod upload;

use axum::Json;
use axum::extract::Query;
use http::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;

use self::target::Target;
use super::route::BYTES;
use super::{Caller, Reply, Route};
use crate::token::Role;

pub(crate) fn routes() -> Vec<Route> {
    let routes = [
        Route::get("/v1/files", Role::Read, download::send)
            .about(
                "getFile",
                "Read a file, or the one `Range` of it that is asked for",
            )
            .header("Range", "One range of bytes, as in `bytes=100-`.")
            .header(
                "If-Range",
                "The `ETag` of an earlier reply. If the file has changed, all of it is sent.",
            )
            .or_status(StatusCode::PARTIAL_CONTENT)
            .query::<At>()
            .gives(BYTES),
        Route::put("/v1/files", Role::Write, upload::receive)
            .about(
                "putFile",
                "Write a file all at once, and make the folders above it",
            )
            .query::<At>()
            .takes(BYTES)
            .status(StatusCode::NO_CONTENT),
        Route::delete("/v1/files", Role::Write, remove)
            .about("deleteFile", "Delete a file, a link or a folder")
            .query::<Removal>()
            .status(StatusCode::NO_CONTENT),
        Route::get("/v1/entries", Role::Read, entries::list)
            .about(
                "listEntries",
                "List a folder in path order, or look at one entry",
            )
            .query::<entries::Choice>()
            .reply::<Vec<entries::Entry>>(),
        Route::put("/v1/folders", Role::Write, make_folder)
            .about(
                "putFolder",
                "Make a folder and those above it, unless it exists",
            )
            .query::<At>()
            .status(StatusCode::NO_CONTENT),
        Route::post("/v1/moves", Role::Write, rename)
            .about(
                "moveEntry",
                "Rename an entry, and make the folders above its new path",
            )
            .body::<Move>()
            .status(StatusCode::NO_CONTENT),
    ];
    routes.map(Route::confines_to_folder).into()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct At {
    /// Names joined by `/`, from the top of the caller's folder.
    path: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Removal {
    /// Names joined by `/`, from the top of the caller's folder.
    path: String,
    /// Also all that is in a folder, which must otherwise be empty.
    #[serde(default)]
    recursive: bool,
}

async fn remove(caller: Caller, Query(removal): Query<Removal>) -> Reply<StatusCode> {
    let target = Target::new(&caller, &removal.path)?;
    let path = target.below_top()?;
    target
        .act("delete", move |folder| {
            folder.remove(&path, removal.recursive)
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn make_folder(caller: Caller, Query(at): Query<At>) -> Reply<StatusCode> {
    let target = Target::new(&caller, &at.path)?;
    let _room = target.book_entries("make", false).await?;
    let path = target.path.clone();
    target
        .act("make", move |folder| {
            path.map_or(Ok(()), |path| folder.make(&path))
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Move {
    from: String,
    /// A file or an empty folder that is there is replaced by one of its kind.
    to: String,
}

async fn rename(caller: Caller, Json(Move { from, to }): Json<Move>) -> Reply<StatusCode> {
    caller.note(format!("{from} → {to}"));
    let source = Target::new(&caller, &from)?;
    let destination = Target::new(&caller, &to)?;
    let from = source.below_top()?;
    let to = destination.below_top()?;
    let _room = destination.book_entries("move anything to", true).await?;
    source
        .act("move", move |folder| folder.rename(&from, &to))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
