//! One job while it runs: its lanes and its standing rules.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nodeferry_runtime::policy::Hop;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::event::Event;
use super::lane::Lane;
use super::link::{Far, LazyLedger, Link};
use super::meter::Meter;
use super::orders::{Orders, Prunes};
use super::paths::Paths;
use super::pilot::Mail;
use super::plan::Plan;
use super::rules::{Rules, Whole};
use super::status::{HopStatus, JobStatus, LaneId};
use crate::state::private_folder;
use crate::{Cluster, Result};

/// How long `status` waits for a node or a bucket to say what it has outstanding.
const STATUS_PATIENCE: Duration = Duration::from_secs(10);

/// What the jobs of one process share.
pub(super) struct Context {
    pub cluster: Arc<Cluster>,
    pub mode: Mode,
    pub events: Box<dyn Fn(Event) + Send + Sync>,
    /// Ends everything, passes under way too.
    pub halt: CancellationToken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Watch,
    /// No pass runs but those of a flush.
    Flush,
    /// The same, for jobs that the running watch lacks. The records are left to it.
    FlushBesideWatch,
    /// No pass runs at all, and no policy.
    Status,
}

pub(super) struct Job {
    pub context: Arc<Context>,
    pub plan: Plan,
    /// Never taken while a lane's state is held, nor the reverse.
    pub state: Mutex<JobState>,
    pub pilot: tokio::sync::Mutex<Option<JoinHandle<Option<()>>>>,
    pub tidying: tokio::sync::Mutex<()>,
    pub tidy_wanted: Notify,
    /// The ledger of the root, for nodes that share it.
    pub ledger: Arc<LazyLedger>,
    /// Ends the job's tasks. Passes under way finish first.
    pub stop: CancellationToken,
    pub rescue_wanted: Notify,
    pub save_wanted: Notify,
    pub record: tokio::sync::Mutex<PathBuf>,
}

#[derive(Default)]
pub(super) struct JobState {
    pub lanes: BTreeMap<LaneId, Arc<Lane>>,
    /// The last word on lanes that are not running: those of an earlier process, and of nodes now gone.
    pub past: BTreeMap<LaneId, HopStatus>,
    pub rules: Rules,
    pub whole: Whole,
    pub mailbox: Option<mpsc::Sender<Mail>>,
    pub wants_changes: bool,
    pub policy_failure: Option<(String, Instant)>,
    pub clock: Option<SystemTime>,
    /// Where finished folders have arrived since the policy last heard what is settled.
    pub unsettled: Paths,
    pub prunes: Prunes,
    pub sent: Meter,
}

impl Job {
    /// Picks up where the last process left off. The job has no node and no policy yet.
    pub(super) fn start(context: &Arc<Context>, plan: Plan) -> Result<Arc<Self>> {
        let host = context.cluster.host();
        let file = context.cluster.config().file.clone();
        plan.check_root(file.as_deref().unwrap_or(host.environment().current_folder()))?;
        let record = private_folder(context.cluster.folder()?.join("jobs"))?.join(plan.record_name());
        let state = JobState::recorded(&record, &plan)?;
        let job = Arc::new(Self {
            context: Arc::clone(context),
            plan,
            state: Mutex::new(state),
            pilot: Default::default(),
            tidying: Default::default(),
            tidy_wanted: Notify::new(),
            ledger: LazyLedger::new(host.state().ledgers()?),
            stop: context.halt.child_token(),
            rescue_wanted: Notify::new(),
            save_wanted: Notify::new(),
            record: record.into(),
        });
        if let Some((hop, url)) = job.plan.bucket.clone() {
            let far = Far::Bucket(host.bucket(url)?);
            job.open_lane(
                LaneId { hop, node: None },
                Link { hop, driver: job.plan.root.clone(), far, host: Arc::clone(host) },
            );
        }
        if context.mode == Mode::Watch {
            job.spawn(Arc::clone(&job).keep_saved());
            job.spawn(Arc::clone(&job).keep_tidy());
            job.spawn(Arc::clone(&job).stand_in_for_policy());
        }
        Ok(job)
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<Option<()>> {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task).in_current_span())
    }

    /// Stops it, and its passes under way too. A later pass takes up what they had half copied.
    pub(super) fn abort(&self) {
        self.stop.cancel();
        for lane in self.lanes() {
            lane.urgent.cancel_pass();
            lane.bulk.cancel_pass();
        }
    }

    pub(super) fn report(&self, event: Event) {
        (self.context.events)(event);
    }

    pub(super) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.state.lock().lanes.values().cloned().collect()
    }

    pub(super) fn upload(&self) -> Option<Arc<Lane>> {
        self.state.lock().lanes.get(&LaneId { hop: Hop::DriverToBucket, node: None }).cloned()
    }

    /// Takes the place of any lane of the same name.
    pub(super) fn open_lane(self: &Arc<Self>, id: LaneId, link: Link) {
        let mut state = self.state.lock();
        let lane = Lane::new(id.clone(), link, state.past.remove(&id), self.stop.child_token());
        state.lanes.insert(id, Arc::clone(&lane));
        let wants_changes = state.wants_changes;
        drop(state);
        if let Some(node) = &lane.id.node {
            self.report(Event::NodeJoined { job: self.plan.name().to_owned(), node: node.clone() });
            self.tell(nodeferry_runtime::policy::Event::NodeJoined(node.clone()));
        }
        if self.context.mode == Mode::Watch {
            for urgent in [true, false] {
                let serve = Arc::clone(self).serve(Arc::clone(&lane), urgent);
                tokio::spawn(self.context.halt.clone().run_until_cancelled_owned(serve).in_current_span());
            }
            self.set_following(&lane, wants_changes);
        }
        self.save_soon();
    }

    /// Does all of it or nothing. The holds in force are added to if `keep_holds`, or else replaced.
    pub(super) fn obey(self: &Arc<Self>, orders: Orders, keep_holds: bool) -> Result<()> {
        let Orders { transfers, mut holds, prunes } = orders;
        let mut state = self.state.lock();
        if keep_holds {
            holds.extend(state.rules.holds.iter().cloned());
        }
        if holds != state.rules.holds {
            state.rules = Rules::new(holds, self.plan.depth_of_nodes())?;
            let job = Arc::clone(self);
            self.spawn(async move { job.save().await });
        }
        drop(state);
        self.lanes().iter().for_each(|lane| lane.ask(&transfers));
        self.prune_soon(prunes);
        Ok(())
    }

    /// Asks each lane that nobody follows what it has outstanding.
    pub(super) async fn survey_unknown(&self) {
        let is_unknown = |lane: &Arc<Lane>| {
            let state = lane.state.lock();
            state.following.is_none() && state.is_listed()
        };
        let lanes: Vec<_> = self.lanes().into_iter().filter(is_unknown).collect();
        let surveys = futures::future::join_all(lanes.iter().map(|lane| self.survey(lane)));
        _ = tokio::time::timeout(STATUS_PATIENCE, surveys).await;
    }

    /// All of it but what only the supervisor knows.
    pub(super) fn status(&self) -> JobStatus {
        let (watching, sent) = (self.context.mode == Mode::Watch, self.state.lock().sent);
        let lag = self.lanes().iter().filter_map(|lane| lane.state.lock().lag()).max();
        JobStatus {
            job: self.plan.name().to_owned(),
            watching,
            policy_error: self.policy_error(),
            hops: self.hops(),
            lag_seconds: lag.map(|lag| lag.as_millis() as f64 / 1e3),
            sent_files: sent.files,
            sent_bytes: sent.bytes,
            bytes_per_second: sent.rate(Instant::now()).round() as u64,
            ..JobStatus::default()
        }
    }

    pub(super) fn hops(&self) -> Vec<HopStatus> {
        let mut hops = self.state.lock().past.clone();
        for lane in self.lanes() {
            hops.entry(lane.id.clone()).or_insert_with(|| lane.status());
        }
        hops.into_values().collect()
    }
}
