"""A private `nodeferry serve --owner`. It ends when its input closes, and so with its parent."""

from __future__ import annotations

import atexit
import json
import logging
import os
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from ._binary import find_binary
from ._http import Endpoint
from .errors import Error, HostError, TransferError, UsageError

_log = logging.getLogger("nodeferry")
_START_SECONDS = 60
# So that a host which keeps dying is not started in a tight loop.
_LEAST_SECONDS_APART, _MOST_SECONDS_APART = 2, 30
_LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO}


class PrivateHost:
    """Starts a process when one is needed, and gives each the standing orders of the last."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._flags = list(flags)
        self._folder = os.getcwd()
        self._variables = dict(os.environ)
        self._lock = threading.RLock()
        self._process: _Process | None = None
        self._orders: dict[str, tuple[str, str, Any]] = {}
        self._closed = False
        # Why earlier hosts failed their last flush. A loss is reported by only one flush.
        self._failed_flushes: list[str] = []
        _hosts.add(self)

    def running(self) -> _Process:
        with self._lock:
            if self._closed:
                raise UsageError("this Cluster is closed. Make another")
            if self._process is None or self._process.popen.poll() is not None:
                if self._process:
                    self._keep_failure(self._process)
                self._process = self._start()
                threading.Thread(target=self._outlast, args=[self._process], daemon=True).start()
            return self._process

    def remember(self, key: str, method: str, path: str, body: Any) -> None:
        with self._lock:
            self._orders[key] = (method, path, body)

    def forget(self, key: str) -> None:
        with self._lock:
            self._orders.pop(key, None)

    def close(self) -> None:
        """Waits while the host flushes its jobs."""
        with self._lock:
            owes_a_flush = not self._closed and any(map(_is_job, self._orders))
            self._closed = True
            if not (process := self._process):
                return
            was_dead = process.popen.poll() is not None
        process.end()
        if owes_a_flush:
            self._keep_failure(process)
        if owes_a_flush and (was_dead or process.popen.returncode < 0):
            process = self._start()
            process.end()
            if process.popen.returncode:
                self._failed_flushes.append(process.obituary("could not flush everything"))
        failures, self._failed_flushes = self._failed_flushes, []
        if failures:
            raise TransferError("\n".join(failures))

    def abandon(self) -> None:
        """For the garbage collector, which runs in any thread and under any lock: never waits."""
        self._closed = True
        if process := self._process:
            process.hang_up()

    def _keep_failure(self, process: _Process) -> None:
        """For `close` to raise. After a host that was killed, the next one flushes."""
        if process.popen.returncode > 0 and any(map(_is_job, self._orders)):
            process.end()
            failure = process.obituary("could not flush everything")
            if failure not in self._failed_flushes:
                self._failed_flushes.append(failure)

    def _start(self) -> _Process:
        """With every order or not at all: without a job, `down` would pass over its files."""
        process = _Process(self._flags, self._folder, self._variables)
        try:
            for method, path, body in list(self._orders.values()):
                try:
                    with process.endpoint.open(method, path, body):
                        pass
                except Error as error:
                    raise HostError(f"a new host cannot take up {path}: {error}") from error
        except BaseException:
            process.kill()
            raise
        return process

    def _outlast(self, process: _Process) -> None:
        """Jobs and shares serve others than the caller, and cannot wait for its next call."""
        started, pause = time.monotonic(), _LEAST_SECONDS_APART
        if self._closed:
            process.hang_up()
        process.popen.wait()
        process.end()
        if not self._closed:
            _log.warning("%s", process.obituary("ended"))
        while self._orders and self._process is process and not self._closed:
            time.sleep(max(0, started + pause - time.monotonic()))
            started, pause = time.monotonic(), min(2 * pause, _MOST_SECONDS_APART)
            try:
                self.running()
            except Error as error:
                if not self._closed:
                    _log.error("%s", error)

    def _disown(self) -> None:
        """In a forked child, which gets a host of its own if it needs one, and no jobs."""
        self._lock = threading.RLock()
        self._orders = {key: order for key, order in self._orders.items() if not _is_job(key)}
        self._process = None
        self._failed_flushes = []


class _Process:
    def __init__(self, flags: list[str], folder: str, variables: dict[str, str]) -> None:
        binary = find_binary()
        # A socket's path may hold only about 100 bytes.
        short = len(os.fsencode(tempfile.gettempdir())) < 70
        self._sockets = tempfile.mkdtemp(prefix="nodeferry-", dir=None if short else "/tmp")
        self._last_words: deque[str] = deque(maxlen=5)
        self.endpoint = Endpoint(f"unix:{self._sockets}/host")
        # Unlike a pipe, it can be ended while a forked child holds a copy.
        self._input, its_input = socket.socketpair()
        _inputs.add(self._input)
        try:
            its_input.setblocking(True)
            self.popen = subprocess.Popen(
                [binary, "serve", "--owner", f"--listen={self.endpoint.url}", *flags],
                stdin=its_input.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                cwd=folder,
                env={name: text for name, text in variables.items() if name != "NODEFERRY_SERVER"},
                # Ctrl-C is for the parent, which may still want a flush.
                start_new_session=True,
            )
        except OSError as error:
            self._input.close()
            os.rmdir(self._sockets)
            raise HostError(f"cannot start {binary}: {error}") from error
        finally:
            its_input.close()
        self._logs = threading.Thread(target=self._relay, args=[self.popen.stderr], daemon=True)
        try:
            self._logs.start()
            self.cluster: str = self._greeting(self.popen.stdout)["cluster"]
        except BaseException:
            self.kill()
            raise

    def _greeting(self, stdout: IO[bytes] | None) -> Any:
        assert stdout
        with stdout:
            waiting = select.poll()
            waiting.register(stdout, select.POLLIN)
            line = stdout.readline() if waiting.poll(_START_SECONDS * 1000) else b""
        try:
            return json.loads(line)
        except ValueError:
            self._logs.join(1)
            self.kill()
            kind = UsageError if self.popen.returncode == 2 else HostError
            raise kind(self.obituary("did not start")) from None

    def _relay(self, stderr: IO[bytes]) -> None:
        with stderr:
            for line in stderr:
                level, message = _parse_log(line)
                _log.log(level, "%s", message)
                if level >= logging.WARNING:
                    self._last_words.append(message)

    def obituary(self, what: str) -> str:
        code = self.popen.returncode
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        return "\n".join([f"the nodeferry host {what} ({how})", *self._last_words])

    def hang_up(self) -> None:
        with suppress(OSError):
            self._input.shutdown(socket.SHUT_WR)

    def end(self) -> None:
        self.hang_up()
        self.popen.wait()
        self._input.close()
        shutil.rmtree(self._sockets, ignore_errors=True)
        # Not for long, since a program that the host started may have kept its stderr.
        if self._logs.is_alive():
            self._logs.join(1)

    def kill(self) -> None:
        self.popen.kill()
        self.end()


def _is_job(key: str) -> bool:
    return key.split("/")[-2:-1] == ["jobs"]


def _parse_log(line: bytes) -> tuple[int, str]:
    try:
        record = json.loads(line)
        return _LEVELS.get(record["level"], logging.DEBUG), record["message"]
    except (ValueError, KeyError, TypeError):
        return logging.WARNING, line.decode(errors="replace").rstrip()


def _disown_all() -> None:
    """A child that held an input would keep that host alive after a killed parent."""
    for each in _inputs:
        each.close()
    for host in _hosts:
        host._disown()


def _close_all() -> None:
    """So that jobs are flushed before the program counts as ended."""
    for host in list(_hosts):
        try:
            host.close()
        except (Error, RuntimeError) as error:  # Python 3.12 starts no thread by now.
            _log.error("%s", error)


_hosts: weakref.WeakSet[PrivateHost] = weakref.WeakSet()
_inputs: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
atexit.register(_close_all)
