//! Where a source lands. It is decided once for a leg, so that a second attempt goes to the same path.

use nodeferry_sync::Shape;

use super::Placement;
use super::attempt::Side;
use super::end::{Access, End, IfLink};
use crate::{Error, ErrorKind, Result};

pub(super) struct Target {
    pub(super) end: End,
    pub(super) link: IfLink,
    pub(super) source_link: IfLink,
}

impl Target {
    pub(super) async fn choose(source: &End, destination: &Side, placement: Placement) -> Result<Self> {
        let end = &destination.end;
        let accesses = futures::try_join!(source.access(), end.access())?;
        // As `cp -a` does. Only a pass can carry a link as it is.
        let keeps_link = placement == Placement::Inside
            && matches!(accesses, (Access::Passes(_), Access::Passes(_)))
            && source.name().is_some()
            && !source.ends_with_slash();
        let source_link = if keeps_link { IfLink::Keep } else { IfLink::Follow };

        let before = destination.shape.get_or_try_init(|| end.shape(IfLink::Follow));
        let (shape, &before) = futures::try_join!(source.shape(source_link), before)?;
        if shape == Shape::Missing {
            let hint = if let End::Node(..) = source {
                ", which starts at the node's home unless it is absolute"
            } else {
                ""
            };
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("{source} does not exist; check the path{hint}"),
            ));
        }

        // A link that a node may have made, in this run or an earlier one, is never followed.
        let (end, link, found) = match source.name() {
            Some(name) if goes_inside(placement, shape, before, end.ends_with_slash()) => {
                let inside = end.join(name)?;
                let found = inside.shape(IfLink::Keep).await?;
                (inside, IfLink::Keep, found)
            }
            _ if keeps_link => (end.clone(), IfLink::Keep, before),
            _ => (end.clone(), IfLink::Follow, before),
        };
        // A pass would replace the one by the other, which at the very top is surely a mistake.
        let (is, would_be) = match (found, shape) {
            (Shape::Folder, Shape::Single) => ("a folder", "not"),
            (Shape::Single, Shape::Folder) => ("not a folder", "one"),
            _ => return Ok(Self { end, link, source_link }),
        };
        Err(Error::failure(format!(
            "{end} is {is}, and {source} is {would_be}; remove it, or choose another name"
        )))
    }
}

/// Whether a source goes inside the destination under its own name, rather than taking its place.
fn goes_inside(placement: Placement, source: Shape, destination: Shape, ends_with_slash: bool) -> bool {
    match (source, destination) {
        (Shape::Single, Shape::Missing) => ends_with_slash,
        (Shape::Single, Shape::Folder) => true,
        (Shape::Folder, Shape::Folder) => placement == Placement::Inside,
        _ => false,
    }
}
