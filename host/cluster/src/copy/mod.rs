//! One-off `cp` and `sync`, between any two places.
//!
//! A copy is planned as legs, one for each node that `*` stands for. Legs run side by side, and each
//! succeeds or fails alone.

mod account;
mod attempt;
mod end;
mod folders;
mod leg;
mod side;
mod target;
mod upload;
mod wildcard;

use std::sync::Arc;

pub use account::{Account, PlannedChange, Totals};
use end::End;
pub use end::last_name;
use futures::{Stream, StreamExt, stream};
pub use leg::{Leg, Report};
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_sync::Fanout;
use nodeferry_sync::{Cancel, Location, Options, Scope};
use side::Side;
pub use upload::Upload;

use self::end::Access;
use crate::Host;
use crate::cluster::Fleet;
use crate::node::{NodeLink, SIDE_BY_SIDE};
use crate::place::{Nodes, Place};

#[derive(Clone)]
pub struct Transfer {
    pub source: Place,
    pub destination: Place,
    pub placement: Placement,
    /// The container to use on every pod, instead of its default one.
    pub container: Option<String>,
    pub options: Options,
    /// Finds what would change, and changes nothing.
    pub dry_run: bool,
}

/// What becomes of a folder whose destination is a folder already. A file always goes inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It goes inside under its own name, unless it was written `folder/.`: as `cp -a` does.
    Inside,
    /// The destination is made to hold what it holds: as `sync` does.
    Onto,
    /// Like `Inside`, but the destination is a folder even if it has yet to be made: as for one of several sources.
    Into,
}

/// What is the same for every leg.
#[derive(Clone)]
struct Settings {
    host: Arc<Host>,
    placement: Placement,
    options: Options,
    scope: Scope,
    dry_run: bool,
    /// Given if the legs all have the same source.
    fanout: Option<Fanout>,
}

impl Transfer {
    /// Whether [`Self::plan`] needs a cluster.
    pub fn names_nodes(&self) -> bool {
        nodes(&self.source).or(nodes(&self.destination)).is_some()
    }

    /// Refuses what cannot work, before anything is asked of a cluster.
    pub fn check(&self) -> Result<()> {
        let every = |place| nodes(place) == Some(&Nodes::Every);
        let refusal = if every(&self.source) && every(&self.destination) {
            "only one of the two places can be *:PATH"
        } else if self.options.excludes.reads_gitignore() && matches!(self.source, Place::Bucket(_))
        {
            "a bucket's .gitignore files are not read; use --exclude-from"
        } else if !self.names_nodes()
            && (self.source.mentions_node() || self.destination.mentions_node())
        {
            "{node} stands for a node's id, and neither place is on a node"
        } else if every(&self.source)
            && matches!(self.destination, Place::Bucket(_))
            && !self.destination.mentions_node()
        {
            "nodes would overwrite each other's objects; put {node} in the URI, or sync to a folder and add --upload"
        } else {
            return Ok(());
        };
        Err(Error::usage(refusal))
    }

    /// Finds the nodes. It connects to none of them.
    pub async fn plan(self, host: &Arc<Host>, cluster: Option<&dyn Fleet>) -> Result<Vec<Leg>> {
        self.plan_within(Scope::default(), host, cluster).await
    }

    pub(crate) async fn plan_within(
        self,
        scope: Scope,
        host: &Arc<Host>,
        cluster: Option<&dyn Fleet>,
    ) -> Result<Vec<Leg>> {
        self.check()?;
        let container = self.container.as_deref();
        let (sources, destinations) = futures::try_join!(
            reach(cluster, &self.source, container),
            reach(cluster, &self.destination, container)
        )?;
        // Each leg's own scan of a bucket is what lets it read there.
        let has_one_source = destinations.len() > 1
            && !self.source.mentions_node()
            && !matches!(self.source, Place::Bucket(_));
        let gathers =
            nodes(&self.source) == Some(&Nodes::Every) && !self.destination.mentions_node();
        let identities = sources
            .iter()
            .filter_map(|(_, link)| link.as_ref().ok())
            .map(NodeLink::identity);
        let options = Options {
            space: host.budget().space(),
            ..self.options
        };
        let settings = Arc::new(Settings {
            host: Arc::clone(host),
            placement: self.placement,
            options: if gathers {
                Options {
                    peers: Some(identities.collect()),
                    ..options
                }
            } else {
                options
            },
            scope,
            dry_run: self.dry_run,
            fanout: has_one_source.then(Fanout::of_one_copy),
        });

        // `{node}` is the node that varies, or else the source.
        let scatters =
            nodes(&self.destination) == Some(&Nodes::Every) || nodes(&self.source).is_none();
        let mut names: Vec<_> = if scatters { &destinations } else { &sources }
            .iter()
            .map(|(id, _)| Some(id))
            .collect();
        if names.is_empty() {
            names.push(None);
        }
        let from = sides(host, &self.source, &sources, &names);
        let to = sides(host, &self.destination, &destinations, &names);
        let legs = names.into_iter().zip(from.into_iter().zip(to));
        let leg = |(node, (source, destination)): (Option<&String>, _)| Leg {
            node: node.cloned(),
            source,
            destination,
            settings: Arc::clone(&settings),
            progress: Arc::default(),
        };
        Ok(legs.map(leg).collect())
    }
}

/// Runs the legs, and yields each one's report as it ends.
pub fn run(legs: Vec<Leg>, cancel: &Cancel) -> impl Stream<Item = Report> {
    stream::iter(legs)
        .map(|leg| leg.run(cancel))
        .buffer_unordered(SIDE_BY_SIDE)
}

/// Connects to a place that is on one machine.
pub async fn locate(
    place: &Place,
    container: Option<&str>,
    host: &Host,
    cluster: Option<&dyn Fleet>,
) -> Result<Location> {
    if nodes(place) == Some(&Nodes::Every) || place.mentions_node() {
        return Err(Error::usage(format!(
            "{place} stands for several places. Name one"
        )));
    }
    let reached = reach(cluster, place, container).await?;
    let side = sides(host, place, &reached, &[None]).swap_remove(0)?;
    match side.end.access().await? {
        Access::Passes(location) | Access::Bucket(location) => Ok(location),
        Access::Tar { why, .. } => Err(Error::failure(format!(
            "{place}: the agent cannot run there: {why}"
        ))),
    }
}

/// A node's id, and a link to it or the reason why there is none.
type Reached = (String, Result<NodeLink>);

fn nodes(place: &Place) -> Option<&Nodes> {
    match place {
        Place::Node { nodes, .. } => Some(nodes),
        Place::Driver(_) | Place::Bucket(_) => None,
    }
}

async fn reach(
    cluster: Option<&dyn Fleet>,
    place: &Place,
    container: Option<&str>,
) -> Result<Vec<Reached>> {
    let Some(nodes) = nodes(place) else {
        return Ok(Vec::new());
    };
    let cluster = cluster
        .ok_or_else(|| Error::usage(format!("{place} is on a node, and there is no cluster")))?;
    NodeLink::to_each(cluster, nodes, container).await
}

/// One side of each leg. Where it is the same for all, they share it, and so what is learnt about it.
fn sides(
    host: &Host,
    place: &Place,
    reached: &[Reached],
    names: &[Option<&String>],
) -> Vec<Result<Arc<Side>>> {
    let side = |index: usize| {
        let end = match names
            .get(index)
            .copied()
            .flatten()
            .map_or_else(|| place.clone(), |id| place.for_node(id))
        {
            Place::Driver(path) => End::Driver(path),
            Place::Bucket(uri) => End::Bucket(host.bucket(uri.parse()?)?),
            Place::Node { path, .. } => match reached.get(index).or(reached.first()) {
                Some((_, link)) => End::Node(link.clone()?, path),
                None => {
                    return Err(Error::new(
                        ErrorKind::NotFound,
                        format!("{place} names no node"),
                    ));
                }
            },
        };
        Ok(Arc::new(Side::new(end)))
    };
    if reached.len() > 1 || place.mentions_node() {
        (0..names.len()).map(side).collect()
    } else {
        vec![side(0); names.len()]
    }
}
