use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use nodeferry_runtime::{Failure, KubernetesApi};
use nodeferry_transport::kubernetes::Api;

use super::failure;

pub(in crate::cluster) struct KubernetesBackend(pub(in crate::cluster) Arc<Api>);

#[async_trait]
impl KubernetesApi for KubernetesBackend {
    async fn current_namespace(&self) -> Result<String, Failure> {
        Ok(self.0.target().await.map_err(failure)?.namespace.clone())
    }

    async fn send(
        &self,
        request: http::Request<Vec<u8>>,
    ) -> Result<http::Response<Bytes>, Failure> {
        self.0.send(request).await.map_err(failure)
    }
}
