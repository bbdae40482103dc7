"""One stretch of one trial on one node, and the folder on the driver that its files go to."""

from __future__ import annotations

import posixpath
import threading
from contextlib import suppress
from typing import Any

import ray

from ._handler import Handler

# The Ray nodes that a trial has run on, one to a line, in the trial's folder.
_NODES_FILE = ".nodes"
# A trainable may still write, as in `cleanup`, after Tune has called it stopped.
_LINGER_SECONDS = 5
_placing = threading.Lock()


class Attempt:
    def __init__(self, trial: Any) -> None:
        self.trial = trial
        # Asked now, so that the actor answers before it is busy with training. Only it knows its
        # working directory, since each node can have a temporary folder of its own.
        self._whereabouts = trial.temporary_state.ray_actor.__ray_call__.remote(
            lambda trainable: (
                ray.util.get_node_ip_address(),
                ray.get_runtime_context().get_node_id(),
                trainable.logdir,
            )
        )
        self._ended, self._hurried = threading.Event(), threading.Event()

    def place(self) -> tuple[str, str, str, str]:
        """The node's address, Ray's id for it, the source and the destination.

        On a new node a trial's logs start anew, so each but the first gets a folder of its own.
        """
        address, node, source = ray.get(self._whereabouts)
        storage = self.trial.storage
        folder = on_driver(storage, storage.trial_fs_path) or self.trial.local_path
        with _placing:
            number = _enrol(storage, node)
        if number > 1:
            folder = posixpath.join(folder, f"node-{number}")
        return address, node, source, folder

    def end(self, *, hurry: bool = False) -> None:
        self._ended.set()
        if hurry:
            self._hurried.set()

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def wait(self) -> None:
        self._ended.wait()
        self._hurried.wait(_LINGER_SECONDS)


def on_driver(storage: Any, path: str) -> str | None:
    """Where a path of Tune's storage is on this machine, if it is."""
    files = storage.storage_filesystem
    if isinstance(handler := getattr(files, "handler", None), Handler):
        return handler.on_driver(path)
    return path if files.type_name == "local" else None


def _enrol(storage: Any, node: str) -> int:
    """Kept in Tune's storage, since a restored driver must go on counting."""
    files, path = storage.storage_filesystem, posixpath.join(storage.trial_fs_path, _NODES_FILE)
    nodes: list[str] = []
    with suppress(FileNotFoundError), files.open_input_stream(path) as known:
        nodes = known.read().decode(errors="replace").split()
    if node not in nodes:
        nodes.append(node)
        files.create_dir(storage.trial_fs_path)
        with files.open_output_stream(path) as known:
            known.write("".join(f"{each}\n" for each in nodes).encode())
    return nodes.index(node) + 1
