//! Follows changes as they happen. Logs have a queue of their own, so a tail keeps moving while a
//! checkpoint is on its way.

use debounce::{Debounce, Settings};
use nodeferry_sdk::policy::{Decision, Event, Job, Policy};
use nodeferry_sdk::{Description, Instant, Plugin, Result, describe, json};

struct Live;

impl Plugin for Live {
    type Config = Settings;

    fn describe() -> Description {
        describe!()
            .wants_changes()
            .schema(Settings::schema(json!({})))
    }
}

impl Policy for Live {
    type State = Debounce;

    fn decide(
        job: &Job<Settings>,
        debounce: &mut Debounce,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        if let Event::Changed(batch) = &event {
            debounce.gather(&job.config, now, batch, |_| true);
        }
        let mut decision = Decision::default();
        debounce.release(
            if event == Event::Flush {
                Instant::MAX
            } else {
                now
            },
            &mut decision,
        );
        Ok(decision)
    }
}

nodeferry_sdk::export_policy!(Live);

#[cfg(test)]
mod tests {
    use nodeferry_sdk::policy::{Action, Change, ChangeKind, Changes, Hop, Simulation, Transfer};
    use nodeferry_sdk::{Interval, Value};

    use super::*;

    fn started(config: Value) -> Simulation<Live> {
        let mut job = Simulation::new(config, [Hop::NodeToDriver]);
        assert_eq!(job.send(Event::Start).unwrap(), []);
        job
    }

    fn changed(node: &str, paths: &[impl AsRef<str>]) -> Event {
        let change = |path: &str| Change {
            path: path.into(),
            kind: ChangeKind::File,
            size: 1,
            modified: 0,
            extra: vec![],
        };
        let changes = paths.iter().map(|path| change(path.as_ref())).collect();
        Event::Changed(Changes {
            hop: Hop::NodeToDriver,
            node: Some(node.into()),
            changes,
            more: false,
            extra: vec![],
        })
    }

    fn pull(node: &str, paths: &[&str]) -> Transfer {
        Transfer::over(Hop::NodeToDriver)
            .node(node.to_owned())
            .paths(paths.iter().copied())
    }

    #[test]
    fn idle_job_sets_no_timer() {
        let mut job = started(json!({}));
        job.send(changed("a", &["x.log"])).unwrap();
        assert_eq!(job.advance(Interval::from_millis(40)).unwrap().len(), 1);
        assert_eq!(job.wake_at(), None);
    }

    #[test]
    fn logs_go_first_and_urgently_for_each_node() {
        let mut job = started(json!({}));
        job.send(changed("a", &["t", "t/empty", "t/model.pt", "t/train.log"]))
            .unwrap();
        job.send(changed("b", &["stdout"])).unwrap();
        let expected = [
            pull("a", &["t/train.log"]).urgent(),
            pull("a", &["t/empty", "t/model.pt"]),
            pull("b", &["stdout"]).urgent(),
        ];
        assert_eq!(
            job.advance(Interval::from_secs(1)).unwrap(),
            expected.map(Action::from)
        );
    }

    #[test]
    fn writer_that_never_pauses_gets_one_pass_for_each_debounce() {
        let mut job = started(json!({"debounce": "100ms", "logs": "progress"}));
        let mut actions = Vec::new();
        for _ in 0..100 {
            actions.extend(job.send(changed("a", &["progress"])).unwrap());
            actions.extend(job.advance(Interval::from_millis(10)).unwrap());
        }
        assert_eq!(actions, vec![pull("a", &["progress"]).urgent().into(); 10]);
    }

    #[test]
    fn growing_log_is_uploaded_far_less_often_than_it_is_pulled() {
        let mut job = started(json!({}));
        let Event::Changed(pulled) = changed("a", &["x.log"]) else {
            unreachable!()
        };
        let mut actions = Vec::new();
        for _ in 0..100 {
            job.send(Event::Changed(pulled.clone())).unwrap();
            job.send(Event::Changed(Changes {
                hop: Hop::DriverToBucket,
                node: None,
                ..pulled.clone()
            }))
            .unwrap();
            actions.extend(job.advance(Interval::from_millis(100)).unwrap());
        }
        let upload = Action::from(
            Transfer::over(Hop::DriverToBucket)
                .paths(["x.log"])
                .urgent(),
        );
        assert_eq!(
            (
                actions.len(),
                actions.iter().filter(|action| **action == upload).count()
            ),
            (102, 2)
        );
    }

    #[test]
    fn flush_does_not_wait_for_the_debounce() {
        let mut job = started(json!({"debounce": "1h"}));
        job.send(changed("a", &["data"])).unwrap();
        assert_eq!(
            job.send(Event::Flush).unwrap(),
            [pull("a", &["data"]).into()]
        );
    }

    #[test]
    fn large_backlog_keeps_the_state_small_and_loses_no_path() {
        let mut job = started(json!({}));
        let paths: Vec<_> = (0..20_000).map(|n| format!("trial_{n}/data")).collect();
        let mut actions = Vec::new();
        for batch in paths.chunks(500) {
            actions.extend(job.send(changed("a", batch)).unwrap());
            assert!(job.state_bytes() < 32 << 10);
        }
        actions.extend(job.advance(Interval::from_secs(1)).unwrap());
        let asked = |action| {
            if let Action::Transfer(transfer) = action {
                transfer.paths.unwrap().len()
            } else {
                0
            }
        };
        assert_eq!(actions.into_iter().map(asked).sum::<usize>(), paths.len());
    }
}
