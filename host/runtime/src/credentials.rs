//! The config's `credentials`: where each secret is, and where it may go. The embedder reads the secrets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use http::HeaderName;
use serde::{Deserialize, Deserializer};

use crate::grants::host::{HostPattern, matches_wildcard};
use crate::text::quoted;

/// By the names that plugins use for them.
pub type Credentials = BTreeMap<String, Credential>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Credential {
    pub secret: Secret,
    pub hosts: Vec<HostPattern>,
    /// Whether it may be sent without TLS.
    pub allow_http: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Secret {
    /// The whole value of `header`, or with none a bearer token.
    Token {
        source: TokenSource,
        header: Option<HeaderName>,
    },
    Aws(AwsSigning),
    /// The file of a private key.
    SshKey(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenSource {
    Variable(String),
    File(PathBuf),
}

/// Signature Version 4, with keys from AWS's usual chain.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsSigning {
    pub profile: Option<String>,
    /// If none, the one in the host's name, or else the profile's.
    pub region: Option<String>,
    /// As in an IAM policy, `ec2:Describe*`, and all of one service.
    actions: Vec<String>,
}

impl AwsSigning {
    /// What signatures are scoped to, so that no other service takes them.
    pub fn service(&self) -> &str {
        self.actions
            .first()
            .and_then(|action| action.split_once(':'))
            .map_or("", |(service, _)| service)
    }

    /// `action` is a name without its service.
    pub(crate) fn allows(&self, action: &str) -> bool {
        let action = format!("{}:{action}", self.service());
        self.actions
            .iter()
            .any(|pattern| matches_wildcard(pattern, &action))
    }

    fn check(&self) -> Result<(), String> {
        let service = self.service();
        let is_word = |text: &str, also: u8| {
            !text.is_empty()
                && text
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == also)
        };
        let is_action = |action: &String| {
            action
                .split_once(':')
                .is_some_and(|(prefix, name)| prefix == service && is_word(name, b'*'))
        };
        if !is_word(service, b'-') || !self.actions.iter().all(is_action) {
            return Err(
                "`actions` must list actions of one service, as in [ec2:RunInstances, ec2:Describe*]".into(),
            );
        }
        match &self.region {
            Some(region) if !is_word(region, b'-') => Err(format!(
                "{} is not a region, such as us-east-1",
                quoted(region)
            )),
            _ => Ok(()),
        }
    }
}

impl Credential {
    /// Whether it may go to `host`, wherever that name leads.
    pub(crate) fn names(&self, host: &str) -> bool {
        self.hosts.iter().any(|pattern| pattern.names(host))
    }

    /// Whether it may go to `address`, which `host` resolved to.
    pub(crate) fn is_bound_to(&self, host: &str, address: IpAddr) -> bool {
        self.hosts
            .iter()
            .any(|pattern| pattern.names(host) || pattern.holds(address))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    env: Option<String>,
    file: Option<PathBuf>,
    #[serde(default, deserialize_with = "header")]
    header: Option<HeaderName>,
    aws: Option<AwsSigning>,
    ssh_key: Option<PathBuf>,
    hosts: Vec<HostPattern>,
    #[serde(default)]
    allow_http: bool,
}

fn header<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<HeaderName>, D::Error> {
    // The text is not quoted: it may be a whole header, with its secret.
    let name = String::deserialize(deserializer)?.parse();
    name.map(Some)
        .map_err(|_| serde::de::Error::custom("write only the header's name, as in X-Api-Key"))
}

impl TryFrom<Written> for Credential {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written {
            env,
            file,
            header,
            aws,
            ssh_key,
            hosts,
            allow_http,
        } = written;
        let secret = match (env, file, aws, ssh_key) {
            (Some(name), None, None, None) => Secret::Token {
                source: TokenSource::Variable(name),
                header,
            },
            (None, Some(path), None, None) => Secret::Token {
                source: TokenSource::File(path),
                header,
            },
            (None, None, ..) if header.is_some() => {
                return Err("`header` goes with `env` or `file`".into());
            }
            (None, None, Some(aws), None) => aws.check().map(|()| Secret::Aws(aws))?,
            (None, None, None, Some(path)) => Secret::SshKey(path),
            _ => {
                return Err(
                    "a credential needs exactly one of `env`, `file`, `aws` and `ssh_key`".into(),
                );
            }
        };
        if hosts.is_empty() {
            return Err("`hosts` must name the hosts that the credential may go to".into());
        }
        Ok(Self {
            secret,
            hosts,
            allow_http,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_credential_has_one_secret_and_some_hosts() {
        for (written, fault) in [
            (json!({"env": "A"}), "hosts"),
            (json!({"env": "A", "hosts": []}), "`hosts` must name"),
            (json!({"hosts": ["a.test"]}), "exactly one of"),
            (
                json!({"env": "A", "file": "a", "hosts": ["a.test"]}),
                "exactly one of",
            ),
            (
                json!({"ssh_key": "a", "header": "A", "hosts": ["a.test"]}),
                "goes with",
            ),
            (
                json!({"env": "A", "header": "Key: hunter2", "hosts": ["a.test"]}),
                "only the header's name",
            ),
            (
                json!({"aws": {"actions": []}, "hosts": ["a.test"]}),
                "of one service",
            ),
            (
                json!({"aws": {"actions": ["ec2:A", "iam:B"]}, "hosts": ["a.test"]}),
                "of one service",
            ),
        ] {
            let error = from_value::<Credential>(written).unwrap_err().to_string();
            assert!(
                error.contains(fault) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
