"""nodeferry for Ray: a node provider, and Tune and Train without shared storage."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._storage import storage
    from .callback import SyncCallback
    from .provider import NodeProvider
    from .train import TrainSyncCallback

__all__ = ["NodeProvider", "SyncCallback", "TrainSyncCallback", "storage"]

_MODULES = {
    "NodeProvider": ".provider",
    "SyncCallback": ".callback",
    "TrainSyncCallback": ".train",
    "storage": "._storage",
}


def __getattr__(name: str) -> Any:
    """Imports late, since the autoscaler has no need of Tune or pyarrow, and may lack them."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
