"""The jobs of one Tune run. Each has a thread, so that neither the driver nor another job waits."""

from __future__ import annotations

import itertools
import logging
import os
import posixpath
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import ray
from pyarrow.fs import copy_files
from ray.exceptions import RayActorError

from ..cluster import Cluster
from ..errors import Error, HostError, NotFoundError, UnavailableError
from ._attempt import Attempt, on_driver
from ._workers import Workers

_log = logging.getLogger("nodeferry")
_RETRY_SECONDS = 2


class Run:
    def __init__(
        self, storage: Any, workers: Workers, upload: str | None, job: Mapping[str, Any]
    ) -> None:
        self.errors: list[str] = []
        self._storage, self._workers, self._job = storage, workers, job
        self._attempts: dict[str, Attempt] = {}
        self._threads: dict[threading.Thread, Attempt | None] = {}
        self._folders: dict[str, threading.Lock] = {}
        self._finishing = threading.Event()
        self._results = on_driver(storage, storage.experiment_fs_path)
        self._folder = os.path.abspath(self._results or storage.experiment_driver_staging_path)
        self._bucket = upload and posixpath.join(upload, storage.experiment_dir_name)
        self._upload_job = f"upload-{secrets.token_hex(4)}"
        if self._bucket:
            self._spawn(f"the upload to {self._bucket}", self._start_upload)

    def follow(self, trial: Any) -> None:
        for earlier in self._threads.values():
            if earlier and earlier.trial is trial:
                earlier.end(hurry=True)
        attempt = self._attempts[trial.trial_id] = Attempt(trial)
        self._spawn(f"the sync of trial {trial}", lambda: self._sync(attempt), attempt)

    def release_stopped_trials(self) -> None:
        """Tune has no hook for a pause, so every way of stopping is noticed here."""
        for key, attempt in list(self._attempts.items()):
            if attempt.trial.status != attempt.trial.RUNNING:
                self._attempts.pop(key).end()

    def finish(self) -> None:
        self._finishing.set()
        for attempt in filter(None, self._threads.values()):
            attempt.end(hurry=True)
        for thread in self._threads:
            thread.join()
        if not self._results:
            self._guarded("the last copy to Tune's storage", self._store)
        if self._bucket:
            self._guarded(f"the upload to {self._bucket}", self._finish_upload)
        self._guarded("the last flush", self._workers.close)
        if self.errors:
            _log.error("the run's files may not all be home:\n%s", "\n".join(self.errors))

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
            name = f"trial-{secrets.token_hex(6)}"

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
                _log.warning("a later flush of trial %s has succeeded", attempt.trial)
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
            self._report(f"the flush of trial {attempt.trial} failed: {error}")
            return False
        return True

    def _start_upload(self) -> None:
        assert self._bucket
        self._workers.nowhere().start_job(self._upload_job, self._folder, self._bucket, **self._job)

    def _finish_upload(self) -> None:
        """A plain sync, since a policy may still be holding back the last checkpoints."""
        assert self._bucket
        with suppress(Error):
            self._workers.nowhere().stop_job(self._upload_job, force=True)
        self._copy(self._folder, self._bucket)

    def _copy(self, source: str, destination: str) -> None:
        self._workers.nowhere()._copy(
            "sync", source, destination, self._job["exclude"], links="keep"
        )

    def _store(self) -> None:
        """Tune made its own last copy before the trials' last files came."""
        files = self._storage.storage_filesystem
        copy_files(self._folder, self._storage.experiment_fs_path, destination_filesystem=files)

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
                _log.warning("trial %s is not being synced yet: %s", attempt.trial, error)
        if attempt.ends_within(_pause(tries)):
            break
    return start()


def _pause(tries: int) -> float:
    return min(_RETRY_SECONDS * (tries + 1), 60)
