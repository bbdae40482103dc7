"""What every row works with: a folder, an environment of its own, and the workloads."""

import itertools
import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import workloads
from memory import Peaks
from options import Options

Command = Sequence[str | Path]
#: Holds what the benchmark compiles or downloads once.
CACHE = Path.home() / ".cache/nodeferry-dev/bench"


class BenchError(Exception):
    """A command failed, or a copy is wrong."""


class Rig:
    def __init__(self, options: Options, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.nodeferry = str(options.binary)
        self.namespace = f"bench-{os.getpid()}"
        self.trial_count = self.scaled(500, least=5)
        self.checkpoint_mib = 4 * self.scaled(256, least=2)
        self.few_trial_count = self.scaled(50, least=2)
        self.small_checkpoint_mib = 4 * self.scaled(64, least=2)
        self.peaks = Peaks()
        self.scratch = folder / "scratch"
        self._numbers = itertools.count()
        for made in (self.scratch, folder / "home"):
            made.mkdir()
        # No setting, cache or credential of the user's reaches a timed command.
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder / "home"),
            "KUBECONFIG": str(shutil.copy(os.environ["KUBECONFIG"], folder / "kubeconfig")),
            "LANG": "C.UTF-8",
        }

    def scaled(self, count: int, least: int) -> int:
        return max(least, round(count * self.options.scale))

    @cached_property
    def trials(self) -> Path:
        workloads.trials(self.folder / "trials", self.trial_count)
        return self.folder / "trials"

    @cached_property
    def checkpoint(self) -> Path:
        workloads.checkpoint(self.folder / "checkpoint", self.checkpoint_mib)
        return self.folder / "checkpoint"

    @cached_property
    def few_trials(self) -> Path:
        workloads.trials(self.folder / "few-trials", self.few_trial_count)
        return self.folder / "few-trials"

    @cached_property
    def small_checkpoint(self) -> Path:
        workloads.checkpoint(self.folder / "small-checkpoint", self.small_checkpoint_mib)
        return self.folder / "small-checkpoint"

    @property
    def few_trials_name(self) -> str:
        return f"{self.few_trial_count * 40:,} small files"

    @property
    def small_checkpoint_name(self) -> str:
        return f"{self.small_checkpoint_mib:,} MiB checkpoint"

    @property
    def trials_name(self) -> str:
        return f"{self.trial_count * 40:,} small files"

    @property
    def checkpoint_name(self) -> str:
        return f"{self.checkpoint_mib:,} MiB checkpoint"

    def fresh(self) -> Path:
        """A path that nothing has used, which lasts until the row ends."""
        return self.scratch / f"run-{next(self._numbers)}"

    def copy_of(self, source: Path, copy: Path | None = None) -> Path:
        copy = copy or self.fresh()
        self.run(["cp", "-a", source, copy])
        return copy

    def clear(self) -> None:
        # A disk that discards each freed block makes every removal wait, so many go at once.
        remove = 'find "$0" -type f -print0 | xargs -0 -r -n 500 -P 16 rm -f; rm -rf "$0"'
        self.run(["sh", "-c", remove, self.scratch])
        self.scratch.mkdir()

    def run(self, command: Command, stdin: str = "") -> str:
        """Runs a command that is not timed, and returns its output."""
        try:
            done = subprocess.run(
                command,
                cwd=self.folder,
                env=self.environment,
                input=stdin,
                capture_output=True,
                text=True,
            )
        except FileNotFoundError as error:
            raise BenchError(f"{command[0]} is not installed") from error
        if done.returncode != 0:
            raise failure(command, done.stdout + done.stderr)
        return done.stdout

    def check_same(self, source: Path, copy: Path) -> None:
        """Fails unless both hold the same names and bytes."""
        self.run(["diff", "--recursive", "--brief", "--no-dereference", source, copy])

    def check_and_remove(self, source: Path, copy: Path) -> None:
        """For a large copy, which would crowd the page cache."""
        self.check_same(source, copy)
        shutil.rmtree(copy)


def failure(command: Command, output: str) -> BenchError:
    return BenchError(f"{' '.join(map(str, command))}\n{output[-2000:]}")
