//! From the places that the user typed to a session and a cluster that can reach them.

use std::ffi::OsString;
use std::sync::Arc;

use clap::builder::{OsStringValueParser, TypedValueParser};
use nodeferry_base::{Error, Result};
use nodeferry_cluster::Fleet;
use nodeferry_cluster::place::{Nodes, Place, PlaceError};

use crate::session::Session;

/// SRC or DST.
#[derive(Clone)]
pub(super) enum Operand {
    Place(Place),
    /// `-`: standard input or output.
    Stream,
}

impl Operand {
    pub(super) fn parser() -> impl TypedValueParser<Value = Self> {
        let parse = |text: OsString| match Place::parse(text) {
            Err(PlaceError::Stream) => Ok(Self::Stream),
            place => place.map(Self::Place),
        };
        OsStringValueParser::new().try_map(parse)
    }

    /// The place, with a local path made absolute.
    pub(super) fn place(&self, session: &Session) -> Result<Place> {
        match self {
            Self::Place(place) => place.clone().within(&session.environment),
            Self::Stream => Err(PlaceError::Stream.into()),
        }
    }
}

/// With no config file, `-n` or server, the places choose the namespace. Otherwise the cluster
/// checks that they agree with its own.
pub(crate) fn session_for(places: [&Place; 2], session: &Session) -> Result<Session> {
    let on_nodes = places
        .into_iter()
        .filter(|place| matches!(place, Place::Node { .. }));
    let namespaces: Vec<Option<&str>> = on_nodes.map(Place::namespace).collect();
    match namespaces[..] {
        [Some(from), Some(to)] if from != to => Err(Error::usage(format!(
            "the places are in two namespaces, {from} and {to}, and a copy works in one. Copy to this machine \
             first, and then on"
        ))),
        // A node that is named without a namespace stays in the current one, as it does for kubectl.
        [Some(namespace)] | [Some(namespace), Some(_)] => session.with_default_namespace(namespace),
        _ => Ok(session.clone()),
    }
}

/// Puts the id of its pod in place of a name such as `deploy/web`, so that a job stays with that pod.
pub(super) async fn pin(place: &mut Place, session: &Session) -> Result<()> {
    let typed = place.clone();
    if let Place::Node {
        nodes: Nodes::One(word),
        ..
    } = place
        && typed.names_pod()
    {
        let resolve = async { session.site()?.cluster().await?.resolve(word).await };
        let node = resolve.await.map_err(|error| typed.explain(error))?;
        *word = node.id.to_string();
    }
    Ok(())
}

/// Opens the cluster, if one of the places is on a node.
pub(crate) async fn fleet_for(
    places @ [source, destination]: [&Place; 2],
    session: &Session,
) -> Result<Option<Arc<dyn Fleet>>> {
    if !places
        .iter()
        .any(|place| matches!(place, Place::Node { .. }))
    {
        return session
            .refuse_server("neither place is on a node")
            .map(|()| None);
    }
    let cluster = async { session.site()?.cluster().await }.await;
    cluster
        .map(Some)
        .map_err(|error| source.explain(destination.explain(error)))
}
