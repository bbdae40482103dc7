//! Runs a kubeconfig's `exec` credential plugin.
//!
//! kube can do this too, but runs the program several times for one client, which costs seconds with
//! the cloud vendors' plugins, and hands it a piped stdin that belongs to the user's command.

use std::process::Stdio;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use super::Audience;
use crate::{Error, Result};

/// Long enough to finish a login in a browser.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct ExecCredential {
    status: Credential,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Credential {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

/// Replaces the user's plugin, if any, with the credential that it gives, and says when that expires.
pub(super) async fn apply(user: &mut AuthInfo, audience: Audience) -> Result<Option<SystemTime>> {
    let Some(plugin) = user.exec.take() else {
        return Ok(None);
    };
    if user.token.is_some() {
        return Ok(None);
    }
    let credential = run(&plugin, audience).await.map_err(|cause| {
        // Only the program is named: its arguments and its output may hold secrets.
        let program = plugin.command.as_deref().unwrap_or_default();
        Error::Credentials(format!(
            "the kubeconfig's credential plugin `{program}` {cause}"
        ))
    })?;
    user.token = credential.token.map(Into::into);
    if let (Some(certificate), Some(key)) = (
        credential.client_certificate_data,
        credential.client_key_data,
    ) {
        user.client_certificate_data = Some(STANDARD.encode(certificate));
        user.client_key_data = Some(STANDARD.encode(key).into());
    }
    // A time that cannot be read costs one refused request, after which the plugin runs again.
    Ok(credential
        .expiration_timestamp
        .and_then(|time| humantime::parse_rfc3339(&time).ok()))
}

async fn run(plugin: &ExecConfig, audience: Audience) -> Result<Credential, String> {
    let interactive =
        audience == Audience::Typist && plugin.interactive_mode != Some(ExecInteractiveMode::Never);
    let mut request = json!({
        "apiVersion": plugin.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": interactive},
    });
    if plugin.provide_cluster_info {
        request["spec"]["cluster"] = json!(plugin.cluster);
    }
    let variables = plugin
        .env
        .iter()
        .flatten()
        .filter_map(|pair| pair.get("name").zip(pair.get("value")));
    let child = tokio::process::Command::new(plugin.command.as_deref().unwrap_or_default())
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if interactive {
            Stdio::inherit()
        } else {
            Stdio::null()
        })
        .stdout(Stdio::piped())
        .stderr(match audience {
            Audience::Nobody => Stdio::piped(),
            Audience::Reader | Audience::Typist => Stdio::inherit(),
        })
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| {
            let hint = plugin
                .install_hint
                .as_deref()
                .unwrap_or("Install it, or put it on your PATH");
            format!("cannot start: {error}. {hint}")
        })?;
    let output = tokio::time::timeout(PATIENCE, child.wait_with_output())
        .await
        .map_err(|_| {
            format!(
                "gave no answer in {}. Log in again",
                humantime::format_duration(PATIENCE)
            )
        })?
        .map_err(|error| format!("failed: {error}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("failed ({}). Log in again\n{said}", output.status)
            .trim_end()
            .to_owned());
    }
    serde_json::from_slice::<ExecCredential>(&output.stdout)
        .map(|answer| answer.status)
        .map_err(|_| {
            "printed something other than an ExecCredential. Run it yourself to see what".into()
        })
}
