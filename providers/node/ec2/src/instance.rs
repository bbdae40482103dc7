//! One instance, as EC2 describes it.

use std::time::UNIX_EPOCH;

use nodeferry_sdk::provider::{Connection, Node, NodeState, SshConnection};
use nodeferry_sdk::{Error, Instant, Pairs, Result};

use crate::api::{Element, pair};
use crate::config::Config;
use crate::tags;

#[derive(Default)]
pub(crate) struct Instance {
    pub(crate) id: String,
    /// EC2's word for it.
    pub(crate) state: String,
    pub(crate) reason: Option<String>,
    /// When it was first launched.
    pub(crate) created: Option<Instant>,
    /// Whether it is certain that it has not been stopped and started again.
    pub(crate) is_first_start: bool,
    /// The client token of its launch.
    pub(crate) token: String,
    /// As they are stored.
    pub(crate) tags: Pairs,
    pub(crate) private_address: Option<String>,
    pub(crate) public_address: Option<String>,
    pub(crate) ipv6_address: Option<String>,
}

/// EC2 fails a whole request over one id of another form.
pub(crate) fn is_id(text: &str) -> bool {
    text.strip_prefix("i-").is_some_and(|digits| {
        !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

fn instant(text: &str) -> Option<Instant> {
    humantime::parse_rfc3339(text)
        .ok()?
        .duration_since(UNIX_EPOCH)
        .ok()?
        .as_millis()
        .try_into()
        .ok()
}

/// When the primary interface was attached. That happens once, but every start resets `launchTime`.
fn attached(instance: Element<'_>) -> Option<Instant> {
    let primary = instance.items("networkInterfaceSet").find(|interface| {
        interface.text("attachment/deviceIndex") == Some("0")
            && interface
                .text("attachment/networkCardIndex")
                .is_none_or(|card| card == "0")
    });
    instant(primary?.text("attachment/attachTime")?)
}

impl Instance {
    pub(crate) fn read(element: Element<'_>) -> Result<Self> {
        let text = |path| element.text(path).map(str::to_owned);
        let tag = |tag: Element<'_>| {
            pair(
                tag.text("key").unwrap_or_default(),
                tag.text("value").unwrap_or_default(),
            )
        };
        let (Some(id), Some(state)) = (text("instanceId"), text("instanceState/name")) else {
            return Err(Error::other(
                "EC2 described an instance with no id or no state",
            ));
        };
        let attached = attached(element);
        let started = element.text("launchTime").and_then(instant);
        Ok(Self {
            id,
            state,
            reason: text("stateReason/code"),
            created: attached.or(started),
            is_first_start: attached
                .zip(started)
                .is_some_and(|(attached, started)| started <= attached),
            token: text("clientToken").unwrap_or_default(),
            tags: element.items("tagSet").map(tag).collect(),
            private_address: text("privateIpAddress"),
            public_address: text("ipAddress"),
            ipv6_address: text("ipv6Address"),
        })
    }

    pub(crate) fn into_node(self, config: &Config) -> Node {
        // As for Ray, a stopped instance has ended.
        let is_stopped = matches!(self.state.as_str(), "stopping" | "stopped");
        let (state, reason) = match self.state.as_str() {
            "running" => (NodeState::Running, None),
            "pending" => (NodeState::Pending, None),
            _ if is_stopped => (NodeState::Terminated, Some("Stopped".to_owned())),
            "shutting-down" | "terminated" => (NodeState::Terminated, self.reason),
            _ => (NodeState::Other(self.state), None),
        };
        let internal_addresses: Vec<_> = self
            .private_address
            .into_iter()
            .chain(self.ipv6_address)
            .collect();
        let address = if config.use_internal_ips {
            internal_addresses.first()
        } else {
            self.public_address.as_ref()
        };
        // The address of one that has ended may be another's by now.
        let connection = address
            .filter(|_| state != NodeState::Terminated)
            .map(|address| {
                Connection::Ssh(SshConnection {
                    host: address.clone(),
                    port: config.ssh_port.unwrap_or_default(),
                    user: config.ssh_user().to_owned(),
                    key: config.ssh_key().map(str::to_owned),
                    container: config.container.clone(),
                    extra: Vec::new(),
                })
            });
        let never_ran = state == NodeState::Pending && self.is_first_start;
        Node {
            reason,
            created: self.created,
            tags: tags::from_stored(self.tags),
            internal_addresses,
            external_addresses: self.public_address.into_iter().collect(),
            connection,
            ..Node::new(self.id, state)
                .never_ran(never_ran)
                .stopped(is_stopped)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(state: &str, public_address: Option<&str>, use_internal_ips: bool) -> Option<String> {
        let instance = Instance {
            state: state.to_owned(),
            private_address: Some("10.0.0.7".to_owned()),
            public_address: public_address.map(str::to_owned),
            ..Instance::default()
        };
        match instance
            .into_node(&Config {
                use_internal_ips,
                ..Config::default()
            })
            .connection?
        {
            Connection::Ssh(ssh) => Some(ssh.host),
            _ => None,
        }
    }

    #[test]
    fn a_living_node_is_reached_by_the_address_that_the_config_chose() {
        assert_eq!(
            host("running", Some("203.0.113.7"), false).unwrap(),
            "203.0.113.7"
        );
        assert_eq!(
            host("running", Some("203.0.113.7"), true).unwrap(),
            "10.0.0.7"
        );
        assert_eq!(host("running", None, false), None);
        assert_eq!(host("stopped", None, true), None);
    }

    #[test]
    fn a_pending_instance_never_ran_only_at_its_first_start() {
        let never_ran = |state: &str, attached: &str| {
            let text = format!(
                "<item><instanceId>i-1</instanceId><instanceState><name>{state}</name></instanceState>\
                 <launchTime>1970-01-01T00:00:09.000Z</launchTime><networkInterfaceSet><item><attachment>\
                 <deviceIndex>0</deviceIndex><attachTime>{attached}</attachTime>\
                 </attachment></item></networkInterfaceSet></item>"
            );
            let document = roxmltree::Document::parse(&text).unwrap();
            let node = Instance::read(Element(document.root_element()))
                .unwrap()
                .into_node(&Config::default());
            node.extra.iter().any(|(key, _)| key == "never-ran")
        };
        assert!(never_ran("pending", "1970-01-01T00:00:09.000Z"));
        assert!(!never_ran("pending", "1970-01-01T00:00:01.000Z"));
        assert!(!never_ran("pending", ""));
        assert!(!never_ran("stopped", "1970-01-01T00:00:09.000Z"));
    }

    #[test]
    fn a_restart_does_not_change_when_a_node_was_created() {
        let interface = |card: u8, device: u8, second: u8| {
            format!(
                "<item><attachment><networkCardIndex>{card}</networkCardIndex><deviceIndex>{device}</deviceIndex>\
                 <attachTime>1970-01-01T00:00:0{second}.000Z</attachTime></attachment></item>"
            )
        };
        let created = |interfaces: &[String]| {
            let text = format!(
                "<item><instanceId>i-1</instanceId><instanceState><name>running</name></instanceState>\
                 <launchTime>1970-01-01T00:00:09.000Z</launchTime>\
                 <networkInterfaceSet>{}</networkInterfaceSet></item>",
                interfaces.concat()
            );
            let document = roxmltree::Document::parse(&text).unwrap();
            Instance::read(Element(document.root_element()))
                .unwrap()
                .into_node(&Config::default())
                .created
        };
        assert_eq!(
            created(&[interface(0, 1, 3), interface(1, 0, 2), interface(0, 0, 1)]),
            Some(1000)
        );
        assert_eq!(created(&[]), Some(9000));
    }
}
