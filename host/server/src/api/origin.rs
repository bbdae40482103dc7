//! Keeps out the pages of other sites, which a browser on this machine would send here.

use std::net::IpAddr;

use http::HeaderMap;
use http::header::{HOST, ORIGIN};
use http::uri::Authority;

use super::{Problem, Reply};

/// What a request may call the server.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Names {
    Any,
    /// With no certificate to tell them apart, a site that points its own name at 127.0.0.1 would count
    /// as this one.
    Loopback,
}

pub(super) fn check(headers: &HeaderMap, names: Names) -> Reply<()> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let host = text(HOST);
    if matches!(names, Names::Loopback) && !host.is_none_or(is_loopback) {
        return Err(Problem::denied(
            "this server answers only to localhost and its address. Behind a proxy, start it with --behind-proxy",
        ));
    }
    if text(ORIGIN).is_some_and(|origin| {
        origin
            .split_once("://")
            .is_none_or(|(_, site)| Some(site) != host)
    }) {
        return Err(Problem::denied(
            "a page of another site may not use this server. Leave out Origin",
        ));
    }
    Ok(())
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name
                .parse()
                .is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
    })
}
