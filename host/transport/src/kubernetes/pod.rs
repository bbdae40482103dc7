//! One container of one pod: its exec and its log.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::TryStreamExt;
use http_body_util::BodyExt;
use tokio_util::io::StreamReader;
use url::form_urlencoded;

use super::api::{Api, Refusal, get};
use super::exec;
use super::recent::Pod;
use crate::{Command, Error, Identity, Process, Reader, Result, Transport};

/// How long SPDY is left untried once it has failed where a WebSocket worked.
const SPDY_RESPITE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct PodAddress {
    pub namespace: String,
    pub name: String,
    /// A later pod of the same name is refused.
    pub uid: String,
    /// If none: the pod's annotated default container, or else its first.
    pub container: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LogOptions {
    /// The log of the container's run before its last restart.
    pub previous: bool,
    pub follow: bool,
}

pub struct PodTransport {
    api: Arc<Api>,
    address: PodAddress,
    container: String,
    identity: Identity,
    direct_addresses: Vec<IpAddr>,
    first_seen: Arc<Pod>,
}

impl PodTransport {
    /// Checks that the pod and its container exist. `node` is the id that messages and ledgers use.
    pub async fn open(api: Arc<Api>, node: &str, address: PodAddress) -> Result<Self> {
        let pod = address.read(&api).await?;
        Ok(Self {
            container: address.choose_container(&pod)?,
            identity: Identity {
                name: node.to_owned(),
                instance: address.uid.clone(),
            },
            direct_addresses: pod
                .status
                .pod_ips
                .iter()
                .filter_map(|address| address.ip.parse().ok())
                .collect(),
            first_seen: pod,
            api,
            address,
        })
    }

    /// Whether the container ran when this transport was opened.
    pub fn was_running(&self) -> bool {
        self.require_running(&self.first_seen).is_ok()
    }

    pub async fn logs(&self, options: LogOptions) -> Result<Reader> {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("container", &self.container)
            .append_pair("previous", &options.previous.to_string())
            .append_pair("follow", &options.follow.to_string())
            .finish();
        let request = get(&format!("{}/log?{query}", self.address.path()))?;
        let (head, body) = self.api.stream(&request).await?.into_parts();
        if !head.status.is_success() {
            let refusal = Refusal::parse(head.status.as_u16(), &self.api.collect(body).await?);
            return Err(self.address.refused(
                refusal,
                "show the log of",
                "the verb get on pods/log",
            ));
        }
        Ok(Box::new(StreamReader::new(
            body.into_data_stream().map_err(std::io::Error::other),
        )))
    }

    fn require_running(&self, pod: &Pod) -> Result<()> {
        let status = &pod.status;
        let state = [
            &status.container_statuses,
            &status.init_container_statuses,
            &status.ephemeral_container_statuses,
        ]
        .into_iter()
        .flatten()
        .find(|container| container.name == self.container)
        .and_then(|container| container.state.iter().next());
        let reason = match state {
            Some((state, _)) if state == "running" => return Ok(()),
            Some((state, details)) => details.reason.as_ref().unwrap_or(state),
            None => &status.phase,
        };
        Err(Error::NotRunning {
            pod: self.address.name.clone(),
            container: self.container.clone(),
            reason: reason.clone(),
        })
    }
}

#[async_trait]
impl Transport for PodTransport {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn direct_addresses(&self) -> &[IpAddr] {
        &self.direct_addresses
    }

    async fn spawn(&self, command: &Command) -> Result<Process> {
        self.require_running(&*self.address.read(&self.api).await?)?;
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("container", &self.container)
            .append_pair("stdin", &command.stdin.to_string())
            .append_pair("stdout", "true")
            .append_pair("stderr", &command.terminal.is_none().to_string())
            .append_pair("tty", &command.terminal.is_some().to_string())
            .extend_pairs(command.argv.iter().map(|argument| ("command", argument)))
            .finish();
        let request = get(&format!("{}/exec?{query}", self.address.path()))?;
        // No command starts until SPDY's streams are open, so a second try cannot run it twice.
        let tries_spdy = self
            .api
            .spdy_failed
            .lock()
            .is_none_or(|failed| failed.elapsed() > SPDY_RESPITE);
        let mut fault = None;
        if tries_spdy {
            match self.api.open_spdy(&request).await {
                Ok(Ok(socket)) => return Ok(exec::over_spdy(socket, command)),
                Ok(Err(refusal)) => {
                    fault = Some(refusal).filter(|refusal| matches!(refusal.code, 404 | 500..))
                }
                Err(Error::Unreachable { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        let connection = self
            .api
            .open_websocket(&request)
            .await?
            .map_err(|refusal| {
                // A user who may only use SPDY would otherwise never learn what is wrong with the pod.
                let refusal = fault.filter(|_| refusal.code == 403).unwrap_or(refusal);
                self.address.refused(
                    refusal,
                    "run a command in",
                    "the verbs get and create on pods/exec",
                )
            })?;
        if tries_spdy {
            *self.api.spdy_failed.lock() = Some(Instant::now());
        }
        let can_close_stdin = connection.supports_stream_close();
        Ok(exec::over_websocket(
            connection.into_stream(),
            command,
            can_close_stdin,
        ))
    }
}

impl PodAddress {
    fn path(&self) -> String {
        let escape =
            |name: &str| form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>();
        format!(
            "/api/v1/namespaces/{}/pods/{}",
            escape(&self.namespace),
            escape(&self.name)
        )
    }

    async fn read(&self, api: &Api) -> Result<Arc<Pod>> {
        if let Some(pod) = api.recent.get(&self.namespace, &self.name)
            && pod.metadata.uid == self.uid
        {
            return Ok(pod);
        }
        let response = api.send(get(&self.path())?).await?;
        let pod = match (
            response.status().as_u16(),
            serde_json::from_slice::<Pod>(response.body()),
        ) {
            (200, Ok(pod)) => pod,
            (code, _) => {
                return Err(self.refused(
                    Refusal::parse(code, response.body()),
                    "show",
                    "the verb get on pods",
                ));
            }
        };
        if pod.metadata.uid != self.uid {
            return Err(Error::Replaced {
                pod: self.name.clone(),
            });
        }
        Ok(Arc::new(pod))
    }

    fn choose_container(&self, pod: &Pod) -> Result<String> {
        let spec = &pod.spec;
        let containers: Vec<String> = [
            &spec.containers,
            &spec.init_containers,
            &spec.ephemeral_containers,
        ]
        .into_iter()
        .flatten()
        .map(|container| container.name.clone())
        .collect();
        let annotated = pod
            .metadata
            .annotations
            .default_container
            .as_ref()
            .filter(|name| containers.contains(name));
        let container = self
            .container
            .as_ref()
            .or(annotated)
            .or(containers.first())
            .cloned()
            .unwrap_or_default();
        if !containers.contains(&container) {
            return Err(Error::NoSuchContainer {
                pod: self.name.clone(),
                container,
                containers,
            });
        }
        Ok(container)
    }

    fn refused(&self, Refusal { code, message }: Refusal, action: &str, needed: &str) -> Error {
        match code {
            403 => Error::Forbidden {
                message,
                needed: format!("{needed} in namespace {}", self.namespace),
            },
            404 => Error::NoSuchPod {
                namespace: self.namespace.clone(),
                pod: self.name.clone(),
            },
            _ => Error::Refused {
                action: format!("{action} pod {}", self.name),
                code,
                message,
            },
        }
    }
}
