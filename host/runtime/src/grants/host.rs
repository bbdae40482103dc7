//! Which machines a grant or a credential is about.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::text::quoted;

/// A name, an address, a network, `public` or `private`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum HostPattern {
    /// Every address of the open internet.
    Public,
    /// The addresses that sites give their own machines. No loopback or link-local one is among them.
    Private,
    Network(IpNet),
    /// In lower case. A `*` stands for any part of one label.
    Name(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Range {
    Public,
    Private,
    /// Loopback, link-local, multicast, reserved: only a network that holds it will do.
    Special,
}

fn range(address: IpAddr) -> Range {
    match address.to_canonical() {
        IpAddr::V4(address) => match address.octets() {
            // Two clouds serve an instance's own credentials outside the link-local range.
            [100, 100, 100, 200] | [168, 63, 129, 16] => Range::Special,
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => Range::Private,
            [0 | 127 | 224..=255, ..] | [169, 254, ..] | [192, 0, 0, _] | [198, 18 | 19, ..] => {
                Range::Special
            }
            _ => Range::Public,
        },
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 lead to the IPv4 address inside them.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                range(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            // The metadata services of EC2 and Google Cloud, and Teredo.
            [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] | [0x2001, 0, ..] => Range::Special,
            [0xfc00..=0xfdff, ..] => Range::Private,
            [0x2000..=0x3fff, ..] => Range::Public,
            _ => Range::Special,
        },
    }
}

/// `*` stands for any text, or none.
pub(crate) fn matches_wildcard(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| text.strip_prefix(first)) else {
        return false;
    };
    let Some(last) = parts.next_back() else {
        return rest.is_empty();
    };
    let rest = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some_and(|rest| rest.ends_with(last))
}

impl HostPattern {
    /// Whether it stands for this name, wherever the name leads.
    pub fn names(&self, host: &str) -> bool {
        let Self::Name(pattern) = self else {
            return false;
        };
        let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        host.parse::<IpAddr>().is_err()
            && pattern.split('.').count() == host.split('.').count()
            && pattern
                .split('.')
                .zip(host.split('.'))
                .all(|(pattern, label)| matches_wildcard(pattern, label))
    }

    /// Whether it stands for this address. An IPv4 address mapped into IPv6 is that IPv4 address.
    pub fn holds(&self, address: IpAddr) -> bool {
        match self {
            Self::Public => range(address) == Range::Public,
            Self::Private => range(address) == Range::Private,
            Self::Network(network) => network.contains(&address.to_canonical()),
            Self::Name(name) => name == "localhost" && address.to_canonical().is_loopback(),
        }
    }

    /// Whether a grant of it allows connecting to `address`, which `host` resolved to. A name alone
    /// leads only to public addresses, since whoever answers for it chooses them.
    pub fn reaches(&self, host: &str, address: IpAddr) -> bool {
        self.holds(address) || self.names(host) && Self::Public.holds(address)
    }

    /// Whether one of `patterns` surely stands for all that this does.
    pub(super) fn is_within_any(&self, patterns: &[Self]) -> bool {
        patterns.iter().any(|other| match (self, other) {
            _ if self == other => true,
            (Self::Name(name), _) => name != "localhost" && other.names(name),
            (Self::Network(inner), Self::Network(outer)) => outer.contains(inner),
            (Self::Network(one), _) if one.prefix_len() == one.max_prefix_len() => {
                other.holds(one.addr())
            }
            // The other private ranges have a metadata service in their midst.
            (Self::Network(IpNet::V4(inner)), Self::Private) => {
                [inner.network(), inner.broadcast()]
                    .iter()
                    .all(Ipv4Addr::is_private)
            }
            _ => false,
        })
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Self::Network(address.to_canonical().into()));
        }
        if let Ok(network) = text.parse::<IpNet>() {
            return Ok(Self::Network(network.trunc()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && !label.starts_with('-')
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_*".contains(&byte))
        };
        // `10.0.*.*` and `127.1` are mistaken addresses, and `*` would not mean what it seems to.
        let has_letter = name.bytes().any(|byte| byte.is_ascii_alphabetic());
        match name.as_str() {
            "public" => Ok(Self::Public),
            "private" => Ok(Self::Private),
            _ if name.len() <= 253 && has_letter && name.split('.').all(is_label) => {
                Ok(Self::Name(name))
            }
            _ => Err(format!(
                "{} is not a host. Write a name such as api.example.com or *.example.com, an address, a \
                 network such as 10.0.0.0/8, `public` or `private`, with no scheme or port",
                quoted(text)
            )),
        }
    }
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Public => formatter.write_str("public"),
            Self::Private => formatter.write_str("private"),
            Self::Network(one) if one.prefix_len() == one.max_prefix_len() => {
                write!(formatter, "{}", one.addr())
            }
            Self::Network(network) => write!(formatter, "{network}"),
            Self::Name(name) => formatter.write_str(name),
        }
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        pattern.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reaches(pattern: &str, host: &str, address: &str) -> bool {
        pattern
            .parse::<HostPattern>()
            .unwrap()
            .reaches(host, address.parse().unwrap())
    }

    #[test]
    fn an_address_is_in_the_same_range_however_it_is_written() {
        for (expected, addresses) in [
            (
                Range::Public,
                "203.0.113.7 172.32.0.1 2001:db8::1 ::ffff:203.0.113.7 64:ff9b::cb00:7107",
            ),
            (
                Range::Private,
                "10.1.2.3 172.16.0.1 192.168.0.1 100.64.0.1 fd12::1 ::ffff:10.0.0.1 2002:a00:1::",
            ),
            (
                Range::Special,
                "127.9.9.9 0.0.0.0 169.254.169.254 224.0.0.1 255.255.255.255 100.100.100.200",
            ),
            (
                Range::Special,
                ":: ::1 fe80::1 ff02::1 fd00:ec2::254 ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a9fe:a9fe",
            ),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(range(address.parse().unwrap()), expected, "{address}");
            }
        }
    }

    #[test]
    fn a_wildcard_stays_within_one_label() {
        let pattern: HostPattern = "EC2.*.example.com".parse().unwrap();
        assert!(pattern.names("ec2.us-east-1.example.com") && pattern.names("ec2.a.Example.com."));
        for other in [
            "ec2.a.b.example.com",
            "ec2.example.com",
            "ec2.a.example.com.test",
            "xec2.a.example.com",
        ] {
            assert!(!pattern.names(other), "{other}");
        }
        assert!(matches_wildcard("gpu-*-a*", "gpu-1-a") && !matches_wildcard("ab*ba", "aba"));
    }

    #[test]
    fn a_name_leads_only_to_public_addresses() {
        assert!(reaches("a.test", "a.test", "203.0.113.7"));
        assert!(!reaches("a.test", "b.test", "203.0.113.7"));
        assert!(!reaches("a.test", "a.test", "10.0.0.1") && !reaches("a.test", "a.test", "::1"));
        assert!(
            reaches("10.0.0.0/8", "a.test", "::ffff:10.0.0.1")
                && reaches("localhost", "localhost", "::1")
        );
        assert!(
            !reaches("public", "a.test", "10.0.0.1")
                && !reaches("private", "a.test", "169.254.0.1")
        );
    }

    #[test]
    fn what_is_no_host_is_refused() {
        for text in [
            "",
            "*",
            "10.0.*.*",
            "127.1",
            "a.test:443",
            "https://a.test",
            "a..test",
            "-oa",
            "10.0.0.0/33",
        ] {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
    }
}
