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
use super::sightings::Sightings;
use super::status::{HopState, HopStatus, JobStatus, LaneId, Time};
use crate::state::private_folder;
use crate::{Cluster, Error, Result};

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
    /// The file of its nodes' accounts, which every process that runs the job shares.
    pub accounts: PathBuf,
}

#[derive(Default)]
pub(super) struct JobState {
    pub lanes: BTreeMap<LaneId, Arc<Lane>>,
    /// The last word on lanes that are not running: those of an earlier process, and of nodes now gone.
    pub past: BTreeMap<LaneId, HopStatus>,
    pub rules: Rules,
    pub whole: Whole,
    pub sightings: Sightings,
    pub mailbox: Option<mpsc::Sender<Mail>>,
    pub wants_changes: bool,
    pub policy_failure: Option<(String, Instant)>,
    /// The time that the policy was last told, and when.
    pub clock: Option<(SystemTime, Instant)>,
    /// Whether the source has ever existed, on any node.
    pub source_found: bool,
    /// Set while the provider cannot list the nodes.
    pub listing_error: Option<(String, Time)>,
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
        let folder = private_folder(context.cluster.folder()?.join("jobs"))?;
        let record = folder.join(plan.record_name());
        // Under another selector, a node that is not listed has not ended.
        let selector =
            blake3::hash(context.cluster.config().selection.selector.as_deref().unwrap_or("").as_bytes());
        let accounts = record.with_extension(format!("nodes-{:.8}.json", selector.to_hex().as_str()));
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
            accounts,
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

    /// Asks each lane how it stands. One that does not answer in time shows as failing.
    pub(super) async fn check_lanes(&self) {
        let check = async |lane: Arc<Lane>| {
            if tokio::time::timeout(STATUS_PATIENCE, self.check(&lane)).await.is_err() {
                let seconds = STATUS_PATIENCE.as_secs();
                lane.state
                    .lock()
                    .unanswered(&Error::failure(format!("it did not say within {seconds} s how it stands")));
            }
        };
        let lanes = self.lanes().into_iter().filter(|lane| lane.state.lock().is_listed());
        futures::future::join_all(lanes.map(check)).await;
    }

    /// A lane that is followed knows what is outstanding, for as long as its node answers.
    async fn check(&self, lane: &Arc<Lane>) {
        let is_known = {
            let state = lane.state.lock();
            state.following.is_some() && (state.is_surveyed || state.look_failed)
        };
        let answer = if is_known {
            lane.link.incarnation().await.map(drop)
        } else {
            self.look(lane, Paths::All, &Paths::default()).await
        };
        match answer {
            Ok(()) => lane.state.lock().is_unanswered = false,
            Err(error) => lane.state.lock().unanswered(&error),
        }
    }

    /// All of it but what only the supervisor knows.
    pub(super) fn status(&self) -> JobStatus {
        let (watching, sent) = (self.context.mode == Mode::Watch, self.state.lock().sent);
        let source_found = self.state.lock().source_found;
        let lag = self.lanes().iter().filter_map(|lane| lane.state.lock().lag()).max();
        JobStatus {
            job: self.plan.name().to_owned(),
            watching,
            policy_error: self.policy_error(),
            hops: self.hops().into_iter().chain(self.unlisted()).collect(),
            source_found,
            lag_seconds: lag.map(|lag| lag.as_millis() as f64 / 1e3),
            sent_files: sent.files,
            sent_bytes: sent.bytes,
            bytes_per_second: sent.rate(Instant::now()).round() as u64,
            ..JobStatus::default()
        }
    }

    /// While the provider cannot list the nodes, those that are not running here are out of sight.
    pub(super) fn listing_failed(&self, error: &Error) {
        let failure = (format!("cannot list the nodes: {error}"), Time::now());
        let mut state = self.state.lock();
        for hop in state.past.values_mut().filter(|hop| matches!(hop.state, HopState::Ok | HopState::Waiting))
        {
            hop.state = HopState::Failing;
        }
        state.listing_error = Some(failure);
    }

    /// Stands for the nodes that may have come since the provider last answered.
    fn unlisted(&self) -> Option<HopStatus> {
        let (error, time) = self.state.lock().listing_error.clone()?;
        Some(HopStatus {
            lane: LaneId { hop: *self.plan.job.hops.first()?, node: None },
            state: HopState::Failing,
            last_success: None,
            outstanding: None,
            last_error: Some(error),
            last_error_at: Some(time),
        })
    }

    pub(super) fn hops(&self) -> Vec<HopStatus> {
        let mut hops = self.state.lock().past.clone();
        for lane in self.lanes() {
            hops.entry(lane.id.clone()).or_insert_with(|| lane.status());
        }
        hops.into_values().collect()
    }
}
