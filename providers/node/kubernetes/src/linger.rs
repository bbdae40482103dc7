//! Has a pod wait to be flushed when its own command ends, since its files go when it exits.

use std::collections::BTreeMap;

use nodeferry_sdk::{Error, Interval, Result, Value, json};
use serde::Deserialize;

use crate::Config;

/// Its arguments are the seconds to wait, and then the command. The host removes the folder after a flush.
///
/// It has no `$(` and no `$$`, which Kubernetes would expand.
const SCRIPT: &str = r#"left=$1; shift; ended=/dev/shm/nodeferry-ended
rmdir $ended 2>/dev/null
exec 3<&0
"$@" <&3 3<&- & child=$!
trap 'kill -TERM $child 2>/dev/null' TERM INT
while wait $child; code=$?; kill -0 $child 2>/dev/null; do :; done
mkdir $ended
while [ -d $ended ] && [ $left -gt 0 ]; do sleep 1; left=`expr $left - 1`; done
exit $code"#;

/// Wraps the command of the container that nodeferry connects to.
pub(crate) fn apply(
    config: &Config,
    spec: &mut Value,
    annotations: &BTreeMap<String, String>,
) -> Result<()> {
    let Some(limit) = config
        .linger
        .as_ref()
        .map(Interval::deserialize)
        .transpose()?
    else {
        return Ok(());
    };
    let name = config
        .container
        .as_ref()
        .or(annotations.get("kubectl.kubernetes.io/default-container"));
    let mut containers = spec
        .get_mut("containers")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    let container =
        containers.find(|container| name.is_none_or(|name| container["name"] == **name));
    let Some(command) =
        container.and_then(|container| container.get_mut("command")?.as_array_mut())
    else {
        return Err(Error::invalid_config(
            "`linger` wraps a container's `command`, and this node type has none. Write the image's entry point there",
        ));
    };
    let seconds = limit.as_millis().div_ceil(1000).to_string();
    command.splice(
        ..0,
        ["sh", "-c", SCRIPT, "linger", &seconds].map(|word| json!(word)),
    );
    Ok(())
}
