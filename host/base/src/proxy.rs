//! Chooses the proxy for a URL from a user's variables, by the rules of Go's HTTP client, which kubectl and cosign use.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use url::{Host, Url};

use crate::{Environment, Error, Result};

/// What `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` say, in upper case or else in lower.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Proxies {
    https: Option<String>,
    http: Option<String>,
    exceptions: String,
}

impl Proxies {
    pub fn of(environment: &Environment) -> Self {
        let variable = |name: &str| {
            let upper = environment.text(name);
            let value = upper.or_else(|| environment.text(&name.to_lowercase()));
            value.map(str::to_owned)
        };
        Self {
            https: variable("HTTPS_PROXY"),
            http: variable("HTTP_PROXY"),
            exceptions: variable("NO_PROXY").unwrap_or_default().to_lowercase(),
        }
    }

    /// Returns the proxy that a request for `url` goes through. This machine is always reached directly.
    pub fn for_url(&self, url: &Url) -> Result<Option<Url>> {
        let (variable, proxy) = match url.scheme() {
            "https" => ("HTTPS_PROXY", &self.https),
            _ => ("HTTP_PROXY", &self.http),
        };
        let mut exceptions = self.exceptions.split(',').map(str::trim);
        let is_direct = is_loopback(url) || exceptions.any(|entry| exempts(entry, url));
        match proxy {
            Some(proxy) if !is_direct => parse(proxy, variable).map(Some),
            _ => Ok(None),
        }
    }
}

/// Shows no proxy, since its URL may hold a password.
impl fmt::Debug for Proxies {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Proxies").finish_non_exhaustive()
    }
}

/// Reads the proxy's address that `setting` gives. One with no scheme speaks HTTP.
pub fn parse(text: &str, setting: &str) -> Result<Url> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = Url::parse(&format!("{scheme}{}", text.trim())).ok();
    url.filter(|url| url.has_host() && matches!(url.scheme(), "http" | "https" | "socks5" | "socks5h"))
        .ok_or_else(|| {
            Error::usage(format!(
                "{setting} is not a proxy's address. Write http://HOST:PORT, https://HOST:PORT or socks5://HOST:PORT"
            ))
        })
}

pub fn is_loopback(url: &Url) -> bool {
    url.host() == Some(Host::Domain("localhost"))
        || address_of(url).is_some_and(|address| address.is_loopback())
}

fn address_of(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.to_canonical()),
        Host::Domain(_) => None,
    }
}

/// Whether one entry of `NO_PROXY` covers `url`. No name is looked up.
fn exempts(entry: &str, url: &Url) -> bool {
    if entry == "*" {
        return true;
    }
    let address = address_of(url);
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let (host, port) = match entry.rsplit_once(':') {
        Some((host, port)) if entry.parse::<IpAddr>().is_err() => (host, port.parse().ok()),
        _ => (entry, url.port_or_known_default()),
    };
    if host.is_empty() || port != url.port_or_known_default() {
        return false;
    }
    let Some(name) = url.domain() else {
        return host.trim_matches(['[', ']']).parse().ok() == address;
    };
    // `corp.com` covers itself and the names below it. `.corp.com` and `*.corp.com` cover only those.
    match host.strip_prefix("*.").or(host.strip_prefix('.')) {
        Some(parent) => name.ends_with(&format!(".{parent}")),
        None => name == host || name.ends_with(&format!(".{host}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)], url: &str) -> Result<Option<String>> {
        let variables = variables
            .iter()
            .map(|(name, value)| (name.into(), value.into()));
        let proxies = Proxies::of(&Environment::new(variables, "/".into()));
        Ok(proxies.for_url(&url.parse().unwrap())?.map(String::from))
    }

    #[test]
    fn no_proxy_means_what_it_does_to_go() {
        for (exceptions, url, is_direct) in [
            ("corp.com", "https://api.corp.com", true),
            ("corp.com", "https://corp.com", true),
            ("corp.com", "https://megacorp.com", false),
            (".corp.com", "https://corp.com", false),
            ("*.corp.com", "https://a.b.corp.com", true),
            ("a, ,CORP.com,", "https://api.corp.com", true),
            ("corp.com:6443", "https://api.corp.com:6443", true),
            ("corp.com:6443", "https://api.corp.com", false),
            ("corp.com:443", "https://api.corp.com", true),
            ("10.0.0.0/8", "https://10.1.2.3:6443", true),
            ("10.0.0.0/8", "https://api.corp.com", false),
            ("10.1.2.3:6443", "https://10.1.2.3:6443", true),
            ("2.3", "https://10.1.2.3", false),
            ("fd00::1", "https://[fd00::1]:6443", true),
            ("[fd00::1]:6443", "https://[fd00::1]:6443", true),
            ("a,*", "https://anything", true),
            ("", "https://localhost:6443", true),
            ("", "https://127.9.9.9", true),
            ("", "https://[::1]", true),
            (",", "https://api.corp.com.", false),
        ] {
            let variables = [("HTTPS_PROXY", "proxy:3128"), ("no_proxy", exceptions)];
            let expected = (!is_direct).then(|| "http://proxy:3128/".to_owned());
            assert_eq!(
                chosen(&variables, url).unwrap(),
                expected,
                "{exceptions} {url}"
            );
        }
    }

    #[test]
    fn each_scheme_has_its_variable() {
        let variables = [("HTTP_PROXY", ""), ("http_proxy", "socks5://p:1080")];
        assert_eq!(chosen(&variables, "https://a").unwrap(), None);
        assert_eq!(
            chosen(&variables, "http://a").unwrap().unwrap(),
            "socks5://p:1080"
        );
    }

    #[test]
    fn a_broken_proxy_is_named_and_not_quoted() {
        let error = chosen(&[("HTTPS_PROXY", "ftp://ada:hunter2@p")], "https://a").unwrap_err();
        let said = error.to_string();
        assert!(
            said.contains("HTTPS_PROXY") && !said.contains("hunter2"),
            "{said}"
        );
    }
}
