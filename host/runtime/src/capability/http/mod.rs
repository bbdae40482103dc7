//! The `http` import.

mod action;
mod launches;
mod request;

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use url::Url;

use self::action::Action;
pub(crate) use self::launches::Launches;
use super::{Access, Call};
use crate::backend::Delivery;
use crate::bindings::wit::http::{Error, Host, Request, Response};
use crate::credentials::{Credential, Secret};
use crate::error::{ErrorKind, Failure};
use crate::limits::HTTP_BODY_BYTES;
use crate::node::is_plain_name;
use crate::text::quoted;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

impl Host for Call {
    async fn send(&mut self, request: Request) -> Result<Response, Error> {
        let access = self.access()?;
        let patience = request.timeout_ms.map_or(DEFAULT_TIMEOUT, |milliseconds| {
            Duration::from_millis(milliseconds.into())
        });
        let url = request::url(&request.url)?;
        let Ok(response) = tokio::time::timeout(patience, exchange(&access, &url, request)).await
        else {
            let origin = url.origin().ascii_serialization();
            let patience = humantime::format_duration(patience);
            return Err(ErrorKind::Unavailable
                .because(format!("{origin} did not answer within {patience}"))
                .into());
        };
        let (head, body) = response?.into_parts();
        let headers = head.headers.iter().map(|(name, value)| {
            (
                name.to_string(),
                String::from_utf8_lossy(value.as_bytes()).into_owned(),
            )
        });
        Ok(Response {
            status: head.status.as_u16(),
            headers: headers.collect(),
            body: body.into(),
            extra: Vec::new(),
        })
    }
}

async fn exchange(
    access: &Access,
    url: &Url,
    mut asked: Request,
) -> Result<http::Response<Bytes>, Failure> {
    let name = asked.credential.take();
    if let Some(name) = name.as_deref().filter(|name| !is_plain_name(name)) {
        return Err(denied(format!("{} cannot name a credential", quoted(name))));
    }
    let covering = access.grants.for_http(url, name.as_deref())?;
    let credential = name
        .as_deref()
        .map(|name| Ok::<_, Failure>((name, usable(access, name, url)?)))
        .transpose()?;
    let request = request::build(url, asked, credential.map(|(_, credential)| credential))?;

    let origin = url.origin().ascii_serialization();
    let mut launch = None;
    if let Some((
        name,
        Credential {
            secret: Secret::Aws(signing),
            ..
        },
    )) = credential
    {
        let action = Action::of(&request);
        action::check(name, signing, action.as_ref())?;
        if access.max_nodes.is_some() && signing.service() == "ec2" {
            launch = access
                .launches
                .reserve(&origin, name, action.as_ref(), request.body())?;
        }
    }

    let is_proxied = access.backends.http.is_proxied(url);
    let mut addresses = match resolve(access, url).await {
        // Behind a proxy, outside names often do not resolve here.
        Err(_) if is_proxied && covering.names_host() => Vec::new(),
        resolved => covering.addresses(&resolved?)?,
    };
    if let Some((name, credential)) = credential {
        let host = url.host_str().unwrap_or_default();
        addresses.retain(|address| credential.is_bound_to(host, *address));
        // A proxy chooses the address, so only the name can vouch for where the secret goes.
        let is_bound = match url.domain() {
            Some(domain) if is_proxied => credential.names(domain),
            _ => !addresses.is_empty(),
        };
        if !is_bound {
            return Err(denied(format!(
                "the credential {name} is not for {host}. To allow it, add to `credentials.{name}.hosts`: {host:?}"
            )));
        }
    }

    let line = format!("{} {origin}", request.method());
    let delivery = Delivery {
        addresses: &addresses,
        credential,
        most_bytes: HTTP_BODY_BYTES,
    };
    let response = access.backends.http.send(request, delivery).await?;
    tracing::debug!("{line}: {}", response.status());
    if let Some(launch) = launch {
        access.launches.settle(launch, &response);
    }
    Ok(response)
}

fn denied(message: String) -> Failure {
    ErrorKind::Denied.because(message)
}

fn usable<'a>(access: &'a Access, name: &str, url: &Url) -> Result<&'a Credential, Failure> {
    match access.credentials.get(name) {
        None => Err(denied(format!(
            "the config has no credential {name}. Add it under `credentials`, with `env`, `file` or `aws`, and \
             `hosts: [{:?}]`",
            url.host_str().unwrap_or_default()
        ))),
        Some(Credential {
            secret: Secret::SshKey(_),
            ..
        }) => Err(denied(format!(
            "the credential {name} is an SSH key, which no request can use"
        ))),
        Some(credential) if url.scheme() == "http" && !credential.allow_http => {
            Err(denied(format!(
                "the credential {name} would be sent unencrypted. Use https, or add to `credentials.{name}`: \
             allow_http: true"
            )))
        }
        Some(credential) => Ok(credential),
    }
}

async fn resolve(access: &Access, url: &Url) -> Result<Vec<IpAddr>, Failure> {
    match url.host() {
        Some(url::Host::Domain(name)) => access.backends.http.resolve(name).await,
        Some(url::Host::Ipv4(address)) => Ok(vec![address.into()]),
        Some(url::Host::Ipv6(address)) => Ok(vec![address.into()]),
        None => Ok(Vec::new()),
    }
}
