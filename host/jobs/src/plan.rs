//! What a job's config comes to: its hops, and the folder at each end of them.

use std::num::NonZeroU64;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeferry_base::{Error, Result};
use nodeferry_bucket::BucketUrl;
use nodeferry_cluster::config::JobConfig;
use nodeferry_cluster::place::{Nodes, Place, fill};
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{self, Hop};
use nodeferry_sync::{Excludes, Options, RelativePath, Throttle};

pub(super) struct Plan {
    pub config: JobConfig,
    /// The job as a policy sees it.
    pub job: policy::Job,
    /// The nodes, and the folder on each.
    pub nodes: Option<(Nodes, PathBuf)>,
    pub bucket: Option<(Hop, BucketUrl)>,
    /// The bucket that takes the driver's place, in a job that has no end on the driver. It is at the root.
    pub hub_bucket: Option<BucketUrl>,
    /// The driver's folder, or that bucket's. It may hold `{node}`.
    hub: PathBuf,
    /// The part of that above `{node}`. This is what an upload mirrors, and what a policy prunes in.
    pub root: PathBuf,
    pub options: Options,
}

impl Plan {
    pub(super) fn new(name: &str, config: &JobConfig) -> Result<Self> {
        let (first, near, far) = match (&config.from, &config.to) {
            (far @ Place::Node { .. }, near @ Place::Driver(_)) => (Hop::NodeToDriver, near, far),
            (far @ Place::Node { .. }, near @ Place::Bucket(_)) => (Hop::NodeToBucket, near, far),
            (near @ Place::Driver(_), far @ Place::Node { .. }) => (Hop::DriverToNode, near, far),
            (near @ Place::Bucket(_), far @ Place::Node { .. }) => (Hop::BucketToNode, near, far),
            (near @ Place::Driver(_), far @ Place::Bucket(_)) => (Hop::DriverToBucket, near, far),
            (far @ Place::Bucket(_), near @ Place::Driver(_)) => (Hop::BucketToDriver, near, far),
            _ => {
                return Err(Error::usage(
                    "a job's ends are two of: the driver, nodes and a bucket. For one copy, use `nodeferry sync`",
                ));
            }
        };
        let (nodes, bucket) = match (far, &config.upload) {
            (Place::Node { nodes, path }, None) => (Some((nodes.clone(), path.clone())), None),
            (Place::Node { nodes, path }, Some(uri)) if matches!(near, Place::Driver(_)) => (
                Some((nodes.clone(), path.clone())),
                Some((Hop::DriverToBucket, uri)),
            ),
            (uri, None) => (None, Some((first, uri))),
            _ => {
                return Err(Error::usage(
                    "the job has a bucket at one end already. Leave out `upload`",
                ));
            }
        };
        let (hub, hub_bucket): (PathBuf, _) = match near {
            Place::Driver(path) => (path.clone(), None),
            _ => (
                near.to_string().parse::<BucketUrl>()?.key().into(),
                Some(near.above_node().to_string().parse()?),
            ),
        };
        let root: PathBuf = hub
            .components()
            .take_while(|name| !mentions_node(name.as_ref()))
            .collect();
        if bucket.is_some_and(|(_, uri)| uri.mentions_node())
            || (nodes.is_none() && mentions_node(&hub))
        {
            return Err(Error::usage(
                "{node} belongs in a node's folder, or in the driver's folder of a job with nodes. An upload \
                 keeps the driver's layout",
            ));
        }
        let has = |place: &policy::Place| match place {
            policy::Place::Node => nodes.is_some(),
            policy::Place::Driver => hub_bucket.is_none(),
            policy::Place::Bucket => bucket.is_some() || hub_bucket.is_some(),
        };
        if let Some(place) = config.prune.iter().find(|place| !has(place)) {
            return Err(Error::usage(format!(
                "`prune` names `{place}`, but the job has none. Take it out"
            )));
        }
        // The first node's prune would take the source from under the others, whose copies would follow it.
        let source = if hub_bucket.is_some() {
            policy::Place::Bucket
        } else {
            policy::Place::Driver
        };
        if first.is_to_nodes() && config.delete && config.prune.contains(&source) {
            return Err(Error::usage(format!(
                "a job that sends to nodes cannot both `delete` and prune the {source}. Take one out"
            )));
        }
        if config.restore && (!first.is_from_nodes() || root != hub) {
            return Err(Error::usage(
                "`restore` is for a job that brings results from nodes into one folder, with no {node}",
            ));
        }
        // A later hop would go by the driver's own repository, and might leave results out.
        if config.gitignore && !matches!(config.from, Place::Driver(_)) {
            return Err(Error::usage(
                "`gitignore` is for a job that copies from the driver. Use `exclude`",
            ));
        }
        let mut hops = vec![first];
        hops.extend(config.upload.as_ref().map(|_| Hop::DriverToBucket));
        Ok(Self {
            config: config.clone(),
            job: policy::Job {
                name: name.to_owned(),
                hops,
                may_prune: config.prune.clone(),
            },
            nodes,
            bucket: bucket
                .map(|(hop, uri)| uri.to_string().parse().map(|url| (hop, url)))
                .transpose()?,
            hub_bucket,
            hub,
            root,
            options: Options {
                excludes: Excludes::chosen(&config.exclude, &config.include, config.gitignore)?,
                delete: config.delete,
                route: config.route,
                throttle: config
                    .bandwidth
                    .and_then(NonZeroU64::new)
                    .map(Throttle::new),
                ..Options::default()
            },
        })
    }

    /// Refuses to upload, for the sake of the nodes' folders, one that holds other things: `own` is
    /// the config file or the current folder.
    pub(super) fn check_root(&self, own: &Path) -> Result<()> {
        let Some(first) = self.hub.components().nth(self.root.components().count()) else {
            return Ok(());
        };
        if self.bucket.is_some() && (first.as_os_str() != "{node}" || own.starts_with(&self.root)) {
            return Err(Error::usage(format!(
                "the upload would take all of {}. Give the nodes a folder of their own, as in ./results/{{node}}",
                self.root.display()
            )));
        }
        Ok(())
    }

    pub(super) fn name(&self) -> &str {
        &self.job.name
    }

    pub(super) fn first_hop(&self) -> Hop {
        self.job.hops[0]
    }

    /// Returns where the root is.
    pub(super) fn hub_place(&self) -> policy::Place {
        if self.hub_bucket.is_some() {
            policy::Place::Bucket
        } else {
            policy::Place::Driver
        }
    }

    /// Whether several nodes may each write a part of one folder.
    pub(super) fn gathers_parts(&self) -> bool {
        self.first_hop().is_from_nodes()
            && matches!(self.nodes, Some((Nodes::Every, _)))
            && self.depth_of_nodes() == 0
    }

    /// Whether `other` differs at most in its policy.
    pub(super) fn moves_the_same(&self, other: &JobConfig) -> bool {
        JobConfig {
            policy: other.policy.clone(),
            ..self.config.clone()
        } == *other
    }

    /// Names the job's record. A job that moves other folders starts with a clean one.
    pub(super) fn record_name(&self) -> String {
        let digest =
            blake3::hash(format!("{}\n{}", self.config.from, self.config.to).as_bytes()).to_hex();
        format!("{}-{:.12}.json", self.name(), digest.as_str())
    }

    pub(super) fn hub_folder(&self, node: &NodeId) -> PathBuf {
        fill(&self.hub, node.as_str())
    }

    /// How many names lie between the root and a node's own folder on the driver.
    pub(super) fn depth_of_nodes(&self) -> usize {
        self.hub.components().count() - self.root.components().count()
    }

    /// Where a node's path is in the root.
    pub(super) fn in_root(&self, node: &NodeId, path: &RelativePath) -> Option<RelativePath> {
        let whole = self.hub_folder(node).join(path.as_path());
        RelativePath::new(whole.strip_prefix(&self.root).ok()?.as_os_str().as_bytes()).ok()
    }

    /// Returns the nodes' name for a path of the root, whichever node's folder it is in.
    pub(super) fn on_nodes(&self, path: &RelativePath) -> Option<RelativePath> {
        let inside: PathBuf = path.as_path().iter().skip(self.depth_of_nodes()).collect();
        RelativePath::new(inside.as_os_str().as_bytes()).ok()
    }

    /// The reverse of [`Self::in_root`], if the path is in that node's part of the root.
    pub(super) fn on_node(&self, node: &NodeId, path: &RelativePath) -> Option<RelativePath> {
        let whole = self.root.join(path.as_path());
        RelativePath::new(
            whole
                .strip_prefix(self.hub_folder(node))
                .ok()?
                .as_os_str()
                .as_bytes(),
        )
        .ok()
    }
}

fn mentions_node(path: &Path) -> bool {
    fill(path, "") != path
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::super::paths::tests::path;
    use super::*;

    fn plan(config: Value) -> Result<Plan> {
        Plan::new("job", &from_value(config).unwrap())
    }

    #[test]
    fn hops_follow_the_flow_of_data() {
        use Hop::*;
        for (config, hops) in [
            (json!({"from": "*:out", "to": "/r"}), vec![NodeToDriver]),
            (
                json!({"from": "*:out", "to": "s3://b/{node}"}),
                vec![NodeToBucket],
            ),
            (json!({"from": "s3://b", "to": "*:in"}), vec![BucketToNode]),
            (
                json!({"from": "a:out", "to": "/r", "upload": "s3://b"}),
                vec![NodeToDriver, DriverToBucket],
            ),
            (json!({"from": "/r", "to": "*:in"}), vec![DriverToNode]),
            (
                json!({"from": "/r", "to": "gs://b/p"}),
                vec![DriverToBucket],
            ),
            (json!({"from": "s3://b", "to": "/r"}), vec![BucketToDriver]),
        ] {
            assert_eq!(plan(config).unwrap().job.hops, hops);
        }
    }

    #[test]
    fn config_that_makes_no_job_is_refused_with_a_remedy() {
        for (config, remedy) in [
            (
                json!({"from": "*:out", "to": "s3://b", "prune": ["driver"]}),
                "the job has none",
            ),
            (
                json!({"from": "*:out", "to": "s3://b", "upload": "s3://c"}),
                "Leave out `upload`",
            ),
            (json!({"from": "/a", "to": "/b"}), "two of"),
            (json!({"from": "a:in", "to": "*:out"}), "two of"),
            (
                json!({"from": "s3://a", "to": "/r", "upload": "s3://b"}),
                "Leave out `upload`",
            ),
            (
                json!({"from": "*:out", "to": "/r", "upload": "s3://b/{node}"}),
                "keeps the driver's layout",
            ),
            (
                json!({"from": "*:out", "to": "/r", "prune": ["bucket"]}),
                "Take it out",
            ),
            (
                json!({"from": "/r", "to": "*:in", "delete": true, "prune": ["driver"]}),
                "Take one out",
            ),
            (
                json!({"from": "*:out", "to": "/r", "exclude": ["[a"]}),
                "not a valid glob",
            ),
        ] {
            let message = plan(config).err().unwrap().to_string();
            assert!(message.contains(remedy), "{message}");
        }
    }

    #[test]
    fn upload_of_nodes_folders_takes_no_folder_that_holds_other_things() {
        for (to, is_fine) in [
            ("/w/r/{node}/out", true),
            ("/w/r", true),
            ("/w/{node}", false),
            ("/data/run-{node}", false),
        ] {
            let plan = plan(json!({"from": "*:out", "to": to, "upload": "s3://b"})).unwrap();
            assert_eq!(
                plan.check_root(Path::new("/w/nodeferry.yaml")).is_ok(),
                is_fine,
                "{to}"
            );
        }
    }

    #[test]
    fn nodes_paths_map_into_the_root_and_back() {
        let a = "a".parse().unwrap();
        let b = "b".parse().unwrap();
        let apart = plan(json!({"from": "*:out", "to": "/r/from-{node}/out"})).unwrap();
        assert_eq!(
            (apart.root.as_path(), apart.depth_of_nodes()),
            (Path::new("/r"), 2)
        );
        assert_eq!(
            apart.in_root(&a, &path("t/x")),
            Some(path("from-a/out/t/x"))
        );
        assert_eq!(
            apart.on_node(&a, &path("from-a/out/t/x")),
            Some(path("t/x"))
        );
        assert_eq!(apart.on_node(&b, &path("from-a/out/t/x")), None);

        let shared = plan(json!({"from": "*:out", "to": "/r"})).unwrap();
        assert_eq!(shared.in_root(&a, &path("t/x")), Some(path("t/x")));
        assert_eq!(shared.on_node(&b, &path("t/x")), Some(path("t/x")));
    }
}
