//! What a copy does with symbolic links, and which of them it would break.

use nodeferry_base::text::printable;
use serde::Deserialize;

use crate::{Cancel, Entry, Error, ErrorKind, Listing, Location, RelativePath, Result, Shape};

/// As many links as Linux follows in one path.
const MOST_HOPS: usize = 40;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Links {
    /// Copies them as they are.
    #[default]
    Keep,
    /// The same, but a relative link that works at the source and not in the copy is a failure.
    Check,
    /// Copies what they lead to.
    Follow,
}

impl Location {
    /// A failure for each relative link in `listing`, which is all of this location, that works here
    /// and leads to something that a copy would not hold.
    pub fn check_links(&self, listing: &Listing) -> Result<Vec<Error>> {
        Ok(self
            .links_out_of(listing)?
            .into_iter()
            .map(|link| self.dangling(link))
            .collect())
    }

    /// A warning for each link in a job's source, relative or absolute, that leads to something
    /// outside it. No hop holds that.
    pub(crate) fn links_left_behind(&self, listing: &Listing) -> Result<Vec<String>> {
        let mut links = self.links_out_of(listing)?;
        if !self.is_stand_in() {
            let absolute = listing
                .entries()
                .iter()
                .filter(|entry| is_absolute_and_foreign(listing, entry));
            links.extend(self.sift(absolute.collect(), true)?);
        }
        let warning = |link: &Entry| {
            let target = printable(link.target().unwrap_or_default());
            format!(
                "the link \"{}\" in {self} leads to {target}, which is outside the job's folder and is not copied; \
                 fetch it with `cp -L`, or add a job for its folder",
                link.path
            )
        };
        Ok(links.into_iter().map(warning).collect())
    }

    pub(crate) fn links_out_of<'l>(&self, listing: &'l Listing) -> Result<Vec<&'l Entry>> {
        let links: Vec<_> = listing
            .entries()
            .iter()
            .filter(|entry| leads_out(listing, entry))
            .collect();
        // In a copy of a node's files, the links are the node's, and are never followed here.
        if self.is_stand_in() {
            Ok(links)
        } else {
            self.sift(links, true)
        }
    }

    /// Those of `links` that lead to something here, or those that do not.
    pub(crate) fn sift<'l>(
        &self,
        links: Vec<&'l Entry>,
        reachable: bool,
    ) -> Result<Vec<&'l Entry>> {
        if links.is_empty() {
            return Ok(links);
        }
        let paths: Vec<_> = links.iter().map(|link| link.path.clone()).collect();
        let answers = self.port(&Cancel::new())?.reachable(&paths)?;
        Ok(links
            .into_iter()
            .zip(answers)
            .filter(|(_, answer)| *answer == reachable)
            .map(|(link, _)| link)
            .collect())
    }

    pub(crate) fn dangling(&self, link: &Entry) -> Error {
        let target = printable(link.target().unwrap_or_default());
        let remedy = if self.is_store() {
            "-L follows no link in a bucket, so download a folder that holds both, or keep it as it is with --links"
        } else {
            "`cp` and `sync` take -L to copy what links lead to, and --links to keep them as they are"
        };
        let message = format!(
            "the link \"{}\" leads to {target}, which is not in the copy; {remedy}",
            link.path
        );
        let error = Error::new(ErrorKind::Disk, message);
        match self.origin().node {
            Some(node) => error.on_node(&node.name),
            None => error,
        }
    }
}

/// Whether `entry` is an absolute link whose target does not end in another path of the listing.
fn is_absolute_and_foreign(listing: &Listing, entry: &Entry) -> bool {
    let Some(target) = entry.target().filter(|target| target.starts_with(b"/")) else {
        return false;
    };
    let endings = (0..target.len())
        .filter(|&at| target[at] == b'/')
        .map(|at| &target[at + 1..]);
    let mut paths = endings.filter_map(|ending| RelativePath::new(ending).ok());
    !paths.any(|path| path != entry.path && listing.get(&path).is_some())
}

/// Whether `entry` is a relative link that the listing alone cannot resolve. One that ends at an
/// absolute link is as good as that link.
fn leads_out(listing: &Listing, entry: &Entry) -> bool {
    let Some(target) = entry.target() else {
        return false;
    };
    if listing.survey.shape == Shape::Single {
        return !target.starts_with(b"/");
    }
    let mut folder = entry.path.parent();
    // What is left of the path, last name first.
    let mut names = vec![entry.path.name()];
    let mut hops = 0;
    while let Some(name) = names.pop() {
        let path = match (name, &folder) {
            (b"" | b".", _) => continue,
            (b"..", None) => return true,
            (b"..", Some(inner)) => {
                folder = inner.parent();
                continue;
            }
            (_, None) => RelativePath::new(name),
            (_, Some(folder)) => folder.join(name),
        };
        let Some(found) = path.ok().and_then(|path| listing.get(&path)) else {
            return true;
        };
        match found.target() {
            Some(target) if target.starts_with(b"/") || hops == MOST_HOPS => return false,
            Some(target) => {
                names.extend(target.rsplit(|&byte| byte == b'/'));
                hops += 1;
            }
            None => folder = Some(found.path.clone()),
        }
    }
    false
}
