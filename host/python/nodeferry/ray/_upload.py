"""The job that copies a run's folder from the driver to a bucket."""

from __future__ import annotations

import queue
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..cluster import Cluster
from ..errors import Error, HostError

# Ray says when its checkpoints are finished. Naming a marker keeps the policy from also taking a
# pause for the end, as when one rank is much slower than the others.
_WAIT_FOR_HINTS = {"folders": "checkpoint_*", "marker": "_SUCCESS"}


class Upload:
    """`run` needs a thread of its own. `finish` comes after `stop`, once `run` has returned."""

    def __init__(
        self, cluster: Callable[[], Cluster], folder: str, bucket: str, job: Mapping[str, Any]
    ) -> None:
        self.bucket = bucket
        self._cluster = cluster
        self._folder = folder
        self._name = f"upload-{secrets.token_hex(4)}"
        self._job = dict(job)
        if job["policy"] == "checkpoints":
            self._job["policy_config"] = {**_WAIT_FOR_HINTS, **(job["policy_config"] or {})}
        self._hints: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def run(self, report: Callable[[str], None]) -> None:
        """Starts the job, and passes it each finished checkpoint until `stop`."""
        self._cluster().start_job(self._name, self._folder, self.bucket, **self._job)
        for path in iter(self._hints.get, None):
            try:
                self._hint(path)
            except Error as error:
                report(f"{path} is not uploaded until the run ends: {error}")

    def checkpoint_finished(self, path: str) -> None:
        """Never waits. `path` is relative to the run's folder."""
        self._hints.put(path)

    def stop(self) -> None:
        self._hints.put(None)

    def finish(self, unfinished: Iterable[str]) -> None:
        """Ends with a plain sync of all but `unfinished`, since a policy may hold files back."""
        cluster = self._cluster()
        try:
            cluster.stop_job(self._name)
        except Error:
            # The sync below does the same work, and reports the cause if it fails too.
            with suppress(Error):
                cluster.stop_job(self._name, force=True)
        exclude = [*self._job["exclude"], *map(_only, unfinished)]
        cluster._copy("sync", self._folder, self.bucket, exclude, links="keep")

    def _hint(self, path: str) -> None:
        """Names no node: Ray reports a checkpoint only when every worker's part is stored."""
        try:
            self._cluster().hint("finished", path, job=self._name)
        except HostError:
            # The next host has the job too.
            self._cluster().hint("finished", path, job=self._name)


def _only(path: str) -> str:
    """A glob that matches this path and no other."""
    return "/" + re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)
