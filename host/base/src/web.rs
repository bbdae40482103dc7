//! What buckets, registries and plugins' requests have in common as HTTP clients.

use reqwest::{Client, ClientBuilder, redirect};

const USER_AGENT: &str = concat!("nodeferry/", env!("CARGO_PKG_VERSION"));

/// It follows no redirect: only the caller knows where a credential may go.
pub fn client_builder() -> ClientBuilder {
    choose_cryptography();
    Client::builder()
        .user_agent(USER_AGENT)
        .redirect(redirect::Policy::none())
}

pub(crate) fn choose_cryptography() {
    // Fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring is the one provider of the workspace")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
