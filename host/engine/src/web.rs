//! What buckets, registries and plugins' requests have in common as HTTP clients.

use reqwest::{Client, ClientBuilder, redirect};

const USER_AGENT: &str = concat!("nodeferry/", env!("CARGO_PKG_VERSION"));

/// It follows no redirect: only the caller knows where a credential may go.
pub fn client_builder() -> ClientBuilder {
    // Fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring is the one provider of the workspace")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Client::builder().user_agent(USER_AGENT).redirect(redirect::Policy::none())
}

/// What happened, ready to stand in a message.
pub(crate) fn quoted_cause(error: &dyn std::error::Error) -> String {
    quote(&nodeferry_transport::root_cause(error))
}

/// Shortens a server's text and makes it safe for a terminal.
pub(crate) fn quote(text: &str) -> String {
    let text = text.trim().trim_end_matches('.');
    nodeferry_sync::printable(&text.as_bytes()[..text.floor_char_boundary(300)])
}
