//! Makes the requests to a store that the host has signed.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use ureq::http::{Response, StatusCode};
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Body, RequestBuilder, SendBody};

use crate::endpoint::{SignedRequest, StoreAddress};
use crate::threads::{Slots, join};
use crate::wire::tls::ring_provider;
use crate::{
    Certainty, Error, Header, Order, Outcome, Piece, Result, Sending, Sink, Stamp, Version,
};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
const ATTEMPTS: u32 = 3;
/// A download asks for this much at a time, or for one block if that is more.
const RANGE: u64 = 2 << 20;
const REQUESTS_AT_ONCE: usize = 8;
/// Each range is held until it is written, so this bounds the agent's memory.
static RANGES: Slots = Slots::new(REQUESTS_AT_ONCE);

/// A client for each store that has answered, by its origin.
#[derive(Default)]
pub(super) struct Stores(Mutex<HashMap<String, ureq::Agent>>);

impl Stores {
    /// Any answer will do, even a refusal.
    pub(super) fn probe(&self, store: StoreAddress) -> Result<()> {
        let client = client(store.certificates.as_deref());
        client
            .head(&store.origin)
            .call()
            .map_err(Error::unreachable)?;
        self.0.lock().insert(store.origin, client);
        Ok(())
    }

    fn client_for(&self, request: &SignedRequest) -> Result<ureq::Agent> {
        let clients = self.0.lock();
        let found = clients
            .iter()
            .find(|(origin, _)| request.url.starts_with(*origin));
        found
            .map(|(_, client)| client.clone())
            .ok_or_else(|| Error::unreachable("the store has moved"))
    }

    /// Returns the store's tag for the part.
    pub(super) fn upload(
        &self,
        mut file: File,
        range: Range<u64>,
        request: &SignedRequest,
    ) -> Result<String> {
        let client = self.client_for(request)?;
        let response = persist(|| {
            file.seek(SeekFrom::Start(range.start))?;
            let mut part = (&file).take(range.end - range.start);
            with_headers(client.put(&request.url), request).send(SendBody::from_reader(&mut part))
        })?;
        let tag = header(&response, "etag").filter(|_| response.status().is_success());
        tag.map(str::to_owned).ok_or_else(|| refusal(&response))
    }

    /// Gives `sink` the pieces of an object, from where an earlier attempt stopped.
    pub(super) fn download(
        &self,
        order: &Order,
        header: Header,
        request: &SignedRequest,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let client = &self.client_for(request)?;
        let step = RANGE.max(order.signature.block_size());
        let mut starts = (Sending::resumes_at(order, header.size)..header.size)
            .step_by(step as usize)
            .peekable();
        let mut sending = Sending::begin(order, header, sink)?;
        let is_whole = thread::scope(|scope| {
            let mut ahead = VecDeque::new();
            loop {
                // It waits for a slot only while it holds none, or two downloads could each wait for the other.
                while starts.peek().is_some()
                    && let Some(slot) = if ahead.is_empty() {
                        Some(RANGES.take())
                    } else {
                        RANGES.try_take()
                    }
                    && let Some(start) = starts.next()
                {
                    let range = start..header.size.min(start + step);
                    ahead.push_back((scope.spawn(move || get(client, request, range)), slot));
                }
                let Some((getting, _slot)) = ahead.pop_front() else {
                    return Ok::<_, Error>(true);
                };
                let Some(bytes) = join(getting)? else {
                    return Ok(false);
                };
                sending.send(&bytes)?;
            }
        })?;
        if !is_whole {
            return sink(Piece::Abandon(Outcome::Raced));
        }
        // The host knows the version itself.
        sending.end(Version {
            stamp: Stamp::NONE,
            certainty: Certainty::Recent,
        })
    }
}

fn client(certificates: Option<&[u8]>) -> ureq::Agent {
    let roots = certificates.map_or(RootCerts::WebPki, |pem| {
        let certificates = ureq::tls::parse_pem(pem).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        RootCerts::new_with_certs(&Vec::from_iter(certificates))
    });
    let tls = TlsConfig::builder()
        .root_certs(roots)
        .unversioned_rustls_crypto_provider(Arc::new(ring_provider()));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections_per_host(REQUESTS_AT_ONCE)
        .timeout_resolve(Some(CONNECT_LIMIT))
        .timeout_connect(Some(CONNECT_LIMIT))
        .timeout_per_read(Some(SILENCE_LIMIT))
        .timeout_per_write(Some(SILENCE_LIMIT));
    config.build().new_agent()
}

/// None if the object is no longer at the version that the request is for.
fn get(
    client: &ureq::Agent,
    request: &SignedRequest,
    range: Range<u64>,
) -> Result<Option<Vec<u8>>> {
    let length = range.end - range.start;
    let wanted = format!("bytes={}-{}", range.start, range.end - 1);
    let mut bytes = Vec::with_capacity(length as usize);
    let response = persist(|| {
        let mut response = with_headers(client.get(&request.url), request)
            .header("range", &wanted)
            .call()?;
        bytes.clear();
        response
            .body_mut()
            .as_reader()
            .take(length + 1)
            .read_to_end(&mut bytes)?;
        Ok(response)
    })?;
    // Another server may have the same address, as seen from this node.
    let version = request
        .headers
        .iter()
        .find(|(name, _)| name == "if-match")
        .map(|(_, tag)| tag.as_str());
    let is_part = header(&response, "etag") == version && bytes.len() as u64 == length;
    match response.status() {
        StatusCode::PARTIAL_CONTENT if is_part => Ok(Some(bytes)),
        StatusCode::PRECONDITION_FAILED => Ok(None),
        _ => Err(refusal(&response)),
    }
}

/// Makes a request again after a fault that may pass.
fn persist(
    mut request: impl FnMut() -> Result<Response<Body>, ureq::Error>,
) -> Result<Response<Body>> {
    let is_passing =
        |status: StatusCode| status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
    for attempt in 1..ATTEMPTS {
        match request() {
            Ok(response) if !is_passing(response.status()) => return Ok(response),
            Err(cause @ ureq::Error::Timeout(_)) => return Err(Error::unreachable(cause)),
            _ => thread::sleep(nodeferry_base::jittered(
                Duration::from_millis(100) * attempt,
            )),
        }
    }
    request().map_err(Error::unreachable)
}

fn with_headers<B>(builder: RequestBuilder<B>, request: &SignedRequest) -> RequestBuilder<B> {
    request
        .headers
        .iter()
        .fold(builder, |builder, (name, value)| {
            builder.header(name, value)
        })
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

fn refusal(response: &Response<Body>) -> Error {
    Error::unreachable(format_args!("the store answered {}", response.status()))
}
