"""A private `nodeferry serve --owner`. It ends when its input closes, and so with its parent."""

from __future__ import annotations

import atexit
import json
import logging
import os
import select
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import IO, Any

from ._binary import find_binary
from ._http import Endpoint
from .errors import Error, HostError, UsageError

_log = logging.getLogger("nodeferry")
_START_SECONDS = 60
# So that a host which keeps dying is not started in a tight loop.
_LEAST_SECONDS_APART = 2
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
        _hosts.add(self)

    def running(self) -> _Process:
        with self._lock:
            if self._closed:
                raise UsageError("this Cluster is closed. Make another")
            if self._process is None or self._process.popen.poll() is not None:
                self._process = self._start()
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
            self._closed = True
            process, self._process = self._process, None
        if process:
            process.end()

    def _start(self) -> _Process:
        process = _Process(self._flags, self._folder, self._variables)
        for method, path, body in self._orders.values():
            try:
                with process.endpoint.open(method, path, body):
                    pass
            except Error as error:
                _log.warning("the new host could not take up %s: %s", path, error)
        name = "nodeferry host"
        threading.Thread(target=self._outlast, args=[process], name=name, daemon=True).start()
        return process

    def _outlast(self, process: _Process) -> None:
        """Jobs and shares serve others than the caller, and cannot wait for its next call."""
        started = time.monotonic()
        process.logs.join()
        process.end()
        with self._lock:
            if self._process is not process:
                return
            _log.warning("%s", process.obituary("ended"))
        time.sleep(max(0, started + _LEAST_SECONDS_APART - time.monotonic()))
        with self._lock:
            if self._orders and not self._closed:
                try:
                    self.running()
                except Error as error:
                    _log.error("%s", error)

    def _disown(self) -> None:
        """In a forked child, which would else keep the parent's host alive."""
        self._lock = threading.RLock()
        self._orders = {key: order for key, order in self._orders.items() if "/jobs/" not in key}
        process, self._process = self._process, None
        if process and process.popen.stdin:
            process.popen.stdin.close()


class _Process:
    def __init__(self, flags: list[str], folder: str, variables: dict[str, str]) -> None:
        binary = find_binary()
        # A socket's path may hold only about 100 bytes.
        short = len(os.fsencode(tempfile.gettempdir())) < 70
        self._sockets = tempfile.mkdtemp(prefix="nodeferry-", dir=None if short else "/tmp")
        self._last_words: deque[str] = deque(maxlen=5)
        self.endpoint = Endpoint(f"unix:{self._sockets}/host")
        try:
            self.popen = subprocess.Popen(
                [binary, "serve", "--owner", f"--listen={self.endpoint.url}", *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                cwd=folder,
                env={name: text for name, text in variables.items() if name != "NODEFERRY_SERVER"},
                # Ctrl-C is for the parent, which may still want a flush.
                start_new_session=True,
            )
        except OSError as error:
            os.rmdir(self._sockets)
            raise HostError(f"cannot start {binary}: {error}") from error
        self.logs = threading.Thread(target=self._relay, args=[self.popen.stderr], daemon=True)
        self.logs.start()
        self.cluster: str = self._greeting(self.popen.stdout)["cluster"]

    def _greeting(self, stdout: IO[bytes] | None) -> Any:
        assert stdout
        with stdout:
            waiting = select.poll()
            waiting.register(stdout, select.POLLIN)
            line = stdout.readline() if waiting.poll(_START_SECONDS * 1000) else b""
        try:
            return json.loads(line)
        except ValueError:
            self.logs.join(1)
            self.popen.kill()
            self.end()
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

    def end(self) -> None:
        if self.popen.stdin:
            self.popen.stdin.close()
        self.popen.wait()
        shutil.rmtree(self._sockets, ignore_errors=True)


def _parse_log(line: bytes) -> tuple[int, str]:
    try:
        record = json.loads(line)
        return _LEVELS.get(record["level"], logging.DEBUG), record["message"]
    except (ValueError, KeyError, TypeError):
        return logging.WARNING, line.decode(errors="replace").rstrip()


def _disown_all() -> None:
    for host in _hosts:
        host._disown()


def _close_all() -> None:
    """So that jobs are flushed before the program counts as ended."""
    for host in list(_hosts):
        host.close()


_hosts: weakref.WeakSet[PrivateHost] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
atexit.register(_close_all)
