//! Asks an OIDC issuer for new tokens. No error quotes a request or an answer, which hold secrets.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Limited};
use kube::Config;
use kube::client::Body;
use nodeferry_base::proxy::Proxies;
use nodeferry_base::text::root_cause;
use serde::Deserialize;
use tower::BoxError;
use url::form_urlencoded;

use super::Login;
use crate::kubernetes::client;
use crate::kubernetes::kubeconfig::authorities;

/// For all the requests of one renewal together.
const DEADLINE: Duration = Duration::from_secs(60);
const MOST_ANSWER_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
pub(super) struct Tokens {
    pub(super) id_token: Option<String>,
    /// None if the old one stays valid.
    pub(super) refresh_token: Option<String>,
}

#[derive(Deserialize)]
struct Discovery {
    token_endpoint: String,
}

/// Blocks. It has its own runtime, since the caller's may shut down before the answer comes.
pub(super) fn exchange(
    login: &Login,
    refresh_token: &str,
    proxies: &Proxies,
) -> Result<Tokens, String> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.map_err(|error| error.to_string())?;
    let answer = runtime.block_on(async {
        tokio::time::timeout(DEADLINE, ask(login, refresh_token, proxies)).await
    });
    answer.map_err(|_| {
        format!(
            "the issuer gave no answer in {}. Try again",
            humantime::format_duration(DEADLINE)
        )
    })?
}

async fn ask(login: &Login, refresh_token: &str, proxies: &Proxies) -> Result<Tokens, String> {
    let required = |key| {
        login
            .get(key)
            .ok_or_else(|| format!("the kubeconfig has no {key}. Log in again"))
    };
    let issuer = required("idp-issuer-url")?.trim_end_matches('/');
    let id = required("client-id")?;
    let secret = login.get("client-secret");
    let unreachable = |error: BoxError| {
        format!(
            "cannot reach {issuer}: {}. Check idp-issuer-url and idp-certificate-authority",
            root_cause(&*error)
        )
    };

    let discovery = Request::get(format!("{issuer}/.well-known/openid-configuration"));
    let found = send(login, proxies, discovery, String::new())
        .await
        .map_err(unreachable)?;
    let Ok(Discovery { token_endpoint }) = serde_json::from_slice(found.body()) else {
        return Err(format!(
            "{issuer} names no token endpoint ({}). Check idp-issuer-url",
            found.status()
        ));
    };

    // Some issuers take the client's name in a header, some in the form, and some refuse both at once.
    let post =
        || Request::post(&token_endpoint).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
    let mut fields = vec![
        ("grant_type", "refresh_token"),
        ("refresh_token", refresh_token),
    ];
    let with_header = post().header(AUTHORIZATION, basic(id, secret.unwrap_or_default()));
    let mut answer = send(login, proxies, with_header, form(&fields))
        .await
        .map_err(unreachable)?;
    if !answer.status().is_success() {
        fields.push(("client_id", id));
        fields.extend(secret.map(|secret| ("client_secret", secret)));
        answer = send(login, proxies, post(), form(&fields))
            .await
            .map_err(unreachable)?;
    }
    if !answer.status().is_success() {
        return Err(format!(
            "{issuer} refused the refresh token ({}). Log in again",
            answer.status()
        ));
    }
    serde_json::from_slice(answer.body())
        .map_err(|_| format!("{issuer} answered with no tokens. Log in again"))
}

fn form(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(fields)
        .finish()
}

fn basic(id: &str, secret: &str) -> String {
    let escape = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    format!(
        "Basic {}",
        STANDARD.encode(format!("{}:{}", escape(id), escape(secret)))
    )
}

async fn send(
    login: &Login,
    proxies: &Proxies,
    request: http::request::Builder,
    body: String,
) -> Result<Response<Bytes>, BoxError> {
    let mut request = request.body(Body::from(body.into_bytes()))?;
    let url = request.uri().clone();
    let (Some("https"), Some(authority)) = (url.scheme_str(), url.authority()) else {
        return Err("its address does not begin with https://".into());
    };
    // The client puts its own origin before the path.
    *request.uri_mut() = url
        .path_and_query()
        .cloned()
        .map(Uri::from)
        .unwrap_or_default();
    let origin = format!("https://{authority}");
    let mut config = Config::new(origin.parse()?);
    let proxy = proxies.for_url(&origin.parse()?)?;
    config.proxy_url = proxy.map(|url| url.as_str().parse()).transpose()?;
    config.root_cert = authorities(
        login.get("idp-certificate-authority-data"),
        login.get("idp-certificate-authority"),
    )?;
    let (head, body) = client::client(config)?.send(request).await?.into_parts();
    let body = Limited::new(body, MOST_ANSWER_BYTES)
        .collect()
        .await?
        .to_bytes();
    Ok(Response::from_parts(head, body))
}
