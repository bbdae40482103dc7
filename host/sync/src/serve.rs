//! The agent's side: answers whatever the host asks, on a thread for each channel.

use std::io::{BufReader, Read, Write};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::disk::address::Address;
use crate::disk::endpoint::{DiskEndpoint, Sessions};
use crate::disk::watch::LocalWatcher;
use crate::endpoint::node::receive_files;
use crate::endpoint::{Endpoint, Selection};
use crate::wire::direct::{Listener, Offer};
use crate::wire::greeting;
use crate::wire::message::{ChannelKind, Operation};
use crate::wire::mux::{Mux, Role};
use crate::{Cancel, Channel, Entry, Error, Excludes, Result, Subtrees};

/// How long the channels' threads get to tidy up once the connection has ended.
const GRACE: Duration = Duration::from_secs(10);

/// Serves one host until it goes away or falls silent.
pub fn serve(
    reader: impl Read + Send + 'static,
    mut writer: impl Write + Send + 'static,
    on_command: fn(Channel),
) -> Result<()> {
    let mut reader = BufReader::new(reader);
    greeting::send(&mut writer)?;
    greeting::expect(&mut reader)?;
    let mux = Mux::start(Role::Agent, reader, writer).map_err(Error::lost)?;
    let (alive, all_ended) = mpsc::channel();
    let server = Server {
        sessions: Sessions::default(),
        on_command,
        _alive: alive,
    };
    while let Ok(stream) = mux.accept() {
        let server = server.clone();
        // If no thread can be made, the channel closes and the host reports that.
        let _ = thread::Builder::new()
            .name("channel".into())
            .spawn(move || server.serve(Channel::new(Arc::new(stream))));
    }
    drop(server);
    let _ = all_ended.recv_timeout(GRACE);
    Ok(())
}

#[derive(Clone)]
struct Server {
    sessions: Sessions,
    on_command: fn(Channel),
    _alive: mpsc::Sender<()>,
}

impl Server {
    /// An error here means that the channel has closed, so there is nobody to tell.
    fn serve(&self, mut channel: Channel) {
        let _ = match channel.receive() {
            Ok(ChannelKind::Command) => return (self.on_command)(channel),
            Ok(ChannelKind::Location(address)) => self.operate(address, channel),
            Ok(ChannelKind::Listen(offer)) => self.listen(offer, channel),
            Ok(ChannelKind::Watch { address, excludes }) => watch(address, excludes, channel),
            Err(error) => Err(error),
        };
    }

    fn listen(&self, offer: Offer, mut channel: Channel) -> Result<()> {
        let server = self.clone();
        // The direct route carries files, and nothing else.
        let serve = move |mut channel: Channel| {
            if let Ok(ChannelKind::Location(address)) = channel.receive() {
                let _ = server.operate(address, channel);
            }
        };
        let (_listener, acceptance) = Listener::start(offer, serve).map_err(Error::lost)?;
        channel.say(&Ok::<_, Error>(acceptance))?;
        channel.receive::<bool>().map(drop)
    }

    fn operate(&self, address: Address, mut channel: Channel) -> Result<()> {
        let mut local = DiskEndpoint::new(address, self.sessions.clone());
        loop {
            match channel.receive()? {
                Operation::Scan { paths, excludes } => {
                    let paths = paths.map(Subtrees::from_iter);
                    let survey = Excludes::new(excludes).and_then(|excludes| {
                        let selection = Selection {
                            paths: paths.as_ref(),
                            excludes: &excludes,
                            expected: None,
                        };
                        local.scan(selection, &mut |entries| channel.send(&Some(entries)))
                    });
                    channel.send(&None::<Vec<Entry>>)?;
                    channel.say(&survey)
                }
                Operation::Kind => channel.say(&local.kind()),
                Operation::Incarnation => channel.say(&local.incarnation()),
                Operation::Reachable(links) => channel.say(&local.reachable(&links)),
                Operation::MovedSince(began, folders) => {
                    channel.say(&local.moved_since(began, &folders))
                }
                Operation::Digests(algorithm, ranges) => {
                    channel.say(&local.digests(algorithm, &ranges))
                }
                Operation::Writers(files) => channel.say(&local.writers(&files)),
                Operation::Excerpt(path, range) => channel.say(&local.excerpt(&path, range)),
                Operation::Read { single, files } => {
                    local.read(single, files, &mut |piece| channel.send(&piece))?;
                    channel.flush()
                }
                Operation::Marker {
                    folder,
                    token,
                    action,
                } => channel.say(&local.marker(folder.as_ref(), token, action)),
                Operation::Begin { session, manner } => channel.say(&local.begin(session, manner)),
                Operation::Apply(steps) => channel.say(&local.apply(&steps)),
                Operation::Signatures(wanted) => channel.say(&local.signatures(&wanted)),
                Operation::Write(targets) => {
                    let count = targets.len();
                    let outcomes = local.write(targets, &mut |sink| {
                        receive_files(&mut channel, count, sink)
                    });
                    channel.say(&outcomes)?;
                    // After a failure more pieces are on their way. Closing stops their sender.
                    outcomes.map(drop)
                }
                Operation::Finish(finish) => channel.say(&local.finish(&finish)),
            }?;
        }
    }
}

fn watch(address: Address, excludes: Vec<String>, channel: Channel) -> Result<()> {
    let cancel = Cancel::new();
    channel.close_on(&cancel);
    let (mut sender, mut receiver) = channel.split();
    let mut watcher = LocalWatcher::new(address, Excludes::new(excludes)?, cancel.clone())?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let _closed = receiver.receive::<bool>();
            cancel.cancel();
        });
        while let Ok(touched) = watcher.next()
            && sender.send(&touched).and_then(|()| sender.flush()).is_ok()
        {}
        cancel.cancel();
    });
    Ok(())
}
