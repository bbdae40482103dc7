//! Receiving a file, which no reader sees until it is whole and on the disk.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Query;
use futures::StreamExt;
use futures::stream::Fuse;
use http::StatusCode;
use nodeferry_sync::{Draft, Kind};
use tokio::time::timeout;

use super::At;
use super::target::{Target, blocking};
use crate::api::{Caller, Problem, Reply, problem};
use crate::quota::Transfer;

/// What is gathered for one write.
const PIECE: usize = 1 << 20;
/// A client that vanished without a word must not keep its transfer and its disk for ever.
const SILENCE: Duration = Duration::from_secs(120);

pub(super) async fn receive(caller: Caller, Query(at): Query<At>, body: Body) -> Reply<StatusCode> {
    let target = Target::new(&caller, &at.path)?;
    let path = target.below_top()?;
    let transfer = caller.tenant()?.quota().transfer("upload")?;
    let _room = (
        target.book_entries("write", false).await?,
        target.book(body.size_hint().exact().unwrap_or(0)).await?,
    );
    let place = path.clone();
    let draft = target.act("write", move |folder| match folder.look(Some(&place)) {
        Ok((Kind::Folder, _)) => Err(ErrorKind::IsADirectory.into()),
        _ => folder.draft(),
    });
    let draft = Arc::new(draft.await?);
    let filled = fill(&caller, &target, &draft, &transfer, body).await;
    // Dropping a draft blocks too.
    let done = blocking(move || filled.map(|()| draft.publish(&path))).await??;
    done.map_err(|error| target.problem("write", &error))?;
    Ok(StatusCode::NO_CONTENT)
}

async fn fill(
    caller: &Caller,
    target: &Target,
    draft: &Arc<Draft>,
    transfer: &Transfer,
    body: Body,
) -> Reply<()> {
    let is_booked = body.size_hint().exact().is_some();
    let mut body = body.into_data_stream().fuse();
    let mut ended = std::pin::pin!(caller.ended());
    loop {
        let piece = tokio::select! {
            piece = next_piece(&mut body) => piece?,
            () = &mut ended => {
                let message = "the token ended or the server is stopping, so nothing was written. Send it again";
                return Err(Problem::new(problem::Kind::Unavailable, message));
            }
        };
        if piece.is_empty() {
            return caller.confirm().await;
        }
        let _room = target
            .book(if is_booked { 0 } else { piece.len() as u64 })
            .await?;
        transfer.count(piece.len() as u64);
        let draft = Arc::clone(draft);
        blocking(move || draft.append(&piece))
            .await?
            .map_err(|error| target.problem("write", &error))?;
    }
}

/// Empty at the body's end.
async fn next_piece(body: &mut Fuse<BodyDataStream>) -> Reply<Vec<u8>> {
    let cut_short = |how| {
        Problem::usage(format!(
            "the file {how}, so nothing was written. Send it again"
        ))
    };
    let mut piece = Vec::new();
    while piece.len() < PIECE {
        match timeout(SILENCE, body.next()).await {
            Ok(None) => break,
            Ok(Some(Ok(bytes))) => piece.extend_from_slice(&bytes),
            Ok(Some(Err(_))) => return Err(cut_short("was cut short")),
            Err(_) => {
                return Err(cut_short("stopped arriving").with_status(StatusCode::REQUEST_TIMEOUT));
            }
        }
    }
    Ok(piece)
}
