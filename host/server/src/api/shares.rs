//! One of the owner's folders, served to other machines: the file routes alone, over TLS.
//!
//! Nothing is stored, so a token that a worker has written down is worthless once the owner has gone.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use axum::Json;
use nodeferry_base::{Error, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::caller::Share;
use super::{Caller, Problem, Reply, Route};
use crate::listen::Listener;
use crate::tls::Tls;
use crate::token::{Role, new_secret};

/// Clients pin the certificate, so it need not name an address.
const CERTIFIED_NAME: &str = "nodeferry-share";
const SHORTEST_TOKEN: usize = 32;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post("/v1/shares", Role::Operator, share)
            .about(
                "shareFolder",
                "Serve a folder's files over TLS until the host ends. Only under --owner",
            )
            .body::<Wanted>()
            .reply::<Access>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ShareRequest")]
struct Wanted {
    /// It is made if need be.
    folder: PathBuf,
    /// The address of this machine to listen on.
    address: IpAddr,
    /// Without it, or with 0, a free one.
    #[serde(default)]
    port: u16,
    /// The reply of a host that has ended. This one takes its port and secrets, and so its workers.
    resume: Option<Access>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Share")]
struct Access {
    host: IpAddr,
    port: u16,
    /// As PEM. It is self-signed, for the name `nodeferry-share`: trust it, and nothing else.
    certificate: String,
    /// It is good on this listener alone.
    token: String,
    /// The certificate's, as PEM. It is only for `resume`: give it to no worker.
    key: String,
}

impl Access {
    fn new(host: IpAddr, port: u16) -> Result<Self> {
        let made = rcgen::generate_simple_self_signed([CERTIFIED_NAME.to_owned()])
            .map_err(|error| Error::failure(format!("cannot make a certificate: {error}")))?;
        let certificate = made.cert.pem();
        let key = made.signing_key.serialize_pem();
        Ok(Self {
            host,
            port,
            certificate,
            token: new_secret()?,
            key,
        })
    }
}

async fn share(caller: Caller, Json(wanted): Json<Wanted>) -> Reply<Json<Access>> {
    if !caller.is_owner() {
        return Err(Problem::denied(
            "only `serve --owner` shares folders. Use a token that is held to one",
        ));
    }
    let Wanted {
        folder,
        address: host,
        port,
        resume,
    } = wanted;
    let access = resume.map_or_else(|| Access::new(host, port), Ok)?;
    if access.token.len() < SHORTEST_TOKEN {
        return Err(Problem::usage(
            "the token in `resume` is too short. Give an earlier reply as it was",
        ));
    }
    let tls = Tls::from_pem(access.certificate.as_bytes(), access.key.as_bytes())?;
    let listener = Listener::tcp(SocketAddr::new(host, access.port), Some(tls))?;
    let port = listener
        .address()
        .map_or(access.port, |address| address.port());

    let folder = caller.tenant()?.host().environment().path(&folder);
    tokio::fs::create_dir_all(&folder)
        .await
        .map_err(|error| Error::io("make the folder", &folder, error))?;
    caller.server().listen(
        listener,
        super::router::share(
            caller.server(),
            Share {
                folder,
                secret: blake3::hash(access.token.as_bytes()),
            },
        ),
    );
    Ok(Json(Access {
        host,
        port,
        ..access
    }))
}
