"""`TrainSyncCallback`: the hooks of Ray Train v2.

Train's public `UserCallback` hears of neither the workers nor the run's end, so this builds on the
callbacks that Train itself uses, which `RunConfig` accepts too. They run in the controller, an
actor on the driver's node.
"""

from __future__ import annotations

import json
import os
import posixpath
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray.train.v2._internal.execution.callback import (
    ControllerCallback,
    ReportCallback,
    WorkerGroupCallback,
)
from ray.train.v2.api.callback import RayTrainCallback

from .._binary import find_binary
from ._attempt import NodeAttempt
from ._syncing import Syncing

# The names that Train gives to checkpoints: a date and a time.
_CHECKPOINTS = "checkpoint_????-??-??_*"
# It is the process's, since the controller holds several copies of each callback.
_is_controller = False


class TrainSyncCallback(Syncing, ControllerCallback, WorkerGroupCallback, ReportCallback):
    """Brings what each node's workers write in their working directory to the run's results.

    It takes the arguments of `SyncCallback`, and goes in `ray.train.RunConfig(callbacks=...)`.
    """

    @property
    def errors(self) -> list[str]:
        """Each failure to sync in the last run. Each was logged, and none stopped the run."""
        try:
            errors: list[str] = json.loads(self._errors_file.read_text())
        except FileNotFoundError:
            return []
        return errors

    def after_controller_start(self, train_run_context: Any) -> None:
        global _is_controller
        _is_controller = True
        find_binary()
        self._errors_file.unlink(missing_ok=True)
        self._storage = train_run_context.run_config.storage_context
        staging = f"{self._storage.local_working_directory}-{train_run_context.run_id}"
        self._run = self._new_run(self._storage, staging)
        # A resumed run's last driver may not have uploaded all of these.
        for path in _earlier_checkpoints(self._storage):
            self._run.checkpoint_finished(path)

    def after_worker_group_start(self, worker_group: Any) -> None:
        if not self._run:
            return
        # The workers of one node share a working directory, so one of them answers for all.
        workers = {worker.metadata.node_id: worker for worker in worker_group.get_workers()}
        for worker in workers.values():
            self._run.follow(NodeAttempt(worker, list(workers), self._storage, self._run.folder))

    def after_report(self, training_report: Any, metrics: list[dict[str, Any]]) -> None:
        """Train calls this once all workers have stored their parts, and have reported."""
        if self._run and training_report.checkpoint:
            self._run.checkpoint_finished(training_report.checkpoint.path)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        if self._run:
            self._run.release_all()

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        """The one hook that a run calls however it ends: finished, failed or interrupted."""
        if not (self._run and current_state.is_terminal()):
            return
        run = self._run
        self._run = None
        run.leave_out_unreported(self._storage.experiment_fs_path, _CHECKPOINTS)
        run.finish()
        if run.errors:
            private = os.open(self._errors_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(private, "w") as file:
                json.dump(run.errors, file)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """The controller sends the `RunConfig` to each worker, which gets an empty callback.

        So a worker needs no nodeferry, and never sees `config`.
        """
        if _is_controller:
            return RayTrainCallback, ()
        return object.__new__, (type(self),), self.__dict__

    def _init_errors(self) -> None:
        """The controller works on a copy, and this file is its way back to the driver's object."""
        self._errors_file = Path(tempfile.gettempdir(), f"nodeferry-{secrets.token_hex(8)}.json")


def _earlier_checkpoints(storage: Any) -> list[str]:
    """The paths of those that Train would resume from. It has checked this file already."""
    snapshot = storage.checkpoint_manager_snapshot_path
    with (
        suppress(FileNotFoundError),
        storage.storage_filesystem.open_input_stream(snapshot) as file,
    ):
        results = json.loads(file.read())["checkpoint_results"]
        names = [result["checkpoint_dir_name"] for result in results]
        return [posixpath.join(storage.experiment_fs_path, name) for name in names]
    return []
