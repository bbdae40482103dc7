//! What one connection may hold of the server, and for how long.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep};
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

/// For a peer to take any more of a reply.
const WRITE_PATIENCE: Duration = Duration::from_secs(120);
/// What every connection has a buffer for anyway.
const USUAL_HEAD: usize = 8 << 10;
/// Longer heads that may be on their way at once. Nobody has shown a token yet to be charged for them.
const MOST_LONG_HEADS: usize = 128;
/// The connections that are sending one, oldest first.
static LONG_HEADS: Mutex<VecDeque<CancellationToken>> = Mutex::new(VecDeque::new());

/// A place among [`LONG_HEADS`]. When none is free the oldest head is cut off, since refusing the newest
/// would let a few idle connections keep every long head out.
struct LongHead {
    cut_off: Pin<Box<WaitForCancellationFutureOwned>>,
    _on_drop: DropGuard,
}

impl LongHead {
    fn begin() -> Self {
        let mut heads = LONG_HEADS.lock();
        heads.retain(|head| !head.is_cancelled());
        if heads.len() >= MOST_LONG_HEADS
            && let Some(oldest) = heads.pop_front()
        {
            oldest.cancel();
        }
        let head = CancellationToken::new();
        heads.push_back(head.clone());
        Self {
            cut_off: Box::pin(head.clone().cancelled_owned()),
            _on_drop: head.drop_guard(),
        }
    }
}

/// A connection's share of the bound on them. A request keeps it for as long as it is at work, which
/// after an upgrade is longer than the listener knows of it.
#[derive(Clone)]
pub(crate) struct ConnectionSlot(Arc<Occupant>);

pub(super) struct Occupant {
    peer: Option<SocketAddr>,
    is_known: AtomicBool,
    is_upgraded: AtomicBool,
    /// Of a request that has not begun yet.
    head_bytes: AtomicUsize,
    _permit: OwnedSemaphorePermit,
}

impl ConnectionSlot {
    pub(super) fn new(peer: Option<SocketAddr>, _permit: OwnedSemaphorePermit) -> Self {
        let (is_known, is_upgraded, head_bytes) = Default::default();
        Self(Arc::new(Occupant {
            peer,
            is_known,
            is_upgraded,
            head_bytes,
            _permit,
        }))
    }

    /// None on a Unix socket.
    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        self.0.peer
    }

    /// Says that a good token came over the connection, which is then never closed in mid-request.
    pub(crate) fn vouch(&self) {
        self.0.is_known.store(true, Ordering::Relaxed);
    }

    /// Says that it is a tunnel from now on, whose user may pause it for as long as they like.
    pub(super) fn upgrade(&self) {
        self.0.is_upgraded.store(true, Ordering::Relaxed);
    }

    /// For a request whose head has come.
    pub(super) fn lend(&self) -> Self {
        self.0.head_bytes.store(0, Ordering::Relaxed);
        self.clone()
    }

    pub(super) fn holders(&self) -> Holders {
        Holders(Arc::downgrade(&self.0))
    }
}

/// Looks at a slot, and does not keep it.
#[derive(Clone)]
pub(super) struct Holders(Weak<Occupant>);

impl Holders {
    pub(super) fn are_known(&self) -> bool {
        self.0
            .upgrade()
            .is_some_and(|occupant| occupant.is_known.load(Ordering::Relaxed))
    }

    /// Whether a request has it, besides the connection.
    pub(super) fn are_at_work(&self) -> bool {
        self.0.strong_count() > 1
    }

    /// None once the connection has ended, or is no longer HTTP.
    fn of_http(&self) -> Option<Arc<Occupant>> {
        self.0
            .upgrade()
            .filter(|occupant| !occupant.is_upgraded.load(Ordering::Relaxed))
    }
}

/// A stream that fails if its peer stops reading, or is slower with a long head than too many others.
pub(super) struct Bounded<S> {
    stream: S,
    holders: Holders,
    patience: Duration,
    long_head: Option<LongHead>,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl<S: Unpin> Bounded<S> {
    pub(super) fn new(stream: S, holders: Holders) -> Self {
        Self {
            stream,
            holders,
            patience: WRITE_PATIENCE,
            long_head: None,
            stalled: None,
        }
    }

    fn writing<T>(
        &mut self,
        context: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let written = write(Pin::new(&mut self.stream), context);
        if written.is_ready() || self.holders.of_http().is_none() {
            self.stalled = None;
            return written;
        }
        let patience = self.patience;
        ready!(
            self.stalled
                .get_or_insert_with(|| Box::pin(sleep(patience)))
                .as_mut()
                .poll(context)
        );
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Bounded<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let awaiting_head = if self.holders.are_at_work() {
            None
        } else {
            self.holders.of_http()
        };
        let so_far = awaiting_head
            .as_ref()
            .map_or(0, |occupant| occupant.head_bytes.load(Ordering::Relaxed));
        if so_far < USUAL_HEAD {
            self.long_head = None;
        } else if self
            .long_head
            .get_or_insert_with(LongHead::begin)
            .cut_off
            .as_mut()
            .poll(context)
            .is_ready()
        {
            return Poll::Ready(Err(io::Error::other(
                "too many long heads are on their way",
            )));
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        if let Some(occupant) = awaiting_head {
            occupant
                .head_bytes
                .fetch_add(buffer.filled().len() - before, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Bounded<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writing(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writing(context, |stream, context| {
            stream.poll_write_vectored(context, pieces)
        })
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writing(context, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writing(context, AsyncWrite::poll_shutdown)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::sync::Semaphore;

    use super::*;

    fn slot() -> ConnectionSlot {
        ConnectionSlot::new(
            None,
            Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap(),
        )
    }

    #[tokio::test]
    async fn peer_may_not_stop_reading_unless_it_has_a_tunnel() {
        let slot = slot();
        let (ours, mut theirs) = duplex(1);
        let patience = Duration::from_millis(10);
        let mut stream = Bounded {
            patience,
            ..Bounded::new(ours, slot.holders())
        };
        assert_eq!(
            stream.write_all(b"xy").await.unwrap_err().kind(),
            io::ErrorKind::TimedOut
        );
        theirs.read_u8().await.unwrap();
        stream.write_all(b"y").await.unwrap();
        assert!(stream.stalled.is_none());

        slot.upgrade();
        assert!(
            tokio::time::timeout(patience * 9, stream.write_all(b"x"))
                .await
                .is_err()
        );
    }
}
