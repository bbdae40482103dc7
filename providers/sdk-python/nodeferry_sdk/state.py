"""One small JSON object that the host keeps for each cluster of a provider."""

import json
from collections.abc import Callable
from typing import TypeVar

from wit_world.imports import state

from .description import Json

T = TypeVar("T")


def load() -> Json:
    """Empty until the first update."""
    return _decode(state.load().value)


def update(change: Callable[[Json], T]) -> T:
    """Changes the state atomically. `change` runs again if another call came first."""
    while True:
        snapshot = state.load()
        value = _decode(snapshot.value)
        outcome = change(value)
        encoded = json.dumps(value).encode()
        if encoded == snapshot.value or state.swap(snapshot.revision, encoded):
            return outcome


def _decode(value: bytes) -> Json:
    decoded: Json = json.loads(value or b"{}")
    return decoded
