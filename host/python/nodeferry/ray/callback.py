"""`SyncCallback`: Tune's hooks."""

from __future__ import annotations

from typing import Any

from ray.tune import Callback

from .._binary import find_binary
from ._attempt import TrialAttempt
from ._run import Run
from ._syncing import Syncing

_CHECKPOINTS = "checkpoint_" + "[0-9]" * 6


class SyncCallback(Syncing, Callback):
    """Brings what each trial writes in its working directory to the trial's results on the driver.

    `config` is a config file or mapping whose provider knows the workers. With neither that nor
    `namespace`, they are the pods of the driver's own namespace, or else are reached by SSH as
    Ray's bootstrap config says. `upload` is a bucket's URL, which stands for Tune's `storage_path`.
    """

    errors: list[str]
    """Each failure to sync in the last run. Each was logged, and none stopped the run."""

    def setup(self, *_: Any, **__: Any) -> None:
        find_binary()
        # A second Ctrl-C ends a run with no hook, and a notebook may then start another.
        if self._run:
            run, self._run = self._run, None
            run.finish()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        self._started(trials).follow(TrialAttempt(trial))

    def on_checkpoint(
        self, iteration: int, trials: list[Any], trial: Any, checkpoint: Any, **_: Any
    ) -> None:
        self._started(trials).checkpoint_finished(checkpoint.path)

    def on_step_end(self, iteration: int, trials: list[Any], **_: Any) -> None:
        """Tune has no hook for a pause, so every way of stopping is noticed here."""
        if self._run:
            self._run.release_stopped()

    def on_experiment_end(self, trials: list[Any], **_: Any) -> None:
        # A restored experiment may have had no trial left to start, and still owe its upload.
        if not trials:
            return
        run = self._started(trials)
        self._run = None
        for trial in trials:
            if trial.storage and trial.status != trial.TERMINATED:
                run.leave_out_unreported(trial.storage.trial_fs_path, _CHECKPOINTS)
        run.finish()

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its callbacks for `Tuner.restore`."""
        return self.__dict__ | {"_run": None, "errors": []}

    def _init_errors(self) -> None:
        self.errors = []

    def _started(self, trials: list[Any]) -> Run:
        if not self._run:
            storage = trials[0].storage
            self._run = self._new_run(storage, storage.experiment_driver_staging_path)
            self.errors = self._run.errors
            # A restored experiment's last driver may not have uploaded all of these.
            for trial in trials:
                for result in trial.run_metadata.checkpoint_manager.best_checkpoint_results:
                    self._run.checkpoint_finished(result.checkpoint.path)
        return self._run
