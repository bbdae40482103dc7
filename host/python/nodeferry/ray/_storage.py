"""`storage`: one of the driver's folders, as a file system that workers can use."""

from __future__ import annotations

import os
import threading
from typing import Any

import ray
import ray.cloudpickle
from pyarrow.fs import PyFileSystem

from .._api import Api
from .._host import PrivateHost
from ..cluster import StrPath
from ..errors import UsageError
from . import _handler

ray.cloudpickle.register_pickle_by_value(_handler)

_lock = threading.Lock()
# Each host serves until this process ends, since results point into its folder.
_shares: dict[tuple[int, str, str, int], tuple[Api, _handler.Share]] = {}


def storage(path: StrPath, *, address: str | None = None, port: int = 0) -> PyFileSystem:
    """For `RunConfig(storage_path=path, storage_filesystem=storage(path))`, and `Tuner.restore`.

    Workers reach the folder over TLS at `address`, by default that of this Ray node, and at `port`,
    by default a free one. They can reach nothing else of the driver's.
    """
    if "://" in os.fspath(path):
        raise UsageError(f"{path} is no folder of the driver. For a bucket, see `SyncCallback`")
    folder = os.path.abspath(os.path.expanduser(path))
    address = address or ray.util.get_node_ip_address()
    key = os.getpid(), folder, address, port
    with _lock:
        if key not in _shares:
            _shares[key] = _share({"folder": folder, "address": address, "port": port})
    home = os.path.expanduser("~")
    return PyFileSystem(_handler.Handler(_shares[key][1], folder, os.getcwd(), home))


def _share(request: dict[str, Any]) -> tuple[Api, _handler.Share]:
    os.makedirs(request["folder"], exist_ok=True)
    host = PrivateHost([])
    api = Api(host)
    reply = api.call("POST", "/v1/shares", request)
    host.remember("share", "POST", "/v1/shares", request | {"resume": reply})
    return api, _handler.Share(reply["host"], reply["port"], reply["certificate"], reply["token"])
