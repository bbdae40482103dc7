//! Tells what a file is, so that a refusal can say more than that it did not link.

use crate::error::{ErrorKind, Failure};
use crate::text::quoted;

const PACKAGE: &str = "nodeferry:plugin/";
/// Versions of the contract that share this start are compatible.
const SERIES: &str = "0.1.";
const ALL_THAT_A_POLICY_IMPORTS: [&str; 6] = [
    "types",
    "policy-types",
    "checkpoint-types",
    "log",
    "job-files",
    "controls",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum World {
    Provider,
    Policy,
}

fn refuse<T>(message: impl Into<String>) -> Result<T, Failure> {
    Err(ErrorKind::Unloadable.because(message))
}

pub(crate) fn check_header(bytes: &[u8]) -> Result<(), Failure> {
    match bytes {
        [0, b'a', b's', b'm', _, _, 1, 0, ..] => Ok(()),
        [0, b'a', b's', b'm', _, _, 0, 0, ..] => refuse(
            "is a core WebAssembly module, not a component: build it for the target wasm32-wasip2, \
             or wrap it with `wasm-tools component new`",
        ),
        _ => refuse(
            "is not a WebAssembly component: name the .wasm file that the plugin's build made",
        ),
    }
}

/// The interface and version, if the name is from the contract.
fn of_contract(name: &str) -> Option<(&str, &str)> {
    let rest = name.strip_prefix(PACKAGE)?;
    Some(rest.split_once('@').unwrap_or((rest, "none")))
}

pub(crate) fn recognise(imports: &[&str], exports: &[&str]) -> Result<World, Failure> {
    let mut versions = exports
        .iter()
        .chain(imports)
        .filter_map(|name| of_contract(name));
    if let Some((_, version)) = versions.find(|(_, version)| !version.starts_with(SERIES)) {
        return refuse(format!(
            "was built for version {} of the plugin contract, and this nodeferry has {SERIES}x: \
             rebuild it with this release's SDK, or use the nodeferry that it was built for",
            quoted(version)
        ));
    }
    let has = |interface| {
        exports
            .iter()
            .filter_map(|name| of_contract(name))
            .any(|(name, _)| name == interface)
    };
    match (has("identity"), has("provider"), has("policy")) {
        (true, true, false) => Ok(World::Provider),
        (true, false, true) => {
            let mut imports = imports.iter().filter_map(|name| of_contract(name));
            match imports.find(|(name, _)| !ALL_THAT_A_POLICY_IMPORTS.contains(name)) {
                Some((name, _)) => refuse(format!(
                    "is a sync policy, which may not import {}",
                    quoted(name)
                )),
                None => Ok(World::Policy),
            }
        }
        _ => {
            let some: Vec<_> = exports.iter().take(5).map(|name| quoted(name)).collect();
            let exports = if some.is_empty() {
                "nothing".to_owned()
            } else {
                some.join(", ")
            };
            refuse(format!(
                "is a component for another world: it exports {exports}, \
                 and a plugin is of nodeferry:plugin's world `node-provider` or `sync-policy`"
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_may_import_the_log_and_no_other_capability() {
        let exports = [
            "nodeferry:plugin/identity@0.1.0",
            "nodeferry:plugin/policy@0.1.3",
        ];
        assert_eq!(
            recognise(&["nodeferry:plugin/log@0.1.0"], &exports),
            Ok(World::Policy)
        );
        let refusal = recognise(&["nodeferry:plugin/system@0.1.0"], &exports).unwrap_err();
        assert!(
            refusal.message.contains("may not import `system`"),
            "{refusal}"
        );
    }
}
