"""`SyncCallback`: Tune's hooks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ray.tune import Callback

from .._binary import find_binary
from ..cluster import StrPath, _words
from ..errors import UsageError
from ._run import Run
from ._workers import Workers


class SyncCallback(Callback):
    """Brings what each trial writes in its working directory to the trial's results on the driver.

    `config` is a config file or mapping whose provider knows the workers. With neither that nor
    `namespace`, they are the pods of the driver's own namespace, or else are reached by SSH as
    Ray's bootstrap config says. `upload` is a bucket's URL, which stands for Tune's `storage_path`.
    """

    errors: list[str]
    """Each failure to sync in the last run. Each was logged, and none stopped the run."""

    def __init__(
        self,
        config: StrPath | Mapping[str, Any] | None = None,
        *,
        namespace: str | None = None,
        upload: str | None = None,
        policy: str = "live",
        policy_config: Mapping[str, Any] | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        if upload and not upload.startswith(("s3://", "gs://")):
            raise UsageError(f"{upload!r} is no bucket. Write s3://BUCKET/KEY or gs://BUCKET/KEY")
        if not isinstance(config, Mapping | None):
            config = os.path.abspath(os.path.expanduser(config))
        self._config: str | Mapping[str, Any] | None = config
        self._namespace, self._upload = namespace, upload
        self._job = {"policy": policy, "policy_config": policy_config, "exclude": _words(exclude)}
        self._run: Run | None = None
        self.errors = []

    def setup(self, *_: Any, **__: Any) -> None:
        find_binary()
        # A second Ctrl-C ends a run with no hook, and a notebook may then start another.
        if self._run:
            run, self._run = self._run, None
            run.finish()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        self._started(trial).follow(trial)

    def on_step_end(self, iteration: int, trials: list[Any], **_: Any) -> None:
        if self._run:
            self._run.release_stopped_trials()

    def on_experiment_end(self, trials: list[Any], **_: Any) -> None:
        # A restored experiment may have had no trial left to start, and still owe its upload.
        if trials:
            run, self._run = self._started(trials[0]), None
            run.finish()

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its callbacks for `Tuner.restore`."""
        return self.__dict__ | {"_run": None, "errors": []}

    def _started(self, trial: Any) -> Run:
        if not self._run:
            workers = Workers(self._config, self._namespace)
            self._run = Run(trial.storage, workers, self._upload, self._job)
            self.errors = self._run.errors
        return self._run
