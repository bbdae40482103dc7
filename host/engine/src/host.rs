use std::sync::Arc;

use nodeferry_runtime::Runtime;
use nodeferry_transport::kubernetes::{Api, Settings};

use crate::{Environment, StateFolder};

/// What one user's clusters share: credentials, state and compiled plugins.
pub struct Host {
    environment: Environment,
    runtime: Runtime,
    state: StateFolder,
    kubernetes: Arc<Api>,
}

impl Host {
    /// Touches neither disk nor network.
    pub fn new(
        environment: Environment,
        runtime: Runtime,
        state: StateFolder,
        kubernetes: Settings,
    ) -> Arc<Self> {
        Arc::new(Self { environment, runtime, state, kubernetes: Arc::new(Api::new(kubernetes)) })
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub fn state(&self) -> &StateFolder {
        &self.state
    }

    pub(crate) fn kubernetes(&self) -> &Arc<Api> {
        &self.kubernetes
    }
}
