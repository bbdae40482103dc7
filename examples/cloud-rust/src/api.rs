//! The cloud's REST API. The host sends each request, and adds the token.

use std::collections::BTreeMap;

use nodeferry_sdk::provider::http::{Request, escape};
use nodeferry_sdk::{Error, ErrorKind, Instant, Pairs, Result, json};
use serde::Deserialize;

/// The plugin knows only the token's name in the user's config.
pub const CREDENTIAL: &str = "cloud";

#[derive(Deserialize)]
pub struct Server {
    pub id: String,
    pub status: String,
    pub created_ms: Instant,
    pub address: String,
    pub labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Page {
    servers: Vec<Server>,
    next: Option<u64>,
}

/// The servers of one project.
pub struct Project {
    url: String,
}

impl Project {
    pub fn new(api: &str, name: &str) -> Self {
        Self {
            url: format!(
                "{}/v1/projects/{}/servers",
                api.trim_end_matches('/'),
                escape(name)
            ),
        }
    }

    pub fn list(&self) -> Result<Vec<Server>> {
        let (mut servers, mut next) = (Vec::new(), Some(0));
        while let Some(after) = next {
            let page: Page = self
                .request("GET", &format!("?after={after}"))
                .send()?
                .success()?
                .json()?;
            servers.extend(page.servers);
            next = page.next;
        }
        Ok(servers)
    }

    /// A repeat with the same `request_id` returns the same servers.
    pub fn create(
        &self,
        size: &str,
        count: u32,
        labels: &Pairs,
        request_id: &str,
    ) -> Result<Vec<Server>> {
        let labels: BTreeMap<_, _> = labels.iter().cloned().collect();
        let order =
            json!({"size": size, "count": count, "labels": labels, "request_id": request_id});
        let response = self.request("POST", "").json(&order).send()?;
        if response.status == 402 {
            return Err(Error::new(ErrorKind::NoCapacity, response.text()));
        }
        Ok(response.success()?.json::<Page>()?.servers)
    }

    pub fn label(&self, id: &str, labels: &Pairs) -> Result<()> {
        let labels: BTreeMap<_, _> = labels.iter().cloned().collect();
        let request = self
            .request("PATCH", &format!("/{}", escape(id)))
            .json(&json!({"labels": labels}));
        request.send()?.success().map(drop)
    }

    pub fn delete(&self, id: &str) -> Result<()> {
        self.request("DELETE", &format!("/{}", escape(id)))
            .send()?
            .success()
            .map(drop)
    }

    fn request(&self, method: &str, rest: &str) -> Request {
        Request::new(method, format!("{}{rest}", self.url)).credential(CREDENTIAL)
    }
}
