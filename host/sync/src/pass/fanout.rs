//! Brings together the passes that send one source to many nodes.
//!
//! Each pass keeps its own plan. Before each batch they meet, and those that want the very same bytes form a
//! [chain](super::chain). Each chain then meets again by itself, so none waits for nodes that have other work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::chain::{Link, chain};
use crate::{Cancel, Listing, Order, Result};

/// A meeting goes ahead without the rest once nobody has come for this long.
const PATIENCE: Duration = Duration::from_secs(2);
const CANCEL_POLL: Duration = Duration::from_millis(50);
/// Each node adds a little delay, and a chance of failure.
const LONGEST_CHAIN: usize = 32;

#[derive(Clone, Default)]
pub struct Fanout {
    first_meeting: Arc<Meeting>,
    /// None unless the passes share their first scan.
    listing: Option<Arc<Mutex<Option<Listing>>>>,
}

/// One pass's claim to a place. The others wait for it until its first transfer, or until its last clone is dropped.
#[derive(Clone)]
pub struct Seat(Arc<Mutex<Unused>>);

struct Unused {
    member: Option<Member>,
    listing: Option<Arc<Mutex<Option<Listing>>>>,
}

impl Fanout {
    /// For passes that all have the same scope and begin at about the same time, and so need only one scan of the source.
    pub fn of_one_copy() -> Self {
        Self {
            listing: Some(Arc::default()),
            ..Self::default()
        }
    }

    pub fn seat(&self) -> Seat {
        let member = Member(Mutex::new(Some(Expected::at(&self.first_meeting))));
        Seat(Arc::new(Mutex::new(Unused {
            member: Some(member),
            listing: self.listing.clone(),
        })))
    }
}

impl Seat {
    pub(super) fn take(&self) -> Option<Member> {
        self.0.lock().member.take()
    }

    /// Returns the shared listing, which the first to ask makes by `scan`. A seat gets it only once.
    pub(super) fn shared_listing(
        &self,
        scan: impl FnOnce() -> Result<Listing>,
    ) -> Result<Option<Listing>> {
        let Some(shared) = self.0.lock().listing.take() else {
            return Ok(None);
        };
        let mut listing = shared.lock();
        if listing.is_none() {
            *listing = Some(scan()?);
        }
        Ok(listing.clone())
    }
}

impl std::fmt::Debug for Seat {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Seat")
    }
}

/// A transfer that may be part of a chain. The default is always alone.
#[derive(Default)]
pub(super) struct Member(Mutex<Option<Expected>>);

impl Member {
    pub(super) fn has_company(&self) -> bool {
        self.0
            .lock()
            .as_ref()
            .is_some_and(|expected| expected.0.0.lock().has_had_several)
    }

    pub(super) fn leave(&self) {
        self.0.lock().take();
    }

    /// Waits for the others, and returns its place among those that want the same `files`.
    pub(super) fn meet(&self, files: &[Order], cancel: &Cancel) -> Result<Link> {
        let Some(expected) = self.0.lock().take() else {
            return Ok(Link::default());
        };
        let meeting = expected.0.clone();
        let mut wants = blake3::Hasher::new();
        let _ = postcard::to_io(files, &mut wants);
        let (tell, told) = mpsc::channel();
        meeting.0.lock().arrive(wants.finalize().into(), tell);
        drop(expected);
        loop {
            if let Ok((link, next)) = told.recv_timeout(CANCEL_POLL) {
                *self.0.lock() = Some(next);
                return Ok(link);
            }
            cancel.check()?;
            let mut attendance = meeting.0.lock();
            if attendance
                .last_arrival
                .is_some_and(|time| time.elapsed() > PATIENCE)
            {
                attendance.form_chains();
            }
        }
    }
}

#[derive(Default)]
struct Meeting(Mutex<Attendance>);

#[derive(Default)]
struct Attendance {
    expected: usize,
    has_had_several: bool,
    /// By the hash of what they want.
    present: BTreeMap<[u8; 32], Vec<Sender<(Link, Expected)>>>,
    last_arrival: Option<Instant>,
}

impl Attendance {
    fn arrive(&mut self, wants: [u8; 32], tell: Sender<(Link, Expected)>) {
        self.present.entry(wants).or_default().push(tell);
        self.last_arrival = Some(Instant::now());
    }

    fn form_chains(&mut self) {
        for members in std::mem::take(&mut self.present)
            .values()
            .flat_map(|all| all.chunks(LONGEST_CHAIN))
        {
            let next = Arc::default();
            let places: Vec<_> = chain(members.len())
                .into_iter()
                .map(|link| (link, Expected::at(&next)))
                .collect();
            members
                .iter()
                .zip(places)
                .for_each(|(member, place)| _ = member.send(place));
        }
    }
}

/// Keeps a meeting waiting.
struct Expected(Arc<Meeting>);

impl Expected {
    fn at(meeting: &Arc<Meeting>) -> Self {
        let mut attendance = meeting.0.lock();
        attendance.expected += 1;
        attendance.has_had_several |= attendance.expected > 1;
        Self(meeting.clone())
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        let mut attendance = self.0.0.lock();
        attendance.expected -= 1;
        if attendance.expected == 0 {
            attendance.form_chains();
        }
    }
}
