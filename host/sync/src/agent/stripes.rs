//! More execs to a far node, for a large transfer.

use std::io::{BufReader, Read, Write};
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::Mutex;

use super::Agent;
use crate::threads::{Slot, Slots};
use crate::wire::mux::Mux;
use crate::wire::stripes::Invitation;
use crate::{Channel, ChannelKind, Error, Result};

/// With the first connection, these fill a gigabit link across a continent.
const STRIPES: usize = 3;
/// Of all nodes together. Several nodes fill the driver's link without any.
static OF_PROCESS: Slots = Slots::new(4 * STRIPES);

/// The output and the input of another agent on the same node.
pub type Connection = (Box<dyn Read + Send>, Box<dyn Write + Send>);

/// Starts another agent on the node, or gives up. It blocks.
type Starter = dyn Fn() -> Option<Connection> + Send + Sync;

#[derive(Default)]
pub(super) struct Stripes {
    /// None once it has been used.
    starter: Mutex<Option<Box<Starter>>>,
    slots: Mutex<Vec<Slot<'static>>>,
}

impl Agent {
    /// Says how to get more connections, should the node turn out to be far away.
    #[must_use]
    pub fn with_stripes(
        self,
        start: impl Fn() -> Option<Connection> + Send + Sync + 'static,
    ) -> Self {
        *self.ways.stripes.starter.lock() = Some(Box::new(start));
        self
    }

    /// Adds connections in the background, if the node is far and it has not been done. A failure only costs speed.
    pub(crate) fn stripe(&self) {
        let Stripes { starter, slots } = &self.ways.stripes;
        let Some(start) = starter.lock().take_if(|_| self.is_far()) else {
            return;
        };
        let mut slots = slots.lock();
        slots.extend(std::iter::from_fn(|| OF_PROCESS.try_take()).take(STRIPES));
        let count = slots.len();
        let invited = Invitation::new()
            .map_err(Error::lost)
            .and_then(|invitation| Ok((invitation, self.open(ChannelKind::Stripes(invitation))?)));
        if let Ok((invitation, listening)) = invited {
            // Weak, since a start that hangs must not keep the connection open.
            let mux = Arc::downgrade(&self.mux);
            let add = move || add_all(&mux, invitation, listening, &*start, count);
            let _ = thread::Builder::new().name("stripes".into()).spawn(add);
        }
    }
}

fn add_all(
    mux: &Weak<Mux>,
    invitation: Invitation,
    mut listening: Channel,
    start: &Starter,
    count: usize,
) -> Result<()> {
    listening.flush()?;
    listening.answer::<()>()?;
    let add = || {
        let (reader, mut writer) = start()?;
        let mut reader = BufReader::new(reader);
        invitation.present(&mut reader, &mut writer).ok()?;
        mux.upgrade()?.add_stripe(reader, writer).ok()
    };
    thread::scope(|scope| (0..count).for_each(|_| _ = scope.spawn(add)));
    Ok(())
}
