"""One stretch of work on one node, and the folder on the driver that its files go to."""

from __future__ import annotations

import posixpath
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray

# The Ray nodes that a trial or a Train run has used, one to a line, in its folder.
_NODES_FILE = ".nodes"
# A trainable may still write, as in `cleanup`, after Tune has called it stopped.
_LINGER_SECONDS = 5
_placing = threading.Lock()


class Attempt(ABC):
    def __init__(self, key: str, name: str) -> None:
        self.key = key
        """The same for each attempt at the same work."""
        self.name = name
        """What messages call it."""
        self._ended = threading.Event()
        self._hurried = threading.Event()

    @abstractmethod
    def place(self) -> tuple[str, str, str, str]:
        """The node's address, Ray's id for it, the source and the destination."""

    def has_stopped(self) -> bool:
        """Whether the work is known to have stopped, though no hook has said so."""
        return False

    def end(self, *, hurry: bool = False) -> None:
        self._ended.set()
        if hurry:
            self._hurried.set()

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def wait(self) -> None:
        self._ended.wait()
        self._hurried.wait(_LINGER_SECONDS)


class TrialAttempt(Attempt):
    """A trial of Tune."""

    def __init__(self, trial: Any) -> None:
        super().__init__(trial.trial_id, f"trial {trial}")
        self._trial = trial
        # Asked now, so that the actor answers before it is busy with training. Only it knows its
        # working directory, since each node can have a temporary folder of its own.
        self._whereabouts = trial.temporary_state.ray_actor.__ray_call__.remote(
            lambda trainable: (
                ray.util.get_node_ip_address(),
                ray.get_runtime_context().get_node_id(),
                trainable.logdir,
            )
        )

    def place(self) -> tuple[str, str, str, str]:
        """On a new node a trial's logs start anew, so each but the first gets its own folder."""
        address, node, source = ray.get(self._whereabouts)
        storage = self._trial.storage
        folder = on_driver(storage, storage.trial_fs_path) or self._trial.local_path
        number = _enrol(storage, storage.trial_fs_path, [node])[node]
        if number > 1:
            folder = posixpath.join(folder, f"node-{number}")
        return address, node, source, folder

    def has_stopped(self) -> bool:
        return bool(self._trial.status != self._trial.RUNNING)


class NodeAttempt(Attempt):
    """The workers that a run of Train has on one node. `nodes` are all of its nodes, by rank."""

    def __init__(self, worker: Any, nodes: Sequence[str], storage: Any, results: str) -> None:
        super().__init__(worker.metadata.node_id, f"node {worker.metadata.node_ip}")
        self._address: str = worker.metadata.node_ip
        self._nodes = nodes
        self._storage = storage
        self._results = results

        # Nested, so that it travels by value to a worker that has no nodeferry.
        def working_directory() -> Any:
            from ray.train import get_context

            return get_context().get_storage().local_working_directory

        self._source = worker.execute_async(working_directory)

    def place(self) -> tuple[str, str, str, str]:
        """Each node writes files of the same names, so each gets its own folder."""
        source = ray.get(self._source)
        number = _enrol(self._storage, self._storage.experiment_fs_path, self._nodes)[self.key]
        return self._address, self.key, source, posixpath.join(self._results, f"node-{number}")


def on_driver(storage: Any, path: str) -> str | None:
    """Where a path of Ray's storage is on this machine, if it is."""
    files = storage.storage_filesystem
    # By its name: the handler travels by value, so in Train's controller it has another class.
    if files.type_name == "py::nodeferry":
        return str(files.handler.on_driver(path))
    return path if files.type_name == "local" else None


def _enrol(storage: Any, folder: str, nodes: Sequence[str]) -> dict[str, int]:
    """Each node's number. They are kept in Ray's storage, so that a new driver goes on counting."""
    files = storage.storage_filesystem
    path = posixpath.join(folder, _NODES_FILE)
    known: list[str] = []
    with _placing:
        with suppress(FileNotFoundError), files.open_input_stream(path) as file:
            known = file.read().decode(errors="replace").split()
        if new := [node for node in nodes if node not in known]:
            known += new
            files.create_dir(folder)
            with files.open_output_stream(path) as file:
                file.write("".join(f"{node}\n" for node in known).encode())
    return {node: number for number, node in enumerate(known, 1)}
