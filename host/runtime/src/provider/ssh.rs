//! What a provider says about SSH: how to reach a node, and where to keep its state.

use std::net::IpAddr;

use serde::Deserialize;

use super::Provider;
use crate::bindings::wit::provider_types as wit;
use crate::error::Failure;
use crate::grants::{SshPermit, permit_ssh};
use crate::node::{SshConnection, is_plain_name};
use crate::text::{quoted, sentence};

impl Provider {
    /// Call this before every connection over SSH. The failure's subject is the plugin.
    pub fn permit_ssh(&self, connection: &SshConnection) -> Result<SshPermit, Failure> {
        permit_ssh(
            self.grants().connect.ssh.as_ref(),
            self.credentials(),
            connection,
        )
    }

    /// Where it asks for its state to be kept, if not on this machine. Only a claim, as a node's connection is.
    pub fn state_host(&self) -> Option<&SshConnection> {
        self.state_host.as_deref()
    }
}

pub(super) fn connection(record: wit::SshConnection) -> Result<SshConnection, String> {
    let wit::SshConnection {
        host,
        port,
        user,
        key,
        container,
        extra,
    } = record;
    let checked = |what: &str, text: String, is_valid: fn(&str) -> bool| {
        if is_valid(&text) {
            Ok(text)
        } else {
            Err(format!("{} is not {what}", quoted(&text)))
        }
    };
    let is_host = |host: &str| is_plain_name(host) || host.parse::<IpAddr>().is_ok();
    // Accounts from a directory service have a domain.
    let is_user = |user: &str| {
        user.len() <= 253 && user.trim_start_matches('_').split('@').all(is_plain_name)
    };
    Ok(SshConnection {
        host: checked("a host's name or address", host, is_host)?,
        port: (port != 0).then_some(port),
        user: checked("a user's name", user, is_user)?,
        key: key
            .map(|key| checked("a credential's name", key, is_plain_name))
            .transpose()?,
        container: container
            .map(|name| checked("a container's name", name, is_plain_name))
            .transpose()?,
        is_fixed_host: extra.iter().any(|(key, _)| key == "fixed-host"),
    })
}

/// Reads `state-host` from the `extra` of a provider's traits.
pub(super) fn state_host(extra: &[(String, String)]) -> Result<Option<SshConnection>, String> {
    #[derive(Deserialize)]
    struct Written {
        host: String,
        #[serde(default)]
        port: u16,
        user: String,
        key: Option<String>,
    }

    let Some((_, json)) = extra.iter().find(|(key, _)| key == "state-host") else {
        return Ok(None);
    };
    let Written {
        host,
        port,
        user,
        key,
    } = serde_json::from_str(json).map_err(|error| sentence(&error.to_string()))?;
    let connection = connection(wit::SshConnection {
        host,
        port,
        user,
        key,
        container: None,
        extra: Vec::new(),
    })?;
    Ok(Some(SshConnection {
        is_fixed_host: true,
        ..connection
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(host: &str, user: &str, container: &str) -> bool {
        let host = host.into();
        let user = user.into();
        let container = Some(container.into());
        connection(wit::SshConnection {
            host,
            port: 22,
            user,
            key: None,
            container,
            extra: Vec::new(),
        })
        .is_ok()
    }

    #[test]
    fn no_word_can_be_an_option_or_mean_anything_to_a_shell() {
        assert!(accepts("gpu-1.example.com", "ec2-user", "ray_container"));
        assert!(accepts("fd00::7", "_build@example.com", "0"));
        for bad in [
            "", "-v", "a b", "a;b", "$(a)", "`a`", "a\n", "%h", "ssh://a", "a'b", "a@-v", "a,b",
        ] {
            assert!(
                !accepts(bad, "a", "a") && !accepts("a", bad, "a") && !accepts("a", "a", bad),
                "{bad:?}"
            );
        }
    }
}
