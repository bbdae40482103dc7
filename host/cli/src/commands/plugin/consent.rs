//! What a user must agree to before a provider is checked.

use nodeferry_engine::check::ProviderCheck;
use nodeferry_engine::{Config, Error, Result};
use nodeferry_runtime::{Credential, PluginSource, Secret, TokenSource};
use serde_json::json;

use super::subject::Subject;
use crate::output;
use crate::session::Session;

/// Asks before nodes are made, and before a plugin gets the grants of a file that may have come with it.
/// A provider that calls itself read-only can still send a secret away.
pub(super) fn obtain(check: &ProviderCheck, subject: &Subject, session: &Session) -> Result<()> {
    let is_built_in = matches!(subject.plugin.source(), PluginSource::BuiltIn(_));
    let unchosen = subject.file().filter(|_| !is_built_in && !session.names_file());
    let mut deeds = Vec::new();
    if let Some(gifts) = unchosen.and_then(gifts) {
        output::note(gifts);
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
    match output::confirm(&format!("Have plugin {} {}?", subject.plugin.name(), deeds.join(", "))) {
        Some(true) => Ok(()),
        Some(false) => Err(Error::failure("nothing was checked")),
        None => {
            Err(Error::usage("there was no answer, so nothing was checked. Pass --yes to skip the question"))
        }
    }
}

/// None without grants, since nothing can then leave the plugin.
fn gifts(config: &Config) -> Option<String> {
    let (file, grants) = (config.file.as_ref()?, config.provider.grants.as_ref()?);
    let mut lines =
        vec![format!("{} gives the plugin:", file.display()), format!("the grants {}", json!(grants))];
    if grants.connect.local {
        lines.push("local nodes, which can run any command as you".to_owned());
    }
    for (name, Credential { secret, hosts, .. }) in &config.credentials {
        lines.push(format!("the credential {name}: {}, for {}", origin(secret), json!(hosts)));
    }
    lines.extend(config.included.iter().map(|source| format!("the text of {source}")));
    Some(lines.iter().map(|line| output::escape(line)).collect::<Vec<_>>().join("\n"))
}

fn origin(secret: &Secret) -> String {
    match secret {
        Secret::Token { source: TokenSource::Variable(name), .. } => format!("the variable {name}"),
        Secret::Token { source: TokenSource::File(path), .. } => format!("the file {}", path.display()),
        Secret::SshKey(path) => format!("the SSH key {}", path.display()),
        Secret::Aws(signing) => format!("your AWS keys, to sign requests to {}", signing.service()),
    }
}
