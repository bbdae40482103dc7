//! Kubernetes: one identity's connection to an API server, and exec on its pods.

mod api;
mod client;
mod credential_plugin;
mod exec;
mod identity;
mod kubeconfig;
mod oidc;
mod pod;
mod recent;
mod session;
mod tls;
mod token;

pub use api::Api;
pub use identity::{Impersonation, Principal};
pub use kubeconfig::{Audience, Settings, Target};
pub use oidc::finish_renewals;
pub use pod::{LogOptions, PodAddress, PodTransport};
