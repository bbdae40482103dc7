//! What all the work of one [`Host`](crate::Host) may use together.

use std::sync::Arc;

use nodeferry_base::size::spell_size;
use nodeferry_runtime::{Failure, Runtime, Share, Stock};
use nodeferry_sync::{Charge, Memory, Space};
use tokio::sync::Mutex;
use tokio::sync::Semaphore;

/// So that a small or a lowered quota of nodes stops no job.
const NODES_ALWAYS_FOLLOWED: u64 = 100;

/// The passes that run at once where no quota says. Each costs threads, and the memory of its listings.
static PASSES: Semaphore = Semaphore::const_new(128);

/// The default bounds only the passes. Clones draw on the same amounts.
#[derive(Clone, Default)]
pub struct Budget(Option<Arc<Bounds>>);

struct Bounds {
    share: Arc<Share>,
    transfers: Arc<Stock>,
    memory: Arc<Stock>,
    space: Arc<Space>,
    first_pass: Arc<Mutex<()>>,
}

impl Budget {
    pub fn new(
        share: Arc<Share>,
        transfers: Arc<Stock>,
        memory: Arc<Stock>,
        space: Arc<Space>,
    ) -> Self {
        Self(Some(Arc::new(Bounds {
            share,
            transfers,
            memory,
            space,
            first_pass: Arc::default(),
        })))
    }

    /// `runtime`, with its plugins held to this budget.
    pub(crate) fn runtime(&self, runtime: Runtime) -> Runtime {
        match &self.0 {
            Some(bounds) => runtime.sharing(Arc::clone(&bounds.share)),
            None => runtime,
        }
    }

    pub fn space(&self) -> Option<Arc<Space>> {
        self.0.as_ref().map(|bounds| Arc::clone(&bounds.space))
    }

    /// What listings, globs and replies are charged to.
    pub fn memory(&self) -> Option<Memory> {
        let stock = Arc::clone(&self.0.as_ref()?.memory);
        Some(Memory::new(move |bytes| match stock.try_lend(bytes) {
            Some(loan) => Ok(Arc::new(loan) as Charge),
            None => Err(format!(
                "over the quota `memory`: {} are in use, of {}, and {} more are needed. Copy fewer files at once, \
                 or use fewer patterns",
                spell_size(stock.used()),
                spell_size(stock.limit()),
                spell_size(bytes)
            )),
        }))
    }

    /// Each node of a job costs memory and threads, and a provider can list as many as it likes.
    pub fn check_followed(&self, nodes: usize) -> Result<(), Failure> {
        match self
            .0
            .as_ref()
            .map(|bounds| bounds.share.limits().nodes.max(NODES_ALWAYS_FOLLOWED))
        {
            Some(most) if nodes as u64 > most => Err(Failure::over_quota(
                "nodes",
                format!("a job would follow {nodes}, of {most}"),
                None,
            )),
            _ => Ok(()),
        }
    }

    /// Waits for a turn on a blocking thread. One pass may always run, or commands that never end
    /// could keep a flush from ever starting.
    pub async fn pass_turn(&self) -> Box<dyn Send + Sync> {
        let Some(Bounds {
            transfers,
            first_pass,
            ..
        }) = self.0.as_deref()
        else {
            return Box::new(PASSES.acquire().await);
        };
        tokio::select! {
            biased;
            first = Arc::clone(first_pass).lock_owned() => Box::new((transfers.force(1), first)),
            turn = transfers.take() => Box::new(turn),
        }
    }
}
