use nodeferry_sdk::policy::{Action, Change, Hop, Pass, Place, Prune, SettledFolder, Simulation};
use nodeferry_sdk::{Value, json};

use super::*;

const NOTHING: [Action; 0] = [];

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    Marked,
    Quiet,
    Unfinished,
}

use Seen::{Marked, Quiet, Unfinished};

/// A job with one node, `a`, and a bucket.
struct Timeline(Simulation<CheckpointPolicy>);

impl Timeline {
    fn start(config: Value) -> Self {
        let mut job = Simulation::new(config, [Hop::DriverToNode, Hop::DriverToBucket])
            .may_prune([Place::Driver]);
        job.send(Event::Start).unwrap();
        Self(job)
    }

    /// Each file comes with its age in seconds.
    fn changed(&mut self, hop: Hop, files: &[(&str, u64)]) -> Vec<Action> {
        let now = self.0.now();
        let change = |(path, age): &(&str, u64)| Change {
            path: (*path).into(),
            kind: ChangeKind::File,
            size: 1,
            modified: now - age * 1000,
            extra: vec![],
        };
        let node = (hop == Hop::DriverToNode).then(|| "a".into());
        let changes = files.iter().map(change).collect();
        self.send(Event::Changed(Changes {
            hop,
            node,
            changes,
            more: false,
            extra: vec![],
        }))
    }

    fn wrote(&mut self, path: &str) -> Vec<Action> {
        self.changed(Hop::DriverToNode, &[(path, 0)])
    }

    /// The host's answer to a transfer of one folder, which it moved or held.
    fn passed(&mut self, folder: &str, moved: bool) -> Vec<Action> {
        self.send(Event::PassFinished(Pass {
            hop: Hop::DriverToNode,
            node: Some("a".into()),
            paths: Some(vec![folder.into()]),
            groups: moved.then(|| folder.into()).into_iter().collect(),
            files: moved.into(),
            bytes: 0,
            error: None,
            extra: vec![],
        }))
    }

    /// In the order of their steps, with the times in the opposite one.
    fn settled(&mut self, folders: &[(&str, Seen)]) -> Vec<Action> {
        let now = self.0.now();
        let settled = |(&(path, seen), age): (&(&str, Seen), u64)| SettledFolder {
            path: path.into(),
            modified: now - age * 60_000,
            finished: seen != Unfinished,
            extra: (seen == Quiet)
                .then(|| ("unproven".into(), String::new()))
                .into_iter()
                .collect(),
        };
        self.send(Event::Settled(
            folders.iter().zip(1..).map(settled).collect(),
        ))
    }

    fn send(&mut self, event: Event) -> Vec<Action> {
        self.0.send(event).unwrap()
    }

    fn wait(&mut self, milliseconds: u64) -> Vec<Action> {
        self.0.advance(Interval::from_millis(milliseconds)).unwrap()
    }
}

fn pull() -> Transfer {
    Transfer::over(Hop::DriverToNode).node("a".to_owned())
}

#[test]
fn start_holds_the_checkpoint_folders() {
    let mut job = Simulation::<CheckpointPolicy>::new(
        json!({"folders": "step*", "marker": "ok"}),
        [Hop::DriverToNode],
    );
    assert_eq!(
        job.send(Event::Start).unwrap(),
        [Hold::new("step*", ["ok"]).into()]
    );
}

#[test]
fn logs_flow_while_a_checkpoint_waits_for_its_marker() {
    let mut job = Timeline::start(json!({"marker": "ok"}));
    for _ in 0..10 {
        job.changed(
            Hop::DriverToNode,
            &[("t/ckpt_1/state.json", 0), ("t/train.log", 0)],
        );
        assert_eq!(
            job.wait(500),
            [pull().paths(["t/train.log"]).urgent().into()]
        );
    }
    job.changed(
        Hop::DriverToNode,
        &[("t/ckpt_1/ok", 0), ("t/ckpt_1/weights", 0)],
    );
    assert_eq!(job.wait(40), [pull().paths(["t/ckpt_1"]).into()]);
}

#[test]
fn with_a_marker_no_pause_is_taken_for_the_end() {
    let mut job = Timeline::start(json!({"marker": "ok"}));
    job.wrote("ckpt_1/weights");
    assert_eq!(job.wait(1000), [pull().paths(["ckpt_1"]).into()]);
    job.passed("ckpt_1", false);
    assert_eq!(job.wait(3_600_000), NOTHING);
    assert_eq!(job.send(Event::Flush), NOTHING);
}

#[test]
fn quiet_time_starts_again_with_each_change() {
    let mut job = Timeline::start(json!({"quiet": "500ms"}));
    for _ in 0..5 {
        job.wrote("ckpt_1/weights");
        assert_eq!(job.wait(499), NOTHING);
    }
    assert_eq!(job.wait(1), [pull().groups(["ckpt_1"]).into()]);
    job.passed("ckpt_1", true);
    assert_eq!(job.0.wake_at(), None);
}

#[test]
fn hint_finishes_a_folder_at_once() {
    let hint = |name: &str| Hint {
        name: name.into(),
        path: Some("ckpt_1".into()),
        node: Some("a".into()),
        extra: vec![],
    };
    let mut job = Timeline::start(json!({"marker": []}));
    assert_eq!(job.send(Event::Hint(hint("other"))), NOTHING);
    assert_eq!(
        job.send(Event::Hint(hint("finished"))),
        [pull().groups(["ckpt_1"]).into()]
    );
}

#[test]
fn newest_goes_first_even_if_it_finishes_behind_a_backlog() {
    let mut job = Timeline::start(json!({}));
    job.changed(
        Hop::DriverToNode,
        &[
            ("ckpt_1/.done", 30),
            ("ckpt_10/.done", 20),
            ("ckpt_9/.done", 20),
        ],
    );
    assert_eq!(job.wait(40), [pull().paths(["ckpt_10"]).into()]);
    job.wrote("ckpt_11/.done");
    assert_eq!(job.wait(100), NOTHING);
    for (done, next) in [
        ("ckpt_10", "ckpt_11"),
        ("ckpt_11", "ckpt_9"),
        ("ckpt_9", "ckpt_1"),
    ] {
        assert_eq!(job.passed(done, true), [pull().paths([next]).into()]);
    }
    assert_eq!(job.passed("ckpt_1", true), NOTHING);
    assert_eq!(job.0.wake_at(), None);
}

#[test]
fn huge_backlog_keeps_the_state_small_and_loses_no_folder() {
    let mut job = Timeline::start(json!({"marker": "ok"}));
    let markers: Vec<_> = (0..10_000).map(|n| format!("{n:0100}/ckpt_1/ok")).collect();
    let mut actions = Vec::new();
    for batch in markers.chunks(500) {
        actions.extend(job.changed(
            Hop::DriverToNode,
            &batch.iter().map(|path| (&**path, 0)).collect::<Vec<_>>(),
        ));
        assert!(job.0.state_bytes() < 256 << 10);
    }
    let asked = |action: &Action| {
        if let Action::Transfer(transfer) = action {
            transfer.paths.clone().unwrap()
        } else {
            vec![]
        }
    };
    let mut folders: Vec<_> = actions.iter().flat_map(asked).collect();
    let mut next = job.wait(40);
    while let Some(folder) = next.iter().flat_map(asked).next() {
        next = job.passed(&folder, true);
        folders.push(folder);
    }
    assert_eq!(folders.len(), markers.len());
}

#[test]
fn change_during_its_pass_moves_the_checkpoint_again() {
    let mut job = Timeline::start(json!({"marker": "ok"}));
    job.wrote("ckpt_1/ok");
    job.wait(40);
    job.wrote("ckpt_1/weights");
    job.passed("ckpt_1", true);
    assert_eq!(job.wait(1000), [pull().paths(["ckpt_1"]).into()]);
}

#[test]
fn checkpoint_on_the_driver_goes_on_to_the_bucket_without_a_wait() {
    let mut job = Timeline::start(json!({}));
    job.changed(Hop::DriverToBucket, &[("t/ckpt_1/weights", 0)]);
    assert_eq!(
        job.wait(40),
        [Transfer::over(Hop::DriverToBucket)
            .paths(["t/ckpt_1"])
            .into()]
    );
}

#[test]
fn flush_and_a_leaving_node_finish_only_the_folders_whose_files_are_old() {
    for event in [Event::Flush, Event::NodeLeaving("a".into())] {
        let mut job = Timeline::start(json!({}));
        job.changed(
            Hop::DriverToNode,
            &[("ckpt_1/a", 600), ("ckpt_2/a", 600), ("ckpt_2/b", 2)],
        );
        assert_eq!(job.send(event), [pull().groups(["ckpt_1"]).into()]);
    }
}

fn prune<const N: usize>(paths: [&str; N]) -> [Action; 1] {
    [Prune::new([Place::Driver], paths).into()]
}

#[test]
fn keep_prunes_the_lowest_steps_and_never_counts_an_unfinished_folder() {
    let mut job = Timeline::start(json!({"keep": 2, "marker": "ok"}));
    assert_eq!(
        job.settled(&[
            ("ckpt_1", Marked),
            ("ckpt_2", Marked),
            ("ckpt_3", Unfinished)
        ]),
        NOTHING
    );
    let folders = ["ckpt_8", "ckpt_9", "ckpt_10", "ckpt_11"].map(|name| (name, Marked));
    assert_eq!(job.settled(&folders), prune(["ckpt_8", "ckpt_9"]));
}

#[test]
fn keep_leaves_alone_a_name_with_no_step_and_counts_each_series_apart() {
    let mut job = Timeline::start(json!({"keep": 1}));
    let folders =
        ["ckpt-1", "ckpt-2", "ckpt-1-best", "ckpt-best", "ckpt-final"].map(|name| (name, Marked));
    assert_eq!(job.settled(&folders), prune(["ckpt-1"]));
}

#[test]
fn quiet_folders_count_only_if_the_user_says_so_and_never_against_a_marked_one() {
    let folders = [("ckpt_1", Marked), ("ckpt_2", Quiet), ("ckpt_3", Quiet)];
    assert_eq!(
        Timeline::start(json!({"keep": 1})).settled(&folders),
        NOTHING
    );
    assert_eq!(
        Timeline::start(json!({"keep": 1, "quiet": "5s"})).settled(&folders),
        prune(["ckpt_2"])
    );
}

#[test]
fn keep_without_leave_to_prune_is_refused_at_the_start() {
    let mut job = Simulation::<CheckpointPolicy>::new(json!({"keep": 2}), [Hop::DriverToNode]);
    assert!(
        job.send(Event::Start)
            .unwrap_err()
            .message
            .contains("prune: [driver]")
    );
}
