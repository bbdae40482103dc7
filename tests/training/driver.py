"""The machine that runs nodeferry, and the training command that it starts."""

import re
import subprocess
import threading
from typing import NamedTuple

from frameworks import Failure
from host import Host
from stamps import Stamp
from waiting import PATIENCE_SECONDS


class Driver(Host):
    def output(self, *arguments, **variables):
        """Runs a command that has to succeed, and adds what it printed to commands.log."""
        outcome = self.run(*arguments, **variables)
        said = outcome.stdout + outcome.stderr
        with (self.folder / "commands.log").open("a") as log:
            log.write(f"$ nodeferry {' '.join(arguments)}\n{said}")
        if outcome.code != 0:
            raise Failure(f"`{' '.join(arguments)}` exited with {outcome.code}: {said}")
        return outcome.stdout

    def spawn(self, *arguments):
        return subprocess.Popen(
            [self._binary, *arguments],
            cwd=self.folder,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def check_watch(self):
        if self._watch and self._watch.poll() is not None:
            raise Failure(f"watch exited with {self._watch.returncode}: {self._stderr.read_text()}")

    def kill_watch(self):
        """Also adds what it printed to watches.log, since the next watch starts its files anew."""
        if self.is_watching:
            super().kill_watch()
            with (self.folder / "watches.log").open("ab") as log:
                log.write(self._stdout.read_bytes() + self._stderr.read_bytes())


class Event(NamedTuple):
    pod: str
    rank: int
    kind: str
    stamp: Stamp


class Attempt:
    """One run of the training command on all nodes."""

    def __init__(self, driver, number, command):
        self.number = number
        self._events = []
        self._log = driver.folder / f"attempt-{number}.log"
        self._process = driver.spawn("exec", "--all", "--", "sh", "-c", command)
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    @property
    def exit_code(self):
        """None until it has ended and all its output is read."""
        return None if self._listener.is_alive() else self._process.wait()

    def events(self, kind):
        return [event for event in list(self._events) if event.kind == kind]

    def is_saving(self):
        return len(self.events("saving")) > len(self.events("saved"))

    def last_lines(self):
        """Leaves out the frames of tracebacks, which would push out the first rank's error."""
        lines = self._log.read_text().splitlines()
        telling = [line for line in lines if re.search(r"progress: |Error|Exception|exited", line)]
        return "\n".join((telling or lines)[-30:])

    def stop(self, after_seconds=0):
        self._listener.join(after_seconds)
        self._process.terminate()
        self._process.wait(PATIENCE_SECONDS)
        self._listener.join()

    def _listen(self):
        with self._process.stdout as lines, self._log.open("w", buffering=1) as log:
            for line in lines:
                log.write(line)
                if match := re.search(r"progress: (\S+) (\d+) (\w+) (\d+) (\d+)$", line):
                    stamp = Stamp(int(match[4]), int(match[5]))
                    self._events.append(Event(match[1], int(match[2]), match[3], stamp))
