//! Keeps from a guest why Kubernetes could not be used.
//!
//! The cause may name the kubeconfig's path and contexts, or quote a credential plugin. The guest gets
//! the kind and a fixed notice, and the cause is put back when the guest's error reaches the user.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::backend::KubernetesApi;
use crate::error::Failure;
use crate::text::sentence;

const NOTICE: &str = "the host cannot use Kubernetes (--verbose says why)";

pub(super) struct Discreet {
    api: Arc<dyn KubernetesApi>,
    /// The latest. Calls that overlap share one server and one identity, and so their causes.
    cause: Mutex<Option<String>>,
}

impl Discreet {
    pub(super) fn new(api: Arc<dyn KubernetesApi>) -> Self {
        Self { api, cause: Mutex::default() }
    }

    fn withhold(&self, mut failure: Failure) -> Failure {
        let cause = sentence(&std::mem::replace(&mut failure.message, NOTICE.to_owned()));
        // A guest need not pass the notice on.
        tracing::debug!("{cause}");
        *self.cause.lock() = Some(cause);
        failure
    }

    pub(super) fn disclose(&self, mut failure: Failure) -> Failure {
        if let Some(cause) = &*self.cause.lock() {
            failure.message = failure.message.replacen(NOTICE, cause, 1);
        }
        failure
    }
}

#[async_trait]
impl KubernetesApi for Discreet {
    async fn current_namespace(&self) -> Result<String, Failure> {
        self.api.current_namespace().await.map_err(|failure| self.withhold(failure))
    }

    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<http::Response<Bytes>, Failure> {
        self.api.send(request).await.map_err(|failure| self.withhold(failure))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    struct LoggedOut;

    fn cause() -> Failure {
        ErrorKind::Denied.because("the token hunter2 in /home/ada/.kube/config has expired")
    }

    #[async_trait]
    impl KubernetesApi for LoggedOut {
        async fn current_namespace(&self) -> Result<String, Failure> {
            Err(cause())
        }

        async fn send(&self, _: http::Request<Vec<u8>>) -> Result<http::Response<Bytes>, Failure> {
            Err(cause())
        }
    }

    #[tokio::test]
    async fn the_guest_gets_only_the_kind_and_the_user_gets_the_cause() {
        let api = Discreet::new(Arc::new(LoggedOut));
        let sent = api.send(http::Request::default()).await;
        for seen in [api.current_namespace().await.unwrap_err(), sent.unwrap_err()] {
            assert_eq!(seen, ErrorKind::Denied.because(NOTICE));
            assert_eq!(api.disclose(seen), cause());
        }
    }
}
