//! Where a source lands. It is decided once for a leg, so that a second attempt goes to the same path.

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_sync::{Kind, Links, Listing};

use super::end::{Access, End, IfLink};
use super::side::Side;
use super::{Placement, Settings};

pub(super) struct Target {
    pub(super) end: End,
    pub(super) link: IfLink,
    pub(super) source_link: IfLink,
    /// The source's listing, if it is a single file on a node.
    pub(super) single: Option<Listing>,
}

impl Target {
    pub(super) async fn choose(
        source: &End,
        destination: &Side,
        settings: &Settings,
    ) -> Result<Self> {
        let placement = settings.placement;
        let end = &destination.end;
        let accesses = futures::try_join!(source.access(), end.access())?;
        // As `cp -a` does. Only a pass can carry a link as it is.
        let keeps_link = placement == Placement::Inside
            && settings.options.links != Links::Follow
            && matches!(accesses, (Access::Passes(_), Access::Passes(_)))
            && source.name().is_some()
            && !source.ends_with_slash();
        let source_link = if keeps_link {
            IfLink::Keep
        } else {
            IfLink::Follow
        };

        let before = destination
            .before
            .get_or_try_init(|| end.kind(IfLink::Follow));
        let ((kind, single), before) = futures::try_join!(source.glance(source_link), before)?;
        let Some(kind) = kind else {
            let hint = match source {
                End::Node(_, path) if path.is_relative() => ", which starts at the node's home",
                _ => "",
            };
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("{source} does not exist; check the path{hint}"),
            ));
        };

        // A link is followed only if the user named it and it led somewhere before the copy began.
        // Any other may be a node's doing.
        let (end, link, found) = match source.name() {
            Some(name) if goes_inside(placement, &kind, before.as_ref(), end.ends_with_slash()) => {
                let inside = end.join(name)?;
                let found = inside.kind(IfLink::Keep).await?;
                (inside, IfLink::Keep, found)
            }
            _ if keeps_link && before.is_none() => (end.clone(), IfLink::Keep, None),
            _ => (end.clone(), IfLink::Follow, before.clone()),
        };
        // A pass would replace the one by the other, which at the very top is surely a mistake.
        let clash = match (&found, &kind, link) {
            (Some(Kind::Folder), Kind::File | Kind::Link(_), _) => "is a folder",
            (Some(Kind::File | Kind::Link(_)), Kind::Folder, _) => "is not a folder",
            (Some(Kind::File), Kind::Link(_), IfLink::Follow) => "is a file",
            _ => {
                return Ok(Self {
                    end,
                    link,
                    source_link,
                    single,
                });
            }
        };
        Err(Error::failure(format!(
            "{end} {clash}, unlike {source}; remove it, or choose another name"
        )))
    }
}

/// Whether a source goes inside the destination under its own name, rather than taking its place.
fn goes_inside(
    placement: Placement,
    source: &Kind,
    destination: Option<&Kind>,
    ends_with_slash: bool,
) -> bool {
    match (source, destination) {
        (Kind::Folder, Some(Kind::Folder)) => placement == Placement::Inside,
        (_, Some(Kind::Folder)) => true,
        (Kind::Folder, _) | (_, Some(_)) => false,
        (_, None) => ends_with_slash,
    }
}
