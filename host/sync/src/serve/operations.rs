//! Answers the operations of one channel on one location.

use super::peers::{Tee, Upstream};
use super::signed::Stores;
use crate::disk::endpoint::DiskEndpoint;
use crate::endpoint::node::receive_files;
use crate::endpoint::{Endpoint, Selection};
use crate::wire::message::Operation;
use crate::{Channel, Entry, Error, Excludes, Order, Piece, Result, Subtrees, Target};

struct Operator<'a> {
    local: DiskEndpoint,
    stores: &'a Stores,
    channel: Channel,
    tee: Option<Tee>,
    upstream: Option<Upstream>,
}

/// Returns when the channel has closed.
pub(super) fn serve(local: DiskEndpoint, stores: &Stores, channel: Channel) -> Result<()> {
    let mut operator = Operator {
        local,
        stores,
        channel,
        tee: None,
        upstream: None,
    };
    loop {
        let operation = operator.channel.receive()?;
        operator.answer(operation)?;
    }
}

impl Operator<'_> {
    fn answer(&mut self, operation: Operation) -> Result<()> {
        let Self {
            local,
            stores,
            channel,
            ..
        } = self;
        match operation {
            Operation::Scan { paths, excludes } => {
                let paths = paths.map(Subtrees::from_iter);
                let survey = Excludes::of(excludes).and_then(|excludes| {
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
            Operation::Read { single, files } => self.read(single, files),
            Operation::Marker {
                folder,
                token,
                action,
            } => channel.say(&local.marker(folder.as_ref(), token, action)),
            Operation::Begin { session, manner } => channel.say(&local.begin(session, manner)),
            Operation::Apply(steps) => channel.say(&local.apply(&steps)),
            Operation::Signatures(wanted) => channel.say(&local.signatures(&wanted)),
            Operation::Write(targets) => self.write(targets),
            Operation::Finish(finish) => channel.say(&local.finish(&finish)),
            Operation::Describe(order) => channel.say(&local.describe(&order)),
            Operation::Upload {
                path,
                range,
                request,
            } => channel.say(
                &local
                    .open(&path)
                    .and_then(|file| stores.upload(file, range, &request)),
            ),
            Operation::Fetch {
                target,
                order,
                header,
                request,
            } => {
                let mut digest = Default::default();
                let outcomes = local.write(vec![target], &mut |sink| {
                    stores.download(&order, header, &request, &mut |piece| {
                        match piece {
                            Piece::Data(data) => channel.say(&Some(data.len() as u64))?,
                            Piece::End { digest: whole, .. } => digest = whole,
                            _ => {}
                        }
                        sink(piece)
                    })
                });
                let outcome = outcomes.and_then(|mut all| {
                    all.pop()
                        .ok_or_else(|| Error::protocol("the file did not end"))
                });
                channel.send(&None::<u64>)?;
                channel.say(&outcome.map(|outcome| (outcome, digest)))
            }
            Operation::Tee(offer) => {
                let started = Tee::start(offer).map_err(Error::unreachable);
                channel.say(&started.map(|(tee, acceptance)| {
                    self.tee = Some(tee);
                    acceptance
                }))
            }
            Operation::Draw(ticket) => channel
                .say(&Upstream::connect(ticket).map(|upstream| self.upstream = Some(upstream))),
        }
    }

    fn read(&mut self, single: bool, files: Vec<Order>) -> Result<()> {
        let tee = self.tee.take().filter(Tee::has_peer);
        self.local
            .read(single, files, &mut |piece| match (&tee, &piece) {
                (Some(tee), Piece::Data(data)) => self
                    .channel
                    .send_piece(&piece.outline())
                    .map(|()| tee.push(data)),
                _ => self.channel.send_piece(&piece),
            })?;
        self.channel.flush()?;
        tee.into_iter().for_each(Tee::finish);
        Ok(())
    }

    fn write(&mut self, targets: Vec<Target>) -> Result<()> {
        let count = targets.len();
        let tee = self.tee.take().filter(Tee::has_peer);
        let mut upstream = self.upstream.take();
        let outcomes = self.local.write(targets, &mut |sink| {
            receive_files(&mut self.channel, count, &mut |piece| {
                let piece = match (piece, &mut upstream) {
                    (Piece::Passed { length, digest }, Some(upstream)) => {
                        Piece::Data(upstream.next(length, digest)?)
                    }
                    (piece, _) => piece,
                };
                if let (Some(tee), Piece::Data(data)) = (&tee, &piece) {
                    tee.push(data);
                }
                sink(piece)
            })
        });
        drop(upstream);
        // After a failure the peer is cut off, or it would wait for the rest.
        tee.filter(|_| outcomes.is_ok())
            .into_iter()
            .for_each(Tee::finish);
        self.channel.say(&outcomes)?;
        // After a failure more pieces are on their way. Closing stops their sender.
        outcomes.map(drop)
    }
}
