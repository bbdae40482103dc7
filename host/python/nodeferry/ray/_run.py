"""The jobs of one run of Tune or Train. Each has a thread, so that nothing else waits for it."""

from __future__ import annotations

import itertools
import logging
import os
import posixpath
import secrets
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from pyarrow.fs import copy_files
from ray.exceptions import RayActorError

from ..cluster import Cluster
from ..errors import Error, HostError, NotFoundError, UnavailableError
from ._attempt import Attempt, on_driver
from ._upload import Upload
from ._workers import Workers

_log = logging.getLogger("nodeferry")
_RETRY_SECONDS = 2


class Run:
    """If Ray's `storage` is not on the driver, files gather in `staging` until the run ends."""

    def __init__(
        self,
        storage: Any,
        workers: Workers,
        upload: str | None,
        job: Mapping[str, Any],
        staging: str,
    ) -> None:
        self.errors: list[str] = []
        self._storage, self._workers, self._job = storage, workers, job
        self._attempts: dict[str, Attempt] = {}
        self._threads: dict[threading.Thread, Attempt | None] = {}
        self._folders: dict[str, threading.Lock] = {}
        self._finishing = threading.Event()
        self._results = on_driver(storage, storage.experiment_fs_path)
        self.folder = os.path.abspath(self._results or staging)
        # Checkpoints, by their paths inside `folder`.
        self._reported: set[str] = set()
        self._unfinished: set[str] = set()
        self._upload: Upload | None = None
        if upload:
            bucket = posixpath.join(upload, storage.experiment_dir_name)
            started = self._upload = Upload(workers.nowhere, self.folder, bucket, job)
            self._spawn(f"the upload to {bucket}", lambda: started.run(self._report))

    def follow(self, attempt: Attempt) -> None:
        for earlier in self._threads.values():
            if earlier and earlier.key == attempt.key:
                earlier.end(hurry=True)
        self._attempts[attempt.key] = attempt
        self._spawn(f"the sync of {attempt.name}", lambda: self._sync(attempt), attempt)

    def release_stopped(self) -> None:
        for key, attempt in list(self._attempts.items()):
            if attempt.has_stopped():
                self._attempts.pop(key).end()

    def release_all(self) -> None:
        for key in list(self._attempts):
            self._attempts.pop(key).end()

    def checkpoint_finished(self, path: str) -> None:
        """Takes a path in Ray's storage. Only the upload has a checkpoint left to move."""
        if self._upload and (inside := self._inside(path)):
            self._reported.add(inside)
            self._upload.checkpoint_finished(inside)

    def leave_out_unreported(self, parent: str, names: str) -> None:
        """Keeps from the bucket each checkpoint in `parent` that a failure cut short."""
        if self._upload and (inside := self._inside(parent)):
            paths = Path(self.folder, inside).glob(names)
            found = {os.path.relpath(path, self.folder) for path in paths}
            self._unfinished |= found - self._reported

    def finish(self) -> None:
        self._finishing.set()
        for attempt in filter(None, self._threads.values()):
            attempt.end(hurry=True)
        if self._upload:
            self._upload.stop()
        for thread in self._threads:
            thread.join()
        if not self._results:
            self._guarded("the last copy to Ray's storage", self._store)
        if upload := self._upload:
            self._guarded(f"the upload to {upload.bucket}", lambda: upload.finish(self._unfinished))
        self._guarded("the last flush", self._workers.close)
        if self.errors:
            _log.error("the run's files may not all be home:\n%s", "\n".join(self.errors))

    def _inside(self, path: str) -> str | None:
        """A path of Ray's storage, relative to `folder`. None if the driver does not hold it."""
        if not self._results:
            return None
        inside = os.path.relpath(path, self._storage.experiment_fs_path)
        return None if inside.split("/")[0] == ".." else inside

    def _sync(self, attempt: Attempt) -> None:
        try:
            address, ray_node, source, folder = attempt.place()
        except RayActorError:
            # The actor died before it had run anything.
            return
        with self._folders.setdefault(folder, threading.Lock()):
            if address == ray.util.get_node_ip_address():
                attempt.wait()
                if os.path.isdir(source):
                    self._copy(source, folder)
                return
            name = f"ray-{secrets.token_hex(6)}"

            def start() -> Cluster:
                cluster, node = self._workers.at(address, ray_node)
                cluster.start_job(name, f"{node}:{source}", folder, **self._job)
                return cluster

            cluster = _persist(start, attempt)
            attempt.wait()
            if self._stop(cluster, name, attempt):
                return
        # Outside the lock, so that the trial's next attempt does not wait for this one's files.
        self._keep_flushing(cluster, name, attempt)

    def _keep_flushing(self, cluster: Cluster, job: str, attempt: Attempt) -> None:
        """Tries until the run ends. A job that is left then is in the host's own last flush."""
        for tries in itertools.count():
            is_last = self._finishing.wait(_pause(tries))
            if self._stop(cluster, job, attempt):
                _log.warning("a later flush of %s has succeeded", attempt.name)
                return
            if is_last:
                return

    def _stop(self, cluster: Cluster, job: str, attempt: Attempt) -> bool:
        """Whether the job was flushed and stopped. If not, it runs on.

        Each failure is reported, even if the next try succeeds: a loss fails only one flush.
        """
        try:
            try:
                cluster.stop_job(job)
            except HostError:
                # The next host has the job too.
                cluster.stop_job(job)
        except Error as error:
            self._report(f"the flush of {attempt.name} failed: {error}")
            return False
        return True

    def _copy(self, source: str, destination: str) -> None:
        self._workers.nowhere()._copy(
            "sync", source, destination, self._job["exclude"], links="keep"
        )

    def _store(self) -> None:
        """Tune made its own last copy before the trials' last files came, and Train makes none."""
        if not os.path.isdir(self.folder):
            return
        files = self._storage.storage_filesystem
        copy_files(self.folder, self._storage.experiment_fs_path, destination_filesystem=files)

    def _spawn(self, what: str, work: Callable[[], None], attempt: Attempt | None = None) -> None:
        thread = threading.Thread(target=self._guarded, args=[what, work], name=what, daemon=True)
        thread.start()
        living = {each: its for each, its in self._threads.items() if each.is_alive()}
        self._threads = living | {thread: attempt}

    def _guarded(self, what: str, work: Callable[[], None]) -> None:
        """An exception in a hook would cost the user the whole experiment's results."""
        try:
            work()
        except Exception as error:
            self._report(f"{what} failed: {error}")

    def _report(self, failure: str) -> None:
        if failure not in self.errors:
            self.errors.append(failure)
            _log.error("%s", failure)


def _persist(start: Callable[[], Cluster], attempt: Attempt) -> Cluster:
    """A moment's outage must not cost a long trial all of its files."""
    for tries in itertools.count():
        try:
            return start()
        except (UnavailableError, NotFoundError) as error:
            if tries == 0:
                _log.warning("%s is not being synced yet: %s", attempt.name, error)
        if attempt.ends_within(_pause(tries)):
            break
    return start()


def _pause(tries: int) -> float:
    return min(_RETRY_SECONDS * (tries + 1), 60)
