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

/// `error`, then what caused it, and so on.
pub(crate) fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

/// The innermost cause, which is the one that says what happened.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    quote(&causes(error).last().unwrap_or(error).to_string())
}

/// Shortens a server's text and makes it safe for a terminal.
pub(crate) fn quote(text: &str) -> String {
    let text = text.trim().trim_end_matches('.');
    nodeferry_sync::printable(&text.as_bytes()[..text.floor_char_boundary(300)])
}
