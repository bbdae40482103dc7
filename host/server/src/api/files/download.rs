//! Sending a file, or one range of it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use axum::body::Body;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use futures::{Stream, TryStreamExt, stream};
use http::header::{
    ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG, IF_RANGE, RANGE,
};
use http::{HeaderMap, StatusCode};
use nodeferry_sync::Kind;

use super::At;
use super::target::Target;
use crate::api::route::BYTES;
use crate::api::{Caller, Problem, Reply};

const PIECE: u64 = 512 << 10;

pub(super) async fn send(
    caller: Caller,
    Query(at): Query<At>,
    headers: HeaderMap,
) -> Reply<Response> {
    let target = Target::new(&caller, &at.path)?;
    let path = target.below_top()?;
    let transfer = caller.tenant()?.quota().transfer("download")?;
    let opened = target.act("read", move |folder| match folder.read(&path)? {
        Some(opened) => Ok(opened),
        None => Err(io::Error::from(match folder.look(Some(&path))?.0 {
            Kind::Folder => ErrorKind::IsADirectory,
            Kind::Link(_) => ErrorKind::Unsupported,
            Kind::File => ErrorKind::NotFound,
        })),
    });
    let (file, status) = opened.await?;

    let size = status.size;
    let version = format!("\"{:016x}\"", status.stamp().0);
    let is_current = headers.get(IF_RANGE).is_none_or(|known| *known == version);
    let part = headers
        .get(RANGE)
        .filter(|_| is_current)
        .and_then(|asked| range(asked.to_str().ok()?, size));
    if part.as_ref().is_some_and(Range::is_empty) {
        let problem = Problem::usage(format!(
            "the range holds none of the file's {size} bytes. Ask for another"
        ));
        let problem = problem.with_status(StatusCode::RANGE_NOT_SATISFIABLE);
        return Ok(([(CONTENT_RANGE, format!("bytes */{size}"))], problem).into_response());
    }
    let placed = part.as_ref().map(|part| {
        [(
            CONTENT_RANGE,
            format!("bytes {}-{}/{size}", part.start, part.end - 1),
        )]
    });
    let status = if part.is_some() {
        StatusCode::PARTIAL_CONTENT
    } else {
        StatusCode::OK
    };
    let part = part.unwrap_or(0..size);
    let about = [
        (ETAG, version),
        (CONTENT_LENGTH, (part.end - part.start).to_string()),
    ];
    let body = Body::from_stream(
        pieces(file, part).inspect_ok(move |piece| transfer.count(piece.len() as u64)),
    );
    Ok((
        status,
        [(CONTENT_TYPE, BYTES), (ACCEPT_RANGES, "bytes")],
        about,
        placed,
        body,
    )
        .into_response())
}

/// A file that has shrunk meanwhile breaks the reply off.
fn pieces(file: File, part: Range<u64>) -> impl Stream<Item = io::Result<Vec<u8>>> + Send {
    stream::try_unfold((file, part), |(file, Range { start, end })| async move {
        if start == end {
            return Ok(None);
        }
        let length = PIECE.min(end - start);
        let read = move || {
            let mut piece = vec![0; length as usize];
            file.read_exact_at(&mut piece, start)
                .map(|()| Some((piece, (file, start + length..end))))
        };
        tokio::task::spawn_blocking(read).await?
    })
}

/// The bytes of a file that a `Range` header asks for. None if it is to be ignored, as HTTP has it for
/// one that is malformed, and allows for several.
fn range(header: &str, size: u64) -> Option<Range<u64>> {
    Some(
        match header.strip_prefix("bytes=")?.trim().split_once('-')? {
            ("", tail) => size.saturating_sub(tail.parse().ok()?)..size,
            (first, "") => first.parse().ok()?..size,
            (first, last) => {
                let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
                (first <= last).then(|| first..last.saturating_add(1).min(size))?
            }
        },
    )
}
