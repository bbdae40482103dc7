"""Runs nodeferry's commands in a folder of their own."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import bucket
from waiting import PATIENCE_SECONDS, wait_for


@dataclass(frozen=True)
class Rig:
    """What all runs share."""

    binary: Path
    scratch: Path
    minio_port: int

    def namespace(self, run: str) -> str:
        return f"model-{os.getpid()}-{run}"


@dataclass(frozen=True)
class Outcome:
    code: int
    stdout: str
    stderr: str

    def complaint(self) -> str:
        """The errors that the command printed, without its warnings and its progress."""
        errors = [line for line in self.stderr.splitlines() if line.startswith("error")]

        def collect(row: dict[str, object]) -> None:
            if row.get("error"):
                errors.append(f"{row.get('node') or row.get('id') or 'job'}: {row['error']}")

        decoder = json.JSONDecoder(object_hook=collect)
        rest = self.stdout
        while rest := rest.lstrip():
            rest = rest[decoder.raw_decode(rest)[1] :]
        return "\n            ".join(errors)


class Host:
    def __init__(self, rig: Rig, name: str, bucket_url: str | None = None) -> None:
        self.folder = rig.scratch / name
        self.folder.mkdir()
        self.results = self.folder / "results"
        self.state = self.folder / "state/nodeferry"
        self._binary = str(rig.binary)
        self._watch: subprocess.Popen[bytes] | None = None
        self._stdout = self.folder / "watch.out"
        self._stderr = self.folder / "watch.err"
        self._variables = {
            "HOME": str(self.folder),
            "KUBECONFIG": os.environ["KUBECONFIG"],
            "XDG_CACHE_HOME": str(rig.scratch / "cache"),
            "XDG_STATE_HOME": str(self.state.parent),
            "AWS_ENDPOINT_URL": bucket_url or f"http://127.0.0.1:{rig.minio_port}",
            "AWS_REGION": bucket.REGION,
            "AWS_ACCESS_KEY_ID": bucket.KEY,
            "AWS_SECRET_ACCESS_KEY": bucket.SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def is_watching(self) -> bool:
        return self._watch is not None

    def configure(self, text: str) -> None:
        draft = self.folder / "draft"
        draft.write_text(text)
        draft.rename(self.folder / "nodeferry.yaml")

    def run(self, *arguments: str, **variables: str) -> Outcome:
        ended = subprocess.run(
            [self._binary, *arguments],
            cwd=self.folder,
            env=self._variables | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        return Outcome(ended.returncode, ended.stdout, ended.stderr)

    def must(self, *arguments: str) -> None:
        outcome = self.run(*arguments)
        if outcome.code != 0:
            raise OSError(f"{' '.join(arguments)} exited with {outcome.code}: {outcome.stderr}")

    def flush(self) -> Outcome:
        return self.run("flush", "--json")

    def down(self) -> Outcome:
        return self.run("down", "--yes", "--json")

    def start_watch(self) -> None:
        if self._watch:
            return
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            watch = subprocess.Popen(
                [self._binary, "watch", "--json"],
                cwd=self.folder,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        self._watch = watch

        def has_started() -> bool:
            if watch.poll() is not None:
                raise OSError(f"watch exited with {watch.returncode}: {self._stderr.read_text()}")
            return '"watching"' in self._stdout.read_text()

        wait_for("watch to start", has_started)

    def stop_watch(self) -> Outcome:
        """Asks a watch to flush and exit, and returns what it printed from then on."""
        self.start_watch()
        assert self._watch
        events_before = self._stdout.read_bytes().rfind(b"\n") + 1
        errors_before = self._stderr.stat().st_size
        self._watch.terminate()
        code = self._watch.wait(PATIENCE_SECONDS)
        self._watch = None
        events = self._stdout.read_bytes()[events_before:]
        errors = self._stderr.read_bytes()[errors_before:]
        return Outcome(code, events.decode(), errors.decode(errors="replace"))

    def kill_watch(self) -> None:
        if self._watch:
            self._watch.kill()
            self._watch.wait()
            self._watch = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends the watch, so that it cannot deliver late what a flush has left out."""
        if not self._watch:
            yield
            return
        if self._watch.poll() is not None:
            raise OSError(f"watch exited unasked: {self._stderr.read_text()}")
        self._watch.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self._watch.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            yield
        finally:
            self._watch.send_signal(signal.SIGCONT)
