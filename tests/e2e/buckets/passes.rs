//! What a job asks of a bucket: scopes, groups, holds and pruning, through a pass itself.

use std::num::NonZeroU64;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs, thread};

use nodeferry_base::Environment;
use nodeferry_bucket::Bucket;
use nodeferry_sync::{
    Cancel, Error, Holds, Ledger, Location, Options, Pass, Progress, Purpose, RelativePath, Scope,
    Side, Summary, Throttle,
};

use super::{MIB, assert_same_files, noise};
use crate::harness::{Run, Sandbox, wait_until};
use crate::minio::{KEY, Minio, SECRET, files};

const PROFILE: &str = "NODEFERRY_TEST_PROFILE";

/// A job's hop between the folder `driver` and the prefix `run`.
pub(super) struct Job {
    pub(super) minio: Minio,
    pub(super) sandbox: Sandbox,
    pub(super) options: Options,
    pub(super) scope: Scope,
    pub(super) prefix: String,
    /// In place of the bucket.
    pub(super) far_end: Option<Location>,
    is_download: bool,
    runtime: tokio::runtime::Runtime,
}

/// AWS's library reads credentials from its process's environment, so the test runs again in a new one.
pub(super) fn with_job(test: impl FnOnce(Job)) {
    let Some(profile) = env::var_os(PROFILE) else {
        let (sandbox, binary) = (Sandbox::new(), env::current_exe().unwrap());
        let mut again = Command::new(binary);
        again.args(["--ignored", "--exact", thread::current().name().unwrap()]);
        again
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"AWS_")));
        again.envs(
            [PROFILE, "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"]
                .map(|name| (name, sandbox.path("aws"))),
        );
        assert!(
            again
                .env("AWS_EC2_METADATA_DISABLED", "true")
                .run()
                .ok()
                .text()
                .contains("1 passed")
        );
        return;
    };
    let minio = Minio::start();
    let settings = format!(
        "aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\nendpoint_url={}",
        minio.endpoint()
    );
    fs::write(profile, format!("[default]\n{settings}\n")).unwrap();
    let holds = Holds::new([("checkpoint_*".to_owned(), vec!["DONE".to_owned()])]).unwrap();
    test(Job {
        minio,
        sandbox: Sandbox::new(),
        options: Options {
            delete: true,
            peers: Some(Default::default()),
            ..Options::default()
        },
        scope: Scope {
            holds,
            ..Scope::default()
        },
        prefix: "run".to_owned(),
        far_end: None,
        is_download: false,
        runtime: tokio::runtime::Runtime::new().unwrap(),
    });
}

impl Job {
    /// Each pass starts from the state folder alone, as after a restart.
    pub(super) fn pass<T>(&self, cancel: &Cancel, work: impl FnOnce(Pass) -> T) -> T {
        let entered = self.runtime.enter();
        let (url, environment) = (
            self.minio.url(&self.prefix).parse().unwrap(),
            Environment::new([], "/".into()),
        );
        let bucket = &Bucket::new(url, environment, &self.sandbox.path("state"));
        drop(entered);
        let far_end = self
            .far_end
            .clone()
            .unwrap_or_else(|| bucket.location(cancel).unwrap());
        let driver = Location::driver(self.sandbox.path("driver"));
        let (source, destination) = if self.is_download {
            (&far_end, &driver)
        } else {
            (&driver, &far_end)
        };
        let ledger = &Ledger::open(&self.sandbox.path("state/ledgers"), destination).unwrap();
        let Self { options, scope, .. } = self;
        let pass = Pass {
            source,
            destination,
            ledger,
            options,
            scope,
            progress: &Progress::default(),
            cancel,
        };
        bucket.import_record(&pass).unwrap();
        work(pass)
    }

    /// Copies, and then deletes, as a job does.
    pub(super) fn run(&self) -> Summary {
        self.pass(&Cancel::new(), |pass| {
            let mut summary = pass.run().unwrap();
            if summary.has_deletions {
                summary.absorb(pass.delete().unwrap());
            }
            summary
        })
    }

    pub(super) fn outstanding(&self) -> Vec<String> {
        let changes = self
            .pass(&Cancel::new(), |pass| pass.outstanding())
            .unwrap();
        changes
            .iter()
            .map(|change| change.path.to_string())
            .collect()
    }

    pub(super) fn prune(&self, side: Side, path: &str) -> Summary {
        self.pass(&Cancel::new(), |pass| pass.prune(side, &paths(&[path])))
            .unwrap()
    }

    /// Starts a pass too slow to finish, and cancels it once `seen` holds.
    fn interrupt(&mut self, seen: impl Fn(&Self) -> bool) {
        self.options.throttle = Some(Throttle::new(NonZeroU64::new(20_000).unwrap()));
        let cancel = Cancel::new();
        thread::scope(|scope| {
            let pass = scope.spawn(|| self.pass(&cancel, |pass| pass.run()));
            wait_until("the pass is under way", || pass.is_finished() || seen(self));
            cancel.cancel();
            assert!(
                pass.join()
                    .unwrap()
                    .as_ref()
                    .is_err_and(Error::is_cancelled)
            );
        });
        self.options.throttle = None;
    }

    pub(super) fn write(&self, names: &[&str]) {
        for name in names {
            self.sandbox.write(format!("driver/{name}"), name);
        }
    }

    pub(super) fn on_driver(&self) -> Vec<String> {
        files(&self.sandbox.path("driver")).into_keys().collect()
    }
}

pub(super) fn paths(names: &[&str]) -> Vec<RelativePath> {
    names
        .iter()
        .map(|&name| RelativePath::new(name).unwrap())
        .collect()
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn marker_goes_up_last_and_comes_down_first_when_its_folder_is_replaced() {
    with_job(|mut job| {
        job.write(&["checkpoint_1/DONE", "checkpoint_1/a"]);
        job.sandbox
            .write("driver/checkpoint_1/weights", noise("old", 7 * MIB));
        job.interrupt(|job| !job.minio.names("run").is_empty());
        assert_eq!(job.minio.names("run"), ["checkpoint_1/a"]);
        assert_eq!(job.run().groups, paths(&["checkpoint_1"]));

        job.write(&["checkpoint_1/b"]);
        job.sandbox
            .write("driver/checkpoint_1/weights", noise("new", 7 * MIB));
        job.interrupt(|job| {
            job.minio
                .names("run")
                .contains(&"checkpoint_1/b".to_owned())
        });
        assert_eq!(
            job.minio.names("run"),
            ["checkpoint_1/a", "checkpoint_1/b", "checkpoint_1/weights"]
        );
        job.run();
        assert_same_files(&files(&job.sandbox.path("driver")), &job.minio.tree("run"));
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn slow_pass_does_not_overwrite_what_a_later_one_sent() {
    with_job(|job| {
        let model = job.sandbox.write("driver/model", noise("old", 48 * MIB));
        let slow = Options {
            throttle: Some(Throttle::new(NonZeroU64::new(16 << 20).unwrap())),
            ..Options::default()
        };
        job.pass(&Cancel::new(), |pass| {
            thread::scope(|scope| {
                let first = scope.spawn(|| {
                    Pass {
                        options: &slow,
                        ..pass
                    }
                    .run()
                });
                wait_until("a part is in the bucket", || {
                    first.is_finished() || job.minio.has_parts()
                });
                fs::rename(job.sandbox.write("new", "new"), model).unwrap();
                pass.run().unwrap();
                first.join().unwrap().unwrap();
            });
        });
        assert!(job.minio.tree("run")["model"] == b"new");
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn group_with_a_name_that_cannot_be_a_key_gets_its_marker() {
    with_job(|job| {
        job.write(&["checkpoint_1/DONE", "checkpoint_1/b\n"]);
        assert_eq!(job.run().groups, paths(&["checkpoint_1"]));
        assert_eq!(
            job.minio.names("run"),
            ["checkpoint_1/.nodeferry/v1/file/b%0A", "checkpoint_1/DONE"]
        );
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn folder_that_its_marker_may_not_finish_is_held() {
    with_job(|mut job| {
        job.write(&["checkpoint_1/DONE", "checkpoint_2/DONE"]);
        job.scope.holds = job
            .scope
            .holds
            .clone()
            .finishing_only(paths(&["checkpoint_1"]).into_iter().collect());
        assert_eq!(job.run().held, paths(&["checkpoint_2"]));
        assert_eq!(job.minio.names("run"), ["checkpoint_1/DONE"]);
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn scoped_pass_sends_and_removes_links_and_empty_folders() {
    with_job(|mut job| {
        job.write(&["a/log"]);
        symlink("log", job.sandbox.path("driver/a/link")).unwrap();
        fs::create_dir(job.sandbox.path("driver/b")).unwrap();
        job.run();
        assert_eq!(
            job.minio.names("run"),
            [
                ".nodeferry/v1/folder/b",
                "a/.nodeferry/v1/link/link",
                "a/log"
            ]
        );
        job.scope.paths = Some(paths(&["a/link", "b/new"]));
        assert_eq!(job.outstanding(), [""; 0]);

        fs::remove_file(job.sandbox.path("driver/a/link")).unwrap();
        job.write(&["b/new"]);
        job.run();
        assert_eq!(job.minio.names("run"), ["a/log", "b/new"]);
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn deletion_waits_for_all_else_that_is_outstanding_but_a_log_that_grew() {
    with_job(|mut job| {
        job.options.purpose = Purpose::Job;
        job.write(&["old/weights", "train.log"]);
        job.run();
        fs::remove_file(job.sandbox.path("driver/old/weights")).unwrap();
        job.write(&["new/weights"]);
        job.scope.paths = Some(paths(&["old/weights"]));
        assert_eq!(job.run().deleted, 0);
        assert_eq!(job.outstanding(), ["old/weights"]);

        job.sandbox.write("driver/train.log", "train.log, and more");
        job.scope.paths = Some(paths(&["old/weights", "new"]));
        assert_eq!(job.run().deleted, 1);
        assert_eq!(
            job.minio.names("run"),
            [".nodeferry/v1/folder/old", "new/weights", "train.log"]
        );
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn group_loses_its_surplus_only_after_its_new_files_have_arrived() {
    with_job(|mut job| {
        job.write(&["checkpoint_1/DONE", "checkpoint_1/old"]);
        job.run();
        fs::remove_file(job.sandbox.path("driver/checkpoint_1/old")).unwrap();
        job.write(&["checkpoint_1/a"]);
        job.sandbox
            .write("driver/checkpoint_1/new", noise("new", 7 * MIB));
        job.interrupt(|job| {
            job.minio
                .names("run")
                .contains(&"checkpoint_1/a".to_owned())
        });
        assert_eq!(
            job.minio.names("run"),
            ["checkpoint_1/a", "checkpoint_1/old"]
        );
        job.run();
        assert_eq!(job.minio.names("run"), job.on_driver());
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn kept_version_goes_up_before_its_object_is_overwritten() {
    with_job(|mut job| {
        job.write(&["n/log"]);
        job.run();
        job.sandbox.write("driver/n/.nodeferry/replaced/a", "x");
        job.sandbox
            .write("driver/n/.nodeferry/replaced/log", noise("old", 7 * MIB));
        job.sandbox.write("driver/n/log", "new");
        job.scope.paths = Some(paths(&["n/log"]));
        job.interrupt(|job| job.minio.names("run").len() > 1);
        assert_eq!(job.minio.tree("run")["n/log"], b"n/log");
        job.run();
        assert_same_files(&files(&job.sandbox.path("driver")), &job.minio.tree("run"));
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn conflicting_version_is_outstanding_under_its_own_path_until_it_is_sent() {
    with_job(|mut job| {
        job.options.purpose = Purpose::Job;
        job.write(&["out/log"]);
        job.run();
        job.write(&["out/.nodeferry/conflicts/n/log"]);
        job.scope.paths = Some(paths(&["out/log"]));
        assert_eq!(job.outstanding(), ["out/log"]);
        assert_eq!(job.run().files, 1);
        assert_eq!(job.outstanding(), [""; 0]);
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn pruning_spares_a_changed_object_and_all_that_anothers_marker_vouches_for() {
    with_job(|job| {
        job.write(&[
            "checkpoint_1/DONE",
            "checkpoint_1/a",
            "checkpoint_1/b",
            "checkpoint_2/DONE",
            "checkpoint_2/a",
        ]);
        job.run();
        job.minio.put("run/checkpoint_1/b", "theirs");
        job.minio.put("run/checkpoint_2/DONE", "theirs");
        job.prune(Side::Destination, "checkpoint_1");
        job.prune(Side::Destination, "checkpoint_2");
        assert_eq!(
            job.minio.names("run"),
            ["checkpoint_1/b", "checkpoint_2/DONE", "checkpoint_2/a"]
        );
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn objects_whose_upload_was_never_recorded_are_still_known_as_ours() {
    with_job(|mut job| {
        job.write(&["checkpoint_1/DONE", "checkpoint_1/a"]);
        job.sandbox
            .write("driver/checkpoint_1/weights", noise("old", 7 * MIB));
        let ledgers = job.sandbox.path("state/ledgers");
        let when_killed = std::sync::OnceLock::new();
        job.interrupt(|job| {
            !job.minio.names("run").is_empty() && when_killed.set(files(&ledgers)).is_ok()
        });
        job.run();
        for (name, bytes) in when_killed.get().unwrap() {
            fs::write(ledgers.join(name), bytes).unwrap();
        }
        assert_eq!(job.run().files, 0);
        assert_eq!(job.prune(Side::Destination, "checkpoint_1").deleted, 3);
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn interrupted_download_resumes_unless_the_object_has_changed() {
    with_job(|mut job| {
        job.is_download = true;
        let size = 40 * MIB as u64;
        for (name, last) in [("same", "a"), ("changed", "b")] {
            job.minio
                .put(&format!("run/{name}"), &"a".repeat(size as usize));
            job.options.throttle = Some(Throttle::new(NonZeroU64::new(16 << 20).unwrap()));
            let cancel = Cancel::new();
            job.pass(&cancel, |pass| {
                thread::scope(|scope| {
                    let running = scope.spawn(|| pass.run());
                    wait_until("a part has come", || {
                        pass.progress.done_bytes.get() >= 8 << 20
                    });
                    cancel.cancel();
                    assert!(running.join().unwrap().is_err());
                });
            });
            job.options.throttle = None;
            if last != "a" {
                job.minio
                    .put(&format!("run/{name}"), &last.repeat(size as usize));
            }
            assert_eq!(job.run().data_bytes < size, last == "a", "{name}");
            assert!(
                fs::read(job.sandbox.path("driver").join(name)).unwrap()
                    == last.repeat(size as usize).as_bytes()
            );
        }
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn long_running_process_sees_what_another_has_pruned() {
    with_job(|job| {
        job.write(&["checkpoint_1/DONE", "checkpoint_1/a", "log"]);
        job.pass(&Cancel::new(), |first| {
            first.run().unwrap();
            job.prune(Side::Source, "checkpoint_1");
            assert_eq!(first.run().unwrap().deleted, 0);
        });
        assert_eq!(job.minio.names("run").len(), 3);
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn held_folder_stays_home_until_a_flush_sets_it_aside() {
    with_job(|mut job| {
        job.write(&[
            "log",
            "checkpoint_1/a",
            ".nodeferry/incomplete/checkpoint_2/a",
            ".nodeferry/conflicts/n/a",
        ]);
        job.scope.paths = Some(paths(&["checkpoint_1/a", "log"]));
        assert_eq!(job.run().held, paths(&["checkpoint_1"]));
        let kept = [
            ".nodeferry/conflicts/n/a",
            ".nodeferry/incomplete/checkpoint_2/a",
        ];
        assert_eq!(job.minio.names("run"), [kept[0], kept[1], "log"]);
        assert_eq!(job.outstanding(), ["checkpoint_1/a"]);

        (job.scope.paths, job.scope.copies_incomplete) = (None, true);
        job.run();
        assert_eq!(
            job.minio.names("run"),
            [
                kept[0],
                ".nodeferry/incomplete/checkpoint_1/a",
                kept[1],
                "log"
            ]
        );

        (job.scope.groups, job.scope.copies_incomplete) = (paths(&["checkpoint_1"]), false);
        job.run();
        assert_eq!(
            job.minio.names("run"),
            [kept[0], kept[1], "checkpoint_1/a", "log"]
        );
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn scoped_pass_touches_nothing_else_and_deletes_only_its_own() {
    with_job(|mut job| {
        job.write(&["trial_1/gone", "trial_1/log", "trial_10/gone"]);
        job.run();
        job.minio.put("run/trial_1/theirs", "x");
        for name in ["driver/trial_1/gone", "driver/trial_10/gone"] {
            fs::remove_file(job.sandbox.path(name)).unwrap();
        }
        job.write(&["trial_1/new", "trial_10/new"]);
        job.scope.paths = Some(paths(&["trial_1", "absent"]));
        assert_eq!(job.outstanding(), ["trial_1/gone", "trial_1/new"]);
        job.run();
        assert_eq!(
            job.minio.names("run"),
            [
                "trial_1/log",
                "trial_1/new",
                "trial_1/theirs",
                "trial_10/gone"
            ]
        );
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn folder_pruned_in_the_bucket_is_not_sent_again_until_it_changes() {
    with_job(|job| {
        job.write(&["checkpoint_1/DONE", "checkpoint_1/a", "checkpoint_10/DONE"]);
        job.run();
        assert_eq!(job.prune(Side::Destination, "checkpoint_1").deleted, 2);
        assert_eq!(job.run().files, 0);
        assert_eq!(job.minio.names("run"), ["checkpoint_10/DONE"]);

        job.write(&["checkpoint_1/b"]);
        job.run();
        assert_eq!(job.minio.names("run"), job.on_driver());
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn folder_pruned_on_the_driver_stays_in_the_bucket_and_loses_nothing_unsent() {
    with_job(|job| {
        job.write(&["old/a", "old/b", "older/a"]);
        job.run();
        job.sandbox.write("driver/old/b", "changed");
        assert_eq!(job.prune(Side::Source, "old").warnings.len(), 1);
        // A job's other hop has removed this one already.
        fs::remove_dir_all(job.sandbox.path("driver/older")).unwrap();
        job.pass(&Cancel::new(), |pass| pass.release(&paths(&["older"])))
            .unwrap();
        assert_eq!(job.on_driver(), ["old/a", "old/b"]);

        job.run();
        assert_eq!(job.minio.names("run"), ["old/a", "old/b", "older/a"]);
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn downloaded_group_appears_all_at_once_and_once_pruned_is_not_fetched_again() {
    with_job(|mut job| {
        job.is_download = true;
        for name in ["checkpoint_1/DONE", "checkpoint_1/a", "checkpoint_2/a"] {
            job.minio.put(&format!("run/{name}"), name);
        }
        job.minio
            .put("run/checkpoint_1/weights", &"x".repeat(7 * MIB));
        job.minio.put("run/log", "x");
        job.interrupt(|job| job.sandbox.path("driver/log").exists());
        assert_eq!(job.on_driver(), ["log"]);
        job.run();
        assert_eq!(
            job.on_driver(),
            [
                "checkpoint_1/DONE",
                "checkpoint_1/a",
                "checkpoint_1/weights",
                "log"
            ]
        );

        job.prune(Side::Destination, "checkpoint_1");
        assert_eq!(job.run().files, 0);
        assert!(!job.sandbox.path("driver/checkpoint_1").exists());
    });
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn object_that_the_first_release_recorded_is_still_ours_and_not_sent_again() {
    with_job(|job| {
        job.write(&["log"]);
        for name in ["shared.txt", "unrecorded.txt"] {
            job.sandbox.write(format!("driver/{name}"), "second\n");
            job.minio.put(&format!("run/{name}"), "second\n");
        }
        let identity = format!(
            "{}/results\0run\0{}",
            job.minio.endpoint(),
            job.sandbox.path("driver").display()
        );
        let record = format!(
            "state/records/{:.32}",
            blake3::hash(identity.as_bytes()).to_hex().as_str()
        );
        job.sandbox
            .write(record, include_bytes!("../../fixtures/0.1/bucket-record"));
        assert_eq!(job.run().files, 1);

        for name in ["driver/shared.txt", "driver/unrecorded.txt"] {
            fs::remove_file(job.sandbox.path(name)).unwrap();
        }
        job.run();
        assert_eq!(job.minio.names("run"), ["log", "unrecorded.txt"]);
    });
}
