//! Where a server is, and how it may be spoken to.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use nodeferry_base::proxy::is_loopback;
use nodeferry_base::trust::Pinned;
use nodeferry_base::{Environment, Error, Result};
use reqwest::ClientBuilder;
use url::Url;

const CA_VARIABLE: &str = "NODEFERRY_SERVER_CA";

#[derive(Debug, PartialEq)]
pub(super) enum Address {
    Socket(PathBuf),
    /// Without TLS, and so on this machine.
    Loopback(Url),
    Secure(Url),
}

impl Address {
    /// No error quotes the text, since a token may have been put in it.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let refuse = |why: &str| Err(Error::usage(format!("--server {why}")));
        if let Some(path) = text.strip_prefix("unix:").filter(|path| !path.is_empty()) {
            return Ok(Self::Socket(path.into()));
        }
        let Some(url) = Url::parse(text)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
        else {
            return refuse("takes unix:PATH, https://HOST[:PORT] or http://127.0.0.1:PORT");
        };
        if !url.username().is_empty() || url.password().or(url.query()).or(url.fragment()).is_some()
        {
            refuse("takes a URL with no user, password or query. Put the token in NODEFERRY_TOKEN")
        } else if url.scheme() == "https" {
            Ok(Self::Secure(url))
        } else if is_loopback(&url) {
            Ok(Self::Loopback(url))
        } else {
            refuse(
                "names another machine with http://, which would send your token in clear. Use https://, or \
                 forward a local port to the server",
            )
        }
    }

    /// What the API's paths go after.
    pub(super) fn base(&self) -> &str {
        match self {
            Self::Socket(_) => "http://localhost",
            Self::Loopback(url) | Self::Secure(url) => url.as_str().trim_end_matches('/'),
        }
    }

    pub(super) fn is_this_machine(&self) -> bool {
        match self {
            Self::Socket(_) => true,
            Self::Loopback(url) | Self::Secure(url) => is_loopback(url),
        }
    }

    pub(super) fn configure(
        &self,
        http: ClientBuilder,
        environment: &Environment,
    ) -> Result<ClientBuilder> {
        // Loading the system's roots takes longer than most commands.
        let plain = |http: ClientBuilder| http.tls_certs_only([]).no_proxy();
        Ok(match self {
            Self::Socket(path) => plain(http).unix_socket(environment.path(path)),
            // Neither a proxy nor a resolver may take a clear token off this machine.
            Self::Loopback(_) => plain(http).resolve_to_addrs(
                "localhost",
                &[
                    SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
                    SocketAddr::from((Ipv6Addr::LOCALHOST, 0)),
                ],
            ),
            Self::Secure(_) => {
                let http = if self.is_this_machine() {
                    http.no_proxy()
                } else {
                    http
                };
                match environment
                    .variable(CA_VARIABLE)
                    .filter(|file| !file.is_empty())
                {
                    Some(file) => {
                        let pinned = certificates(&environment.path(Path::new(file)))?;
                        http.tls_backend_preconfigured(pinned.client_config())
                    }
                    None => http,
                }
            }
        })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Socket(path) => write!(formatter, "unix:{}", path.display()),
            Self::Loopback(_) | Self::Secure(_) => formatter.write_str(self.base()),
        }
    }
}

fn certificates(file: &Path) -> Result<Pinned> {
    let fault =
        |why: String| Error::usage(format!("{} {why}. Check {CA_VARIABLE}", file.display()));
    let pem = std::fs::read(file).map_err(|error| fault(format!("cannot be read: {error}")))?;
    Pinned::from_pem(&pem).ok_or_else(|| fault("holds no PEM certificate".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_http_goes_only_to_this_machine() {
        for text in [
            "http://127.0.0.1:1",
            "http://127.9.9.9",
            "http://[::1]:1/",
            "http://LOCALHOST:1/api",
        ] {
            assert!(
                matches!(Address::parse(text), Ok(Address::Loopback(_))),
                "{text}"
            );
        }
        for text in [
            "http://192.0.2.1",
            "http://localhost.example",
            "http://127.0.0.1.example",
            "http://0.0.0.0",
        ] {
            assert!(
                Address::parse(text)
                    .unwrap_err()
                    .to_string()
                    .contains("in clear"),
                "{text}"
            );
        }
    }

    #[test]
    fn refusal_never_repeats_what_may_be_a_token() {
        for text in [
            "https://u:secret@h",
            "https://secret@h",
            "https://h/?token=secret",
            "secret",
            "ftp://secret",
        ] {
            assert!(
                !Address::parse(text)
                    .unwrap_err()
                    .to_string()
                    .contains("secret"),
                "{text}"
            );
        }
    }
}
