"""The HTTP API of a private host or of a server, which differ only in how they are reached."""

from __future__ import annotations

import json
import os
import subprocess
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from typing import Any

from ._binary import find_binary
from ._host import PrivateHost
from ._http import Endpoint, Hangup, NotConnected
from .errors import Error, HostError, UsageError


class Api:
    def __init__(self, peer: PrivateHost | Endpoint) -> None:
        self._peer = peer
        self.host = peer if isinstance(peer, PrivateHost) else None
        if self.host:
            weakref.finalize(self, self.host.abandon).atexit = False

    def endpoint(self) -> Endpoint:
        return self._peer if isinstance(self._peer, Endpoint) else self._peer.running().endpoint

    def call(self, method: str, path: str, body: Any = None) -> Any:
        with self._open(method, path, body) as (endpoint, reply), endpoint.reading():
            return json.loads(reply.read() or b"null")

    def order(self, method: str, path: str, body: Any, key: str | None = None) -> Any:
        """A call whose effect a server stores, and that a new private host must hear again."""
        reply = self.call(method, path, body)
        if self.host:
            self.host.remember(key or path, method, path, body)
        return reply

    def lines(
        self, method: str, path: str, body: Any = None, hangup: Hangup | None = None
    ) -> Generator[Any, None, None]:
        with self._open(method, path, body, hangup) as (endpoint, reply), endpoint.reading():
            for line in reply:
                yield json.loads(line)

    def command(self, cluster: str) -> tuple[list[str], dict[str, str]]:
        """The start of a command line that works on `cluster`, and its variables."""
        endpoint = self.endpoint()
        argv = [str(find_binary()), f"--server={endpoint.url}", f"--cluster={cluster}"]
        return argv, {**os.environ, "NODEFERRY_TOKEN": endpoint.token or ""}

    def run(self, cluster: str, arguments: Sequence[str]) -> Any:
        """What a command prints with `--json`, for work that needs this machine's files."""
        argv, variables = self.command(cluster)
        ended = subprocess.run(
            [*argv, "--json", *arguments],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        with suppress(ValueError):
            return json.loads(ended.stdout)
        message = ended.stderr.decode(errors="replace").strip().removeprefix("error: ")
        raise (UsageError if ended.returncode == 2 else Error)(message)

    @contextmanager
    def _open(self, method: str, *request: Any) -> Iterator[tuple[Endpoint, HTTPResponse]]:
        with ExitStack() as stack:
            process = self.host and self.host.running()
            endpoint = process.endpoint if process else self.endpoint()
            try:
                reply = stack.enter_context(endpoint.open(method, *request))
            except HostError as error:
                # It is dying, or has lost its socket to a cleaner of temporary files. Any other
                # cause, such as too many open files here, must not cost others their calls.
                is_gone = isinstance(error.__cause__, ConnectionError | FileNotFoundError)
                can_repeat = method == "GET" or isinstance(error, NotConnected)
                if not (process and is_gone and can_repeat):
                    raise
                process.end()
                endpoint = self.endpoint()
                reply = stack.enter_context(endpoint.open(method, *request))
            yield endpoint, reply
