//! One table of rules, held against each kind of destination: a disk, a node and a bucket.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::{fs, thread};

use nodeferry_sync::{Agent, Cancel, Location, NodeIdentity, Purpose, Side, serve};

use super::passes::{Job, paths, with_job};
use crate::minio::files;

#[derive(Clone, Copy, Debug)]
enum Act {
    /// At the source: a path, and its content.
    Write(&'static str, &'static str),
    Remove(&'static str),
    /// Somebody else writes at the destination.
    Meddle(&'static str, &'static str),
    Pass,
    Flush,
    Prune(Side, &'static str),
    /// Another hop is about to prune the source.
    Release(&'static str),
    /// The destination holds just this, as `PATH=CONTENT` in path order.
    Holds(&'static str),
    SourceHolds(&'static str),
}

use Act::*;

const SAVE: [Act; 3] = [
    Write("checkpoint_1/w", "1"),
    Write("checkpoint_1/DONE", ""),
    Write("log", "l"),
];
const SAVED: &str = "checkpoint_1/DONE= checkpoint_1/w=1 log=l";

/// Each case starts with `SAVE` at both ends.
const CASES: &[(&str, &[Act])] = &[
    (
        "whole: a folder stays away until it has its marker",
        &[
            Write("checkpoint_2/w", "2"),
            Pass,
            Holds(SAVED),
            Write("checkpoint_2/DONE", ""),
            Pass,
            Holds("checkpoint_1/DONE= checkpoint_1/w=1 checkpoint_2/DONE= checkpoint_2/w=2 log=l"),
        ],
    ),
    (
        "whole: a flush puts half a save aside, and the whole one clears that away",
        &[
            Write("checkpoint_2/w", "2"),
            Flush,
            Holds(
                ".nodeferry/incomplete/checkpoint_2/w=2 checkpoint_1/DONE= checkpoint_1/w=1 log=l",
            ),
            Write("checkpoint_2/DONE", ""),
            Pass,
            Holds("checkpoint_1/DONE= checkpoint_1/w=1 checkpoint_2/DONE= checkpoint_2/w=2 log=l"),
        ],
    ),
    (
        "ours: what somebody else wrote is kept before it is overwritten",
        &[
            Meddle("notes", "theirs"),
            Write("notes", "our own"),
            Pass,
            Holds(
                ".nodeferry/replaced/notes=theirs checkpoint_1/DONE= checkpoint_1/w=1 log=l notes=our own",
            ),
        ],
    ),
    (
        "ours: a longer version is kept when a shorter one replaces it",
        &[
            Write("log", ""),
            Pass,
            Holds(".nodeferry/replaced/log=l checkpoint_1/DONE= checkpoint_1/w=1 log="),
        ],
    ),
    (
        "delete: follows the source, but not in what somebody else wrote or changed",
        &[
            Write("a", "1"),
            Write("b", "1"),
            Pass,
            Meddle("b", "22"),
            Meddle("c", "3"),
            Remove("a"),
            Remove("b"),
            Pass,
            Holds("b=22 c=3 checkpoint_1/DONE= checkpoint_1/w=1 log=l"),
        ],
    ),
    (
        "delete: waits while a checkpoint is held",
        &[
            Write("checkpoint_2/w", "2"),
            Remove("checkpoint_1"),
            Pass,
            Holds(SAVED),
            Write("checkpoint_2/DONE", ""),
            Pass,
            Holds("checkpoint_2/DONE= checkpoint_2/w=2 log=l"),
        ],
    ),
    (
        "delete: not after an empty source",
        &[Remove("checkpoint_1"), Remove("log"), Pass, Holds(SAVED)],
    ),
    (
        "delete: not what another hop pruned",
        &[
            Release("checkpoint_1"),
            Remove("checkpoint_1"),
            Pass,
            Holds(SAVED),
        ],
    ),
    (
        "prune: a copy stays away until its source changes",
        &[
            Prune(Side::Destination, "checkpoint_1"),
            Pass,
            Holds("log=l"),
            Write("checkpoint_1/w", "22"),
            Pass,
            Holds("checkpoint_1/DONE= checkpoint_1/w=22 log=l"),
        ],
    ),
    (
        "prune: spares what somebody else's marker vouches for",
        &[
            Meddle("checkpoint_1/DONE", "x"),
            Prune(Side::Destination, "checkpoint_1"),
            Holds("checkpoint_1/DONE=x checkpoint_1/w=1 log=l"),
        ],
    ),
    (
        "prune: the source loses what has a copy, and the copy stays",
        &[
            Prune(Side::Source, "checkpoint_1"),
            SourceHolds("log=l"),
            Pass,
            Holds(SAVED),
        ],
    ),
    (
        "prune: the source loses nothing of what differs",
        &[
            Meddle("checkpoint_1/w", "x"),
            Prune(Side::Source, "checkpoint_1"),
            SourceHolds(SAVED),
        ],
    ),
];

fn spelled(tree: BTreeMap<String, Vec<u8>>) -> String {
    let spell =
        |(path, bytes): (String, Vec<u8>)| format!("{path}={}", String::from_utf8(bytes).unwrap());
    tree.into_iter().map(spell).collect::<Vec<_>>().join(" ")
}

/// `far_end` gives the destination for a folder. None is the bucket.
fn hold_every_case(far_end: impl Fn(&std::path::Path) -> Option<Location>) {
    with_job(|mut job| {
        job.options.purpose = Purpose::Results;
        for (number, (name, acts)) in CASES.iter().enumerate() {
            job.prefix = format!("case-{number}");
            job.far_end = far_end(&job.sandbox.path(&job.prefix));
            _ = fs::remove_dir_all(job.sandbox.path("driver"));
            for act in SAVE.iter().chain(&[Pass, Holds(SAVED)]).chain(*acts) {
                perform(&mut job, *act, name);
            }
        }
    });
}

fn perform(job: &mut Job, act: Act, case: &str) {
    let prefix = &job.prefix;
    match act {
        Write(path, content) => _ = job.sandbox.write(format!("driver/{path}"), content),
        Remove(path) => {
            let path = job.sandbox.path("driver").join(path);
            fs::remove_file(&path)
                .or_else(|_| fs::remove_dir_all(&path))
                .unwrap();
        }
        Meddle(path, content) if job.far_end.is_none() => {
            job.minio.put(&format!("{prefix}/{path}"), content)
        }
        Meddle(path, content) => _ = job.sandbox.write(format!("{prefix}/{path}"), content),
        Pass | Flush => {
            job.scope.copies_incomplete = matches!(act, Flush);
            job.run();
        }
        Prune(side, path) => _ = job.prune(side, path),
        Release(path) => job
            .pass(&Cancel::new(), |pass| pass.release(&paths(&[path])))
            .unwrap(),
        Holds(expected) => {
            let tree = if job.far_end.is_none() {
                job.minio.tree(prefix)
            } else {
                files(&job.sandbox.path(prefix))
            };
            assert_eq!(spelled(tree), expected, "{case}");
        }
        SourceHolds(expected) => assert_eq!(
            spelled(files(&job.sandbox.path("driver"))),
            expected,
            "{case}"
        ),
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn rules_hold_on_a_disk() {
    hold_every_case(|folder| Some(Location::driver(folder)));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn rules_hold_on_a_node() {
    hold_every_case(|folder| {
        let (host, node) = UnixStream::pair().unwrap();
        thread::spawn(move || drop(serve(node.try_clone().unwrap(), node, drop)));
        let agent = Agent::connect(host.try_clone().unwrap(), host, Vec::new()).unwrap();
        Some(Location::node(
            agent,
            NodeIdentity {
                name: "node".into(),
                instance: "1".into(),
            },
            folder,
        ))
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn rules_hold_in_a_bucket() {
    hold_every_case(|_| None);
}
