//! The CNCF Wasm OCI artifact layout: a manifest, a config that lists imports and exports, and the
//! component as the one layer.

use nodeferry_base::{Error, Result};
use nodeferry_runtime::{COMPONENT_BYTES, Plugin, digest};
use serde::Deserialize;
use serde_json::json;

pub(crate) const OCI_IMAGE_MEDIA_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
use super::reference::is_digest;

const CONFIG: &str = "application/vnd.wasm.config.v0+json";
const LAYER: &str = "application/wasm";

/// Has no `urls`, with which a manifest could send the host to any address.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Blob {
    pub(super) media_type: String,
    pub(super) digest: String,
    pub(super) size: u64,
}

#[derive(Deserialize)]
pub(super) struct Manifest {
    config: Blob,
    pub(super) layers: Vec<Blob>,
}

/// The config and the manifest. They depend on the component alone, so that a second push of it has
/// the same digest, and keeps its signatures.
pub(super) fn describe(plugin: &Plugin, size: usize) -> (String, String) {
    let (imports, exports) = plugin.imports_and_exports();
    let config = json!({
        // Other tools insist on a time.
        "created": "1970-01-01T00:00:00Z",
        "architecture": "wasm",
        "os": "wasip2",
        "layerDigests": [plugin.digest()],
        "component": {"exports": exports, "imports": imports},
    })
    .to_string();
    let about = plugin.description();
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": OCI_IMAGE_MEDIA_TYPE,
        "config": {"mediaType": CONFIG, "digest": digest(config.as_bytes()), "size": config.len()},
        "layers": [{
            "mediaType": LAYER,
            "digest": plugin.digest(),
            "size": size,
            "annotations": {"org.opencontainers.image.title": format!("{}.wasm", about.name)},
        }],
        "annotations": {
            "org.opencontainers.image.description": about.summary,
            "org.opencontainers.image.version": about.version,
        },
    });
    (config, manifest.to_string())
}

/// Where a manifest says that its component is.
pub(super) fn component(manifest: &[u8]) -> Result<Blob> {
    let foreign = |fault: &str| {
        Error::usage(format!(
            "it is not a Wasm artifact: {fault}. Check the name, or publish it with `nodeferry plugin push`"
        ))
    };
    let Manifest { config, layers } =
        serde_json::from_slice(manifest).map_err(|_| foreign("it has no config and layers"))?;
    if config.media_type != CONFIG {
        return Err(foreign(&format!(
            "its config is {:.100}, and not {CONFIG}",
            config.media_type
        )));
    }
    match <[Blob; 1]>::try_from(layers) {
        Ok([layer]) if layer.size > COMPONENT_BYTES => Err(Error::usage(format!(
            "its component of {} bytes is over the limit of {} MiB",
            layer.size,
            COMPONENT_BYTES >> 20
        ))),
        Ok([layer]) if layer.media_type == LAYER && is_digest(&layer.digest) => Ok(layer),
        _ => Err(foreign(&format!(
            "it must have one layer, of {LAYER} and with a SHA-256 digest"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn blob(media_type: &str, size: u64) -> Value {
        json!({"mediaType": media_type, "digest": digest(b""), "size": size})
    }

    #[test]
    fn only_one_wasm_layer_within_the_limit_is_fetched() {
        let read = |layers: Value| {
            component(
                json!({"config": blob(CONFIG, 2), "layers": layers})
                    .to_string()
                    .as_bytes(),
            )
        };
        assert_eq!(
            read(json!([blob(LAYER, COMPONENT_BYTES)])).unwrap().size,
            COMPONENT_BYTES
        );
        for (layers, fault) in [
            (json!([blob(LAYER, COMPONENT_BYTES + 1)]), "limit of 64 MiB"),
            (json!([blob(LAYER, 1), blob(LAYER, 1)]), "one layer"),
            (json!([blob("text/plain", 1)]), "one layer"),
            (
                json!([{"mediaType": LAYER, "digest": "../../key", "size": 1}]),
                "SHA-256",
            ),
            (Value::Null, "no config and layers"),
        ] {
            assert!(
                read(layers).unwrap_err().to_string().contains(fault),
                "{fault}"
            );
        }
    }
}
