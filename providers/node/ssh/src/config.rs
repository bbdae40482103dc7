//! The pool, as its user describes it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use nodeferry_sdk::provider::{Connection, Node, NodeState, SshConnection};
use nodeferry_sdk::{Error, Result, Value, json};
use serde::{Deserialize, Deserializer, Serialize};

/// The name of the credential that `key_file` implies.
const IMPLIED_KEY: &str = "ssh";

#[derive(Serialize, Deserialize)]
pub(crate) struct Pool {
    #[serde(deserialize_with = "machines")]
    pub(crate) hosts: Vec<Machine>,
    user: String,
    port: Option<u16>,
    key: Option<String>,
    key_file: Option<String>,
    container: Option<String>,
    state_host: Option<String>,
    #[serde(default)]
    use_external: bool,
    #[serde(default)]
    use_internal: bool,
    #[serde(default)]
    pub(crate) adopt: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Machine {
    host: String,
    name: Option<String>,
    port: Option<u16>,
    user: Option<String>,
    internal: Option<String>,
    external: Option<String>,
}

fn machines<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<Vec<Machine>, D::Error> {
    let machine = |entry| match entry {
        Value::String(host) => Ok(Machine {
            host,
            ..Machine::default()
        }),
        entry => Machine::deserialize(entry).map_err(serde::de::Error::custom),
    };
    Vec::<Value>::deserialize(deserializer)?
        .into_iter()
        .map(machine)
        .collect()
}

/// The schema allows no null for a key that is not set.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(entries) => {
            entries.retain(|_, value| !value.is_null());
            entries.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn is_address(text: &str) -> bool {
    text.parse::<IpAddr>().is_ok()
}

fn is_plain(text: &str) -> bool {
    text.len() <= 240
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl Machine {
    /// Its id as a node.
    pub(crate) fn id(&self) -> String {
        self.name.clone().unwrap_or_else(|| {
            let port = self.port.map(|port| format!("-{port}")).unwrap_or_default();
            let prefix = if self.host.contains(':') { "ip6-" } else { "" };
            format!("{prefix}{}{port}", self.host.replace(':', "-"))
        })
    }

    fn internal(&self) -> Option<String> {
        self.internal
            .clone()
            .or_else(|| is_address(&self.host).then(|| self.host.clone()))
    }
}

impl Pool {
    /// What claims know a machine by. It is the same in every config, whatever the machine is called
    /// there and however it is reached.
    pub(crate) fn place(&self, machine: &Machine) -> String {
        let host = match machine.host.parse::<IpAddr>() {
            Ok(address) => address.to_canonical().to_string(),
            Err(_) => machine.host.trim_end_matches('.').to_ascii_lowercase(),
        };
        format!("{host}:{}", machine.port.or(self.port).unwrap_or(22))
    }

    pub(crate) fn connection(&self, machine: &Machine) -> SshConnection {
        let external = machine.external.as_ref().filter(|_| self.use_external);
        let internal = machine.internal.as_ref().filter(|_| self.use_internal);
        let host = external.or(internal).unwrap_or(&machine.host);
        let connection = SshConnection {
            port: machine.port.or(self.port).unwrap_or(0),
            key: self.key().map(str::to_owned),
            container: self.container.clone(),
            ..SshConnection::new(machine.user.as_ref().unwrap_or(&self.user), host)
        };
        // An adopted machine may be a cloud's, whose address passes to another. Its name keeps its key.
        if self.adopt {
            connection
        } else {
            connection.fixed_host()
        }
    }

    pub(crate) fn node(&self, machine: &Machine) -> Node {
        Node {
            internal_addresses: machine.internal().into_iter().collect(),
            external_addresses: machine.external.iter().cloned().collect(),
            connection: Some(Connection::Ssh(self.connection(machine))),
            ..Node::new(machine.id(), NodeState::Running)
        }
    }

    pub(crate) fn to_config(&self) -> Result<Value> {
        let mut config = serde_json::to_value(self)?;
        drop_nulls(&mut config);
        Ok(config)
    }

    /// A head is inside the cluster's network. Each `host` stays, since the claims go by it.
    pub(crate) fn to_config_for_head(&self) -> Result<Value> {
        let mut config = self.to_config()?;
        (config["use_external"], config["use_internal"]) = (json!(false), json!(true));
        Ok(config)
    }

    /// The machine that a config means by `word`.
    pub(crate) fn find(&self, word: &str) -> Result<&Machine> {
        let named = self.hosts.iter().find(|machine| machine.id() == word);
        let mut at_host = self.hosts.iter().filter(|machine| machine.host == word);
        named
            .or(at_host.next().filter(|_| at_host.next().is_none()))
            .ok_or_else(|| {
                let ids: Vec<String> = self.hosts.iter().map(Machine::id).collect();
                Error::invalid_config(format!(
                    "{word} is not one of the pool's `hosts`: {}",
                    ids.join(", ")
                ))
            })
    }

    /// It has no default among several, since reordering them would then lose every claim.
    pub(crate) fn state_host(&self) -> Result<&Machine> {
        match (&self.state_host, &self.hosts[..]) {
            (Some(word), _) => self.find(word),
            (None, [only]) => Ok(only),
            (None, _) => Err(Error::invalid_config(
                "set `state_host` to the one of the `hosts` that keeps the pool's claims. Every config for \
                 this pool must name the same",
            )),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.key.is_some() && self.key_file.is_some() {
            return Err(Error::invalid_config("set `key` or `key_file`, not both"));
        }
        if self.use_external && self.use_internal {
            return Err(Error::invalid_config(
                "set `use_external` or `use_internal`, not both",
            ));
        }
        if self.adopt && self.state_host.is_some() {
            return Err(Error::invalid_config(
                "an adopted pool has no claims. Remove `state_host` or `adopt`",
            ));
        }
        if let Some(name) = self.container.as_ref().filter(|name| !is_plain(name)) {
            return Err(Error::invalid_config(format!(
                "`{name}` cannot name a Docker container"
            )));
        }
        let (mut ids, mut places) = (BTreeSet::new(), BTreeSet::new());
        for machine in &self.hosts {
            let user = machine.user.as_ref().unwrap_or(&self.user);
            let fault = if !is_plain(&machine.host) && !is_address(&machine.host) {
                "is no name or address. A port and a user have keys of their own"
            } else if !is_plain(&machine.id()) {
                "needs a `name` of letters, digits, `.`, `_` and `-`"
            } else if !user.trim_start_matches('_').split('@').all(is_plain) {
                "needs a `user` of letters, digits, `.`, `_`, `-` and `@`"
            } else if !machine
                .internal
                .iter()
                .chain(&machine.external)
                .all(|text| is_address(text))
            {
                "needs IP addresses for `internal` and `external`"
            } else if !places.insert(self.place(machine)) {
                "is listed twice"
            } else if !ids.insert(machine.id()) {
                "has the name of another"
            } else {
                continue;
            };
            return Err(Error::invalid_config(format!(
                "the host `{}` {fault}",
                machine.host
            )));
        }
        Ok(())
    }

    pub(crate) fn grants(&self) -> Value {
        let users: BTreeSet<String> = self
            .hosts
            .iter()
            .map(|machine| self.connection(machine).user)
            .collect();
        json!({"connect": {"ssh": {"hosts": self.reach(), "users": users, "keys": Vec::from_iter(self.key())}}})
    }

    pub(crate) fn credentials(&self) -> Value {
        match &self.key_file {
            Some(file) => json!({IMPLIED_KEY: {"ssh_key": file, "hosts": self.reach()}}),
            None => json!({}),
        }
    }

    fn key(&self) -> Option<&str> {
        self.key
            .as_deref()
            .or(self.key_file.as_ref().map(|_| IMPLIED_KEY))
    }

    /// A grant of a name alone leads only to public addresses, and a pool's are mostly private.
    fn reach(&self) -> BTreeSet<String> {
        let mut hosts: BTreeSet<String> = self
            .hosts
            .iter()
            .map(|machine| self.connection(machine).host)
            .collect();
        if !hosts.iter().all(|host| is_address(host)) {
            hosts.insert("private".to_owned());
        }
        hosts
    }
}

pub(crate) fn schema() -> Value {
    let text =
        |description: &str| json!({"type": "string", "minLength": 1, "description": description});
    let port = json!({
        "type": "integer",
        "minimum": 1,
        "maximum": 65535,
        "description": "By default, the one in your SSH config, or 22.",
    });
    json!({
        "type": "object",
        "additionalProperties": false,
        "required": ["hosts", "user"],
        "properties": {
            "hosts": {
                "type": "array",
                "minItems": 1,
                "description": "The machines, in the order in which they are claimed. Text is short for {host}.",
                "items": {
                    "type": ["string", "object"],
                    "additionalProperties": false,
                    "required": ["host"],
                    "properties": {
                        "host": text("A name or an address, the same in every config for this pool."),
                        "name": text("Its id as a node. By default, its host."),
                        "port": port,
                        "user": text("By default, the pool's."),
                        "internal": text("Its address inside the cluster's network. By default, its host."),
                        "external": text("Its address outside that network."),
                    },
                },
            },
            "user": text("The account to log in to."),
            "port": port,
            "state_host": text("The machine that keeps the claims. Needed if there are several."),
            "key": text("The name of an SSH key in `credentials`. By default, your own keys."),
            "key_file": text("The path of a private key, in place of `key`."),
            "container": text("A running Docker container on each machine, to run commands in."),
            "use_external": {
                "type": "boolean",
                "description": "Whether to connect to the `external` address of a machine that has one.",
            },
            "use_internal": {
                "type": "boolean",
                "description": "Whether to connect to the `internal` address of a machine that has one.",
            },
            "adopt": {
                "type": "boolean",
                "description": "Makes every machine a node as it is. None is claimed, tagged or released.",
            },
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(hosts: Value) -> Pool {
        serde_json::from_value(json!({"hosts": hosts, "user": "ubuntu"})).unwrap()
    }

    #[test]
    fn every_kind_of_host_gets_an_id() {
        let pool = pool(
            json!(["gpu1", "::1", {"host": "10.0.0.7", "port": 2222}, {"host": "a", "name": "b"}]),
        );
        pool.check().unwrap();
        assert_eq!(
            Vec::from_iter(pool.hosts.iter().map(Machine::id)),
            ["gpu1", "ip6---1", "10.0.0.7-2222", "b"]
        );
        assert!(
            pool.state_host()
                .is_err_and(|error| error.message.contains("state_host"))
        );
    }

    #[test]
    fn a_head_dials_internal_addresses_and_shares_the_claims() {
        let machine = json!({"host": "gpu1", "internal": "10.0.0.7", "external": "203.0.113.7"});
        let outside = Pool {
            use_external: true,
            ..pool(json!([machine]))
        };
        let config = outside.to_config_for_head().unwrap();
        assert_eq!(config["hosts"], json!([machine]));
        let inside: Pool = serde_json::from_value(config).unwrap();
        assert_eq!(outside.connection(&outside.hosts[0]).host, "203.0.113.7");
        assert_eq!(inside.connection(&inside.hosts[0]).host, "10.0.0.7");
    }

    #[test]
    fn a_machine_cannot_be_in_the_pool_twice_or_be_misspelt() {
        for (hosts, fault) in [
            (
                json!(["gpu1", {"host": "GPU1.", "port": 22}]),
                "listed twice",
            ),
            (json!(["fd00::7", "FD00:0::7"]), "listed twice"),
            (json!(["a", {"host": "b", "name": "a"}]), "name of another"),
            (json!(["root@gpu1:22"]), "no name or address"),
            (json!([{"host": "a", "user": "-v"}]), "needs a `user`"),
            (json!([{"host": "a", "external": "b"}]), "IP addresses"),
        ] {
            assert!(
                pool(hosts).check().unwrap_err().message.contains(fault),
                "{fault}"
            );
        }
    }
}
