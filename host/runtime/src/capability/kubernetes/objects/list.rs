//! Lists the objects in reach, a page at a time.

use std::collections::BTreeSet;

use super::{MOST_ATTEMPTS, Object, Objects};
use crate::capability::kubernetes::request::{self, check_size, garbled, parse};
use crate::capability::kubernetes::trim::{Keep, early_token};
use crate::error::{ErrorKind, Failure};
use crate::grants::Verb;

/// The last page is trimmed while the server idles, but each page costs the server a little more.
const PAGE_SIZE: &str = "500";
/// A deleted pod may run for all of its grace period. With a longer one, it counts until it is gone.
const LONGEST_FREE_GRACE_SECONDS: i64 = 180;

impl Objects<'_> {
    pub(in crate::capability) async fn list(
        &self,
        labels: Option<&str>,
        fields: Option<&str>,
        keep: &[String],
    ) -> Result<Vec<String>, Failure> {
        let keep = Keep::new(keep)?;
        let terms = [self.scope().as_str(), labels.unwrap_or_default().trim()];
        let labels = terms
            .into_iter()
            .filter(|terms| !terms.is_empty())
            .collect::<Vec<_>>()
            .join(",");
        self.pages(&labels, fields.unwrap_or_default(), &keep).await
    }

    /// Adds no scope to `labels`.
    async fn pages(&self, labels: &str, fields: &str, keep: &Keep) -> Result<Vec<String>, Failure> {
        let fetch = |token: &str| {
            let pairs = [
                ("limit", PAGE_SIZE),
                ("labelSelector", labels),
                ("fieldSelector", fields),
                ("continue", token),
            ];
            let query = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(pairs.into_iter().filter(|(_, value)| !value.is_empty()))
                .finish();
            async move { request::get(self.server(), &format!("{}?{query}", self.path())).await }
        };
        let mut items = Vec::new();
        let mut bytes = 0;
        let mut attempts = 1;
        let mut answer = fetch("").await;
        loop {
            let body = match answer {
                Err(expired) if expired.kind == ErrorKind::Conflict && attempts < MOST_ATTEMPTS => {
                    (items, bytes, attempts) = (Vec::new(), 0, attempts + 1);
                    answer = fetch("").await;
                    continue;
                }
                answer => answer?,
            };
            // The server prepares the next page while this one is trimmed.
            let early = early_token(&body);
            let ahead = async { Some(fetch(early.as_deref()?).await) };
            let trim = async {
                tokio::task::yield_now().await;
                keep.page(&body).map_err(garbled)
            };
            let (ahead, page) = tokio::join!(ahead, trim);
            let page = page?;
            bytes += page.items.iter().map(String::len).sum::<usize>();
            check_size(bytes)?;
            items.extend(page.items);
            answer = match ahead {
                _ if page.token.is_empty() => return Ok(items),
                Some(ahead) if early.as_ref() == Some(&page.token) => ahead,
                _ => fetch(&page.token).await,
            };
        }
    }

    pub(in crate::capability) fn are_pods(&self) -> bool {
        self.grant.group.is_empty() && self.plural == "pods"
    }

    /// By the host's own count, since a plugin's list may hide some, and over every grant to create pods.
    pub(in crate::capability) async fn count_living_pods(&self) -> Result<usize, Failure> {
        let mut scopes = BTreeSet::new();
        for grant in self
            .access
            .grants
            .kubernetes
            .iter()
            .filter(|grant| grant.allows(Verb::Create, "", "pods"))
        {
            // A patch under another grant can take a pod out of a selector, but not out of its cluster.
            for selector in grant.selector.iter().chain([&self.access.own]) {
                let namespaces = grant
                    .namespaces
                    .iter()
                    .map(|name| if name == "*" { "" } else { name.as_str() });
                scopes.extend(namespaces.map(|namespace| (namespace, selector.as_str())));
            }
        }
        let keep =
            Keep::new(&["metadata.uid", "metadata.deletionGracePeriodSeconds"].map(str::to_owned))?;
        let mut living = BTreeSet::new();
        for (namespace, labels) in scopes {
            let pods = Self {
                namespace: namespace.to_owned(),
                ..self.clone()
            };
            for pod in pods
                .pages(
                    labels,
                    "status.phase!=Succeeded,status.phase!=Failed",
                    &keep,
                )
                .await?
            {
                let Object { metadata } = parse(pod.as_bytes())?;
                if metadata
                    .deletion_grace_period_seconds
                    .is_none_or(|grace| grace > LONGEST_FREE_GRACE_SECONDS)
                {
                    living.insert(metadata.uid);
                }
            }
        }
        Ok(living.len())
    }
}
