//! The host's handle on an agent that runs on a node.

use std::io::{BufReader, Read, Write};
use std::net::IpAddr;
use std::sync::Arc;

use crate::wire::greeting;
use crate::wire::mux::{Mux, Role};
use crate::{Channel, ChannelKind, Error, Result};

/// Clones share one connection. When the last is dropped it closes, and the agent exits.
#[derive(Clone)]
pub struct Agent {
    mux: Arc<Mux>,
    pub(crate) direct_addresses: Arc<[IpAddr]>,
}

impl Agent {
    /// Greets the agent whose output is `reader`, skipping whatever its shell printed first.
    ///
    /// The direct route dials `direct_addresses` and nothing else: the node has no say in them.
    pub fn connect(
        reader: impl Read + Send + 'static,
        mut writer: impl Write + Send + 'static,
        direct_addresses: Vec<IpAddr>,
    ) -> Result<Self> {
        let mut reader = BufReader::new(reader);
        greeting::expect(&mut reader)?;
        greeting::send(&mut writer)?;
        let mux = Mux::start(Role::Host, reader, writer).map_err(Error::lost)?;
        Ok(Self {
            mux: Arc::new(mux),
            direct_addresses: direct_addresses.into(),
        })
    }

    pub fn is_alive(&self) -> bool {
        self.mux.is_alive()
    }

    /// Opens a channel without waiting for the agent. The request goes out with the first flush.
    pub fn open(&self, request: ChannelKind) -> Result<Channel> {
        let mut channel = Channel::new(Arc::new(self.mux.open()));
        channel.send(&request)?;
        Ok(channel)
    }
}
