//! What a user must agree to before a provider is checked.

use nodeferry_base::{Error, Result};
use nodeferry_cluster::Config;
use nodeferry_cluster::config::consent::ConsentRequest;
use nodeferry_kit::check::ProviderCheck;
use nodeferry_runtime::Grants;

use super::subject::Subject;
use crate::output;
use crate::session::Session;

/// Asks before nodes are made, and before a plugin gets the grants of a file that may have come with it.
/// A provider that calls itself read-only can still send a secret away.
pub(super) fn obtain(check: &ProviderCheck, subject: &Subject, session: &Session) -> Result<()> {
    let unchosen = subject.file().filter(|_| !session.names_file());
    let mut deeds = Vec::new();
    if let Some(gifts) =
        unchosen.and_then(|config| gifts(config, check.provider().grants(), session))
    {
        gifts.to_string().lines().for_each(output::note);
        deeds.push("use all that".to_owned());
    }
    if !check.provider().is_read_only() {
        deeds.push(format!(
            "create real nodes, {} at a time, and then terminate them",
            ProviderCheck::MOST_NODES
        ));
    }
    if deeds.is_empty() {
        return Ok(());
    }
    match output::confirm(&format!(
        "Have plugin {} {}?",
        subject.plugin.name(),
        deeds.join(", ")
    )) {
        Some(true) => Ok(()),
        Some(false) => Err(Error::failure("nothing was checked")),
        None => Err(Error::usage(
            "there was no answer, so nothing was checked. Pass --yes to skip the question",
        )),
    }
}

/// None without grants, since nothing can then leave the plugin.
fn gifts(config: &Config, grants: &Grants, session: &Session) -> Option<ConsentRequest> {
    ConsentRequest::of(config, grants, &session.environment)
        .filter(|request| *grants != Grants::default() && !request.deeds.is_empty())
}
