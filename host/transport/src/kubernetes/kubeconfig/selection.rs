//! What one context of a kubeconfig means: where to connect, through what, and as whom.

use kube::config::{AuthInfo, Cluster, Config};
use nodeferry_base::proxy::{self, Proxies};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tower::BoxError;
use url::Url;

use super::file::{Context, Kubeconfig};
use crate::kubernetes::tls;
use crate::{Error, Result};

pub(in crate::kubernetes) struct Selection {
    pub(super) name: String,
    pub(super) context: Context,
    pub(in crate::kubernetes) cluster: Cluster,
    pub(in crate::kubernetes) user: AuthInfo,
}

impl Selection {
    /// Selects `wanted`, or else the current context.
    pub(super) fn of(kubeconfig: &Kubeconfig, wanted: Option<&str>) -> Result<Self> {
        let name = wanted.or(kubeconfig.current_context.as_deref());
        let context = name.map(|name| kubeconfig.context(name)).transpose()?;
        let (Some(name), Some(context)) = (name, context.flatten()) else {
            let missing = name.map_or("current context".into(), |name| format!("context {name}"));
            return Err(Error::Kubeconfig(format!(
                "the kubeconfig has no {missing}. Pass --context with one of: {}",
                kubeconfig.context_names().join(", ")
            )));
        };
        let Some(cluster) = kubeconfig.cluster(&context.cluster)? else {
            return Err(Error::Kubeconfig(format!(
                "the kubeconfig's context {name} names no cluster that the file has. Correct it, or pass --context"
            )));
        };
        Ok(Self {
            name: name.to_owned(),
            user: kubeconfig.user(&context.user)?,
            context,
            cluster,
        })
    }

    pub(super) fn config(&self, proxies: &Proxies) -> Result<Config> {
        self.try_config(proxies).map_err(|cause| {
            Error::Kubeconfig(format!(
                "cannot use the kubeconfig's context {}: {cause}",
                self.name
            ))
        })
    }

    fn try_config(&self, proxies: &Proxies) -> Result<Config, BoxError> {
        let cluster = &self.cluster;
        let server = self.server()?;
        let mut config = Config::new(server.as_str().parse()?);
        if let Some(namespace) = &self.context.namespace {
            config.default_namespace.clone_from(namespace);
        }
        let proxy = match &cluster.proxy_url {
            Some(own) => Some(proxy::parse(own, "its proxy-url")?),
            None => proxies.for_url(&server)?,
        };
        config.proxy_url = proxy.map(|url| url.as_str().parse()).transpose()?;
        if server.scheme() == "http" {
            // No credential travels in the clear. Whom to act as is no secret.
            config.auth_info = AuthInfo {
                impersonate: self.user.impersonate.clone(),
                impersonate_uid: self.user.impersonate_uid.clone(),
                impersonate_groups: self.user.impersonate_groups.clone(),
                impersonate_user_extra: self.user.impersonate_user_extra.clone(),
                ..AuthInfo::default()
            };
            return Ok(config);
        }
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
        config.tls_server_name.clone_from(&cluster.tls_server_name);
        config.root_cert = authorities(
            cluster.certificate_authority_data.as_deref(),
            cluster.certificate_authority.as_deref(),
        )?;
        config.auth_info = self.user.clone();
        if let Some(plugin) = &mut config.auth_info.exec
            && plugin.provide_cluster_info
        {
            plugin.cluster = Some(cluster.try_into()?);
        }
        Ok(config)
    }

    fn server(&self) -> Result<Url, BoxError> {
        let server = self.cluster.server.as_deref().unwrap_or_default().trim();
        let scheme = match server.contains("://") {
            true => "",
            // kubectl would speak plain HTTP, to a server that is plainly meant for TLS.
            false if self.has_tls_settings() => {
                return Err("its server has no scheme. Put https:// in front".into());
            }
            false => "http://",
        };
        let url = Url::parse(&format!("{scheme}{server}")).ok();
        url.filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| "its server is not an address. Write https://HOST[:PORT]".into())
    }

    fn has_tls_settings(&self) -> bool {
        let cluster = &self.cluster;
        cluster.certificate_authority.is_some()
            || cluster.certificate_authority_data.is_some()
            || cluster.insecure_skip_tls_verify == Some(true)
    }
}

/// Returns the certificates to trust in place of the system's, if any are given.
pub(in crate::kubernetes) fn authorities(
    base64: Option<&str>,
    file: Option<&str>,
) -> Result<Option<Vec<Vec<u8>>>, BoxError> {
    let pem = tls::read(base64, file)?;
    Ok(pem.map(|pem| {
        let certificates = CertificateDer::pem_slice_iter(&pem).flatten();
        certificates
            .map(|certificate| certificate.to_vec())
            .collect()
    }))
}
