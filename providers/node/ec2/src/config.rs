//! The provider's config, and the grants and credentials that it implies.

use nodeferry_sdk::{Value, json};
use serde::{Deserialize, Serialize};

pub(crate) const AWS_CREDENTIAL: &str = "aws";
const SSH_CREDENTIAL: &str = "ssh";
const ACTIONS: [&str; 5] = [
    "ec2:CreateTags",
    "ec2:DescribeInstanceTypes",
    "ec2:DescribeInstances",
    "ec2:RunInstances",
    "ec2:TerminateInstances",
];

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    pub(crate) region: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) profile: Option<String>,
    pub(crate) use_internal_ips: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ssh_user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ssh_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ssh_private_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) container: Option<String>,
}

pub(crate) fn schema() -> Value {
    let text =
        |description: &str| json!({"type": "string", "minLength": 1, "description": description});
    json!({
        "type": "object",
        "additionalProperties": false,
        "required": ["region"],
        "properties": {
            "region": {"type": "string", "pattern": "^[a-z0-9-]+$", "description": "Such as us-east-1."},
            "endpoint": {
                "type": "string",
                "pattern": "^https?://[^/@?#*]+/?$",
                "description": "In place of the region's own, as https://HOST[:PORT].",
            },
            "profile": text("The AWS profile to sign with. By default, AWS's usual chain."),
            "use_internal_ips": {
                "type": "boolean",
                "description": "Connects to a node's private address, and not its public one.",
            },
            "ssh_user": text("By default, ubuntu."),
            "ssh_port": {"type": "integer", "minimum": 1, "maximum": 65535, "description": "By default, OpenSSH chooses."},
            "ssh_private_key": text("The key's file. By default, OpenSSH chooses."),
            "container": text("A Docker container on each node to run commands in."),
        },
    })
}

impl Config {
    pub(crate) fn typical() -> Self {
        Self {
            region: "*".to_owned(),
            ..Self::default()
        }
    }

    pub(crate) fn endpoint(&self) -> String {
        let domain = if self.region.starts_with("cn-") {
            "amazonaws.com.cn"
        } else {
            "amazonaws.com"
        };
        self.endpoint
            .clone()
            .unwrap_or_else(|| format!("https://ec2.{}.{domain}", self.region))
    }

    /// An IPv6 address keeps its brackets.
    fn host(&self) -> String {
        let endpoint = self.endpoint();
        let authority = endpoint.split('/').nth(2).unwrap_or_default();
        let without_port = authority
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'));
        without_port.map_or(authority, |(host, _)| host).to_owned()
    }

    pub(crate) fn ssh_user(&self) -> &str {
        self.ssh_user.as_deref().unwrap_or("ubuntu")
    }

    pub(crate) fn ssh_key(&self) -> Option<&'static str> {
        self.ssh_private_key.as_ref().map(|_| SSH_CREDENTIAL)
    }

    /// A VPC may number its machines from a public range.
    fn ssh_hosts(&self) -> Value {
        if self.use_internal_ips {
            json!(["private", "public"])
        } else {
            json!(["public"])
        }
    }

    pub(crate) fn grants(&self) -> Value {
        // Inside a VPC with an interface endpoint, even EC2's own name leads to a private address.
        let addresses = match self.endpoint {
            None => json!(["public", "private"]),
            Some(_) => json!(["public", "private", "localhost", self.host()]),
        };
        let ssh = json!({"hosts": self.ssh_hosts(), "users": [self.ssh_user()], "keys": self.ssh_key().as_slice()});
        json!({
            "http": [{"url": self.endpoint(), "credentials": [AWS_CREDENTIAL], "addresses": addresses}],
            "connect": {"ssh": ssh},
        })
    }

    pub(crate) fn credentials(&self) -> Value {
        let mut credentials = json!({AWS_CREDENTIAL: {
            "aws": {"profile": self.profile, "region": self.region, "actions": ACTIONS},
            "hosts": [self.host()],
            "allow_http": self.endpoint().starts_with("http:"),
        }});
        if let Some(path) = &self.ssh_private_key {
            credentials[SSH_CREDENTIAL] = json!({"ssh_key": path, "hosts": self.ssh_hosts()});
        }
        credentials
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_credential_is_bound_to_the_endpoint_alone() {
        for (region, endpoint, host, plain) in [
            ("eu-west-1", None, "ec2.eu-west-1.amazonaws.com", false),
            ("cn-north-1", None, "ec2.cn-north-1.amazonaws.com.cn", false),
            ("a", Some("https://ec2.test:8443/"), "ec2.test", false),
            ("a", Some("http://[::1]:5000"), "[::1]", true),
            ("a", Some("http://[::1]"), "[::1]", true),
        ] {
            let config = Config {
                region: region.into(),
                endpoint: endpoint.map(Into::into),
                ..Config::default()
            };
            let aws = &config.credentials()["aws"];
            assert_eq!(
                (&aws["hosts"], &aws["allow_http"]),
                (&json!([host]), &json!(plain))
            );
        }
    }
}
