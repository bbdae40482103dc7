//! Any HTTP request that a test can think of.

use nodeferry_sdk::provider::http::Request;
use nodeferry_sdk::{Pairs, Result, Value, json};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Fetch {
    method: Option<String>,
    url: String,
    headers: Pairs,
    body: String,
    credential: Option<String>,
    timeout_ms: Option<u32>,
    /// Sends a second request to where a redirect points.
    follow: bool,
    /// Gives an error's message as the answer, to show what the plugin was told.
    catch: bool,
}

impl Fetch {
    pub(crate) fn send(&self) -> Result<Value> {
        let request = Request {
            headers: self.headers.clone(),
            body: self.body.clone().into(),
            credential: self.credential.clone(),
            timeout_ms: self.timeout_ms,
            ..Request::new(self.method.as_deref().unwrap_or("GET"), &self.url)
        };
        let mut response = match request.send() {
            Err(error) if self.catch => return Ok(json!({"error": error.message})),
            sent => sent?,
        };
        if let Some(url) = response.header("location").filter(|_| self.follow) {
            response = Request {
                url: url.to_owned(),
                ..request
            }
            .send()?;
        }
        Ok(json!({"status": response.status, "headers": response.headers, "body": response.text()}))
    }
}
