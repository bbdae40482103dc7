//! One small JSON value that the host keeps for each cluster. It outlives the plugin's version.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::bindings::provider::nodeferry::plugin::state;

fn decode<State: Default + DeserializeOwned>(value: &[u8]) -> Result<State> {
    Ok(if value.is_empty() {
        State::default()
    } else {
        serde_json::from_slice(value)?
    })
}

/// The default until the first update.
pub fn load<State: Default + DeserializeOwned>() -> Result<State> {
    decode(&state::load()?.value)
}

/// Changes the state atomically. `change` runs again if another call got there first.
pub fn update<State, T>(mut change: impl FnMut(&mut State) -> Result<T>) -> Result<T>
where
    State: Default + Serialize + DeserializeOwned,
{
    loop {
        let snapshot = state::load()?;
        let mut value = decode(&snapshot.value)?;
        let outcome = change(&mut value)?;
        let encoded = serde_json::to_vec(&value)?;
        if encoded == snapshot.value || state::swap(snapshot.revision, &encoded)? {
            return Ok(outcome);
        }
    }
}
