"""One request to a host or a server. Each has a connection of its own, so threads share nothing."""

from __future__ import annotations

import ipaddress
import json
import os
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

from .errors import Error, HostError, UsageError, _from_reply

_CONNECT_SECONDS = 10


class NotConnected(HostError):
    """Nothing was sent, so the request may be made again."""


def segment(text: str) -> str:
    """`text` as one part of a URL's path."""
    if text in ("", ".", ".."):
        raise UsageError(f"{text!r} cannot name a cluster, a node or a job")
    return quote(text, safe="")


class Hangup:
    """Call it to end, from another thread, the request that it was given to."""

    def __init__(self) -> None:
        self._called = False
        self._socket: socket.socket | None = None

    def __call__(self) -> None:
        self._called = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def hold(self, connection: socket.socket) -> None:
        self._socket = connection
        if self._called:
            self()


@dataclass(frozen=True)
class Endpoint:
    """`url` is `unix:PATH`, `https://HOST[:PORT]`, or `http://` on this machine."""

    url: str
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.scheme != "unix" and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise UsageError(f"{self.url!r} is no server. Write https://HOST:PORT or unix:PATH")
        if parts.scheme == "http" and not _is_loopback(parts.hostname):
            raise UsageError(f"{self.url} would carry the token in clear. Use https://")
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise UsageError("the token holds a character that no token has. Copy it again")

    @contextmanager
    def open(
        self, method: str, path: str, body: Any = None, hangup: Hangup | None = None
    ) -> Iterator[HTTPResponse]:
        """The successful reply, unread. A failure is raised as its kind of `Error`."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        data = None
        if body is not None:
            data = json.dumps(body, default=_as_json).encode()
            headers["Content-Type"] = "application/json"
        prefix = "" if self.url.startswith("unix:") else urlsplit(self.url).path.rstrip("/")
        with closing(self._connect()) as connection:
            if hangup:
                hangup.hold(connection.sock)
            with self.reading():
                # A refusal can come before the body is sent, and is then waiting to be read.
                try:
                    connection.request(method, prefix + path, data, headers)
                except (BrokenPipeError, ConnectionResetError):
                    if data is None:
                        raise
                reply = connection.getresponse()
                if reply.status >= 300:
                    raise _problem(reply)
            with reply:
                yield reply

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Tells a broken reply from a failure of whoever consumes it."""
        try:
            yield
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            raise HostError(
                f"nodeferry at {self.url} went away before it had answered ({error}). What was "
                "asked may have been done: check, and try again"
            ) from error

    def _connect(self) -> HTTPConnection:
        parts = urlsplit(self.url)
        try:
            if parts.scheme == "unix":
                return _UnixConnection(self.url.removeprefix("unix:"))
            if parts.scheme == "http":
                connection = HTTPConnection(parts.netloc, timeout=_CONNECT_SECONDS)
            else:
                trust = ssl.create_default_context(cafile=os.environ.get("NODEFERRY_SERVER_CA"))
                connection = HTTPSConnection(parts.netloc, timeout=_CONNECT_SECONDS, context=trust)
            connection.connect()
        except (OSError, HTTPException) as error:
            raise NotConnected(f"cannot reach nodeferry at {self.url}: {error}") from error
        _notice_a_dead_peer(connection.sock)
        return connection


class _UnixConnection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self.sock = socket.socket(socket.AF_UNIX)
        try:
            self.sock.settimeout(None)
            self.sock.connect(path)
        except OSError:
            self.close()
            raise


def _notice_a_dead_peer(connection: socket.socket) -> None:
    """A copy may take hours, so no timeout fits. Probes end the wait if the machine vanishes."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise UsageError(f"a {type(value).__name__} has no form in JSON. Give text, or a number")


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _problem(reply: HTTPResponse) -> Error:
    try:
        return _from_reply(json.load(reply)["error"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return HostError(
            f"the answer was {reply.status} {reply.reason}, and not nodeferry's. Check the URL, "
            "and any proxy in front"
        )
