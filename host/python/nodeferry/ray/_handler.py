"""The file system that `storage` returns. It travels by value, so it imports no nodeferry."""

from __future__ import annotations

import io
import json
import os
import posixpath
import select
import shutil
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlencode

import pyarrow
from pyarrow.fs import FileInfo, FileSelector, FileSystemHandler, FileType

# Long enough for the driver to replace a host that died.
_PATIENCE_SECONDS = 15
_CONNECT_SECONDS = 5
_SILENCE_SECONDS = 300
# Well before the driver would close an idle connection.
_IDLE_SECONDS = 2
# A smaller file is sent in one piece.
_BUFFER = 8 << 20
_TYPES = {"file": FileType.File, "folder": FileType.Directory}
_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}


class Share:
    """The driver's listener. A connection serves one request at a time, and is then used again."""

    def __init__(self, host: str, port: int, certificate: str, token: str) -> None:
        self.host, self.port, self._certificate, self._token = host, port, certificate, token
        #: Each with the process that opened it, and the end of its last request.
        self._idle: list[tuple[HTTPSConnection, int, float]] = []

    def __reduce__(self) -> tuple[type[Share], tuple[str, int, str, str]]:
        return Share, (self.host, self.port, self._certificate, self._token)

    @contextmanager
    def ask(
        self, method: str, route: str, body: bytes | None = None, **query: str
    ) -> Iterator[HTTPResponse]:
        connection = self.send(method, route, query, {}, body)
        reply = self.reply(connection)
        try:
            yield reply
        finally:
            self.release(connection, reply)

    def release(self, connection: HTTPSConnection, reply: HTTPResponse) -> None:
        """Keeps the connection, if all of the reply has been read."""
        if connection.sock and (reply.isclosed() or reply.length == 0):
            reply.close()
            self._idle.append((connection, os.getpid(), time.monotonic()))
        else:
            connection.close()

    def send(
        self,
        method: str,
        route: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        body: bytes | None = None,
    ) -> HTTPSConnection:
        headers = {"Authorization": f"Bearer {self._token}", **headers}
        if method == "POST":
            headers["Content-Type"] = "application/json"
        connection = self._take_idle() or self._connect()
        # A refusal can come before the body is sent, and is then waiting to be read.
        with suppress(OSError):
            connection.request(method, f"/v1/{route}?{urlencode(query)}", body, headers)
        return connection

    def reply(self, connection: HTTPSConnection) -> HTTPResponse:
        try:
            reply = connection.getresponse()
            problem = json.load(reply)["error"] if reply.status >= 300 else None
        except (OSError, HTTPException) as error:
            connection.close()
            raise self.lost(error) from error
        if problem:
            connection.close()
            raise _ERRORS.get(reply.status, OSError)(f"on the driver: {problem['message']}")
        return reply

    def lost(self, why: object) -> ConnectionError:
        return ConnectionError(f"the driver's storage at {self} went away in mid-request ({why})")

    def _take_idle(self) -> HTTPSConnection | None:
        with suppress(IndexError):
            while True:
                connection, owner, since = self._idle.pop()
                # One that the driver has closed can be read.
                closed = select.poll()
                closed.register(connection.sock, select.POLLIN)
                is_fresh = time.monotonic() - since < _IDLE_SECONDS and not closed.poll(0)
                if is_fresh and owner == os.getpid():
                    return connection
                connection.close()
        return None

    def _connect(self) -> HTTPSConnection:
        # The one certificate is all that is trusted, so its name adds nothing.
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.check_hostname = False
        trust.load_verify_locations(cadata=self._certificate)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            peer = HTTPSConnection(self.host, self.port, timeout=_CONNECT_SECONDS, context=trust)
            try:
                peer.connect()
            except OSError as error:
                peer.close()
                if isinstance(error, ssl.SSLCertVerificationError) or time.monotonic() > deadline:
                    raise ConnectionError(
                        f"cannot reach the driver's storage at {self} ({error}). Check that the "
                        "driver still runs, and that a firewall or network policy lets this node "
                        "connect. `nodeferry.ray.storage` takes an `address` and a `port`"
                    ) from error
                time.sleep(0.25)
            else:
                peer.sock.settimeout(_SILENCE_SECONDS)
                return peer

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Handler(FileSystemHandler):  # type: ignore[misc]
    """Takes the driver's own paths, so that what Tune prints and returns can be opened there."""

    def __init__(self, share: Share, folder: str, current_folder: str, home: str) -> None:
        self._share, self._folder = share, folder
        self._current_folder, self._home = current_folder, home

    def on_driver(self, path: str) -> str:
        """A relative path that does not lead into the folder by itself starts there."""
        # Tune leaves `~` to a file system that is not its own.
        if path.partition("/")[0] == "~":
            path = self._home + path[1:]
        for start in (self._current_folder, self._folder):
            whole = posixpath.normpath(posixpath.join(start, path))
            if posixpath.commonpath([whole, self._folder]) == self._folder:
                return whole
        raise PermissionError(
            f"{path} is outside {self._folder}, the folder that the driver shares. Give RunConfig "
            f"storage_path={self._folder!r}"
        )

    def get_type_name(self) -> str:
        return "nodeferry"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        return [self._info(path) for path in paths]

    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        base = selector.base_dir
        try:
            entries = self._entries(base, "all" if selector.recursive else "1")
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise
        skipped = len(self._inside(base))
        return [_info(posixpath.join(base, e["path"][skipped:].lstrip("/")), e) for e in entries]

    def create_dir(self, path: str, recursive: bool) -> None:
        self._do("PUT", "folders", path=self._inside(path))

    def delete_dir(self, path: str) -> None:
        self._do("DELETE", "files", path=self._inside(path), recursive="true")

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        for info in self.get_file_info_selector(FileSelector(path, missing_dir_ok)):
            self.delete_dir(info.path)

    def delete_root_dir_contents(self) -> None:
        self.delete_dir_contents(self._folder)

    def delete_file(self, path: str) -> None:
        self._do("DELETE", "files", path=self._inside(path))

    def move(self, src: str, dest: str) -> None:
        places = {"from": self._inside(src), "to": self._inside(dest)}
        self._do("POST", "moves", json.dumps(places).encode())

    def copy_file(self, src: str, dest: str) -> None:
        with self.open_input_stream(src) as source:
            writer = _Writer(self._share, self._inside(dest))
            shutil.copyfileobj(source, writer, _BUFFER)
            writer.close()

    def open_input_stream(self, path: str) -> pyarrow.NativeFile:
        return self.open_input_file(path)

    def open_input_file(self, path: str) -> pyarrow.NativeFile:
        return pyarrow.PythonFile(_Buffered(_Reader(self._share, self._inside(path))), mode="r")

    def open_output_stream(self, path: str, metadata: object) -> pyarrow.NativeFile:
        return pyarrow.PythonFile(_Writer(self._share, self._inside(path)), mode="w")

    def open_append_stream(self, path: str, metadata: object) -> pyarrow.NativeFile:
        raise NotImplementedError("the driver's storage replaces files whole. Write a new file")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handler) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[str, str]:
        return str(self._share), self._folder

    def _inside(self, path: str) -> str:
        return self.on_driver(path).removeprefix(self._folder).lstrip("/")

    def _info(self, path: str) -> FileInfo:
        try:
            return _info(path, self._entries(path, "0")[0])
        except FileNotFoundError:
            return FileInfo(path, FileType.NotFound)

    def _entries(self, path: str, depth: str) -> list[dict[str, Any]]:
        with self._share.ask("GET", "entries", path=self._inside(path), depth=depth) as reply:
            entries: list[dict[str, Any]] = json.load(reply)
        return entries

    def _do(self, method: str, route: str, body: bytes | None = None, **query: str) -> None:
        with self._share.ask(method, route, body, **query):
            pass


def _info(path: str, entry: Mapping[str, Any]) -> FileInfo:
    kind = _TYPES.get(entry["kind"], FileType.Unknown)
    modified = datetime.fromisoformat(entry["modified"][:19] + "+00:00")
    size = entry["size"] if kind == FileType.File else None
    return FileInfo(path, kind, mtime=modified, size=size)


class _Reader(io.RawIOBase):
    """One reply, read in order. A seek asks again from the new place."""

    def __init__(self, share: Share, path: str) -> None:
        self._share, self._path = share, path
        self._connection: HTTPSConnection | None = None
        self._position = 0
        self._request({})
        self.size = self._reply.length or 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size or not len(buffer):
            return 0
        if self._position != self.size - (self._reply.length or 0):
            self._request({"Range": f"bytes={self._position}-"})
            if self._position + (self._reply.length or 0) != self.size:
                raise OSError(f"{self._path} was replaced on the driver while it was read")
        if not (count := self._reply.readinto(buffer)):
            raise self._share.lost(f"{self._path} was cut short")
        self._position += count
        return count

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _request(self, headers: Mapping[str, str]) -> None:
        self._hang_up()
        connection = self._share.send("GET", "files", {"path": self._path}, headers)
        self._reply = self._share.reply(connection)
        self._connection = connection

    def _hang_up(self) -> None:
        if self._connection:
            self._share.release(self._connection, self._reply)
            self._connection = None


class _Buffered(io.BufferedReader):
    """Makes room only for what the file has left. Ray asks for 64 MiB, however small the file."""

    def __init__(self, reader: _Reader) -> None:
        super().__init__(reader)
        self._size = reader.size

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self._size - self.tell())
        return super().read(left if size is None or size < 0 else min(size, left))


class _Writer:
    """Not an `io` class, whose finalizer would close, and so deliver, half of a file."""

    def __init__(self, share: Share, path: str) -> None:
        self._share, self._path = share, path
        self._connection: HTTPSConnection | None = None
        self._pending = bytearray()
        self._written = 0
        self.closed = False

    def write(self, data: Any) -> int:
        count = memoryview(data).nbytes
        self._written += count
        if len(self._pending) + count < _BUFFER:
            self._pending += data
        else:
            self._stream(self._pending, data)
            self._pending.clear()
        return count

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        """Nothing shows on the driver before `close`."""

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if not self._connection:
            with self._share.ask("PUT", "files", bytes(self._pending), path=self._path):
                return
        with closing(self._connection):
            self._stream(self._pending, end=b"0\r\n\r\n")
            self._share.reply(self._connection)

    def _stream(self, *pieces: Any, end: bytes = b"") -> None:
        self._connection = self._connection or self._share.send(
            "PUT", "files", {"path": self._path}, {"Transfer-Encoding": "chunked"}
        )
        try:
            for piece in filter(len, pieces):
                for part in (b"%x\r\n" % memoryview(piece).nbytes, piece, b"\r\n"):
                    self._connection.sock.sendall(part)
            self._connection.sock.sendall(end)
        except OSError as error:
            self.closed = True
            with closing(self._connection):
                # The driver may have said why, as when its disk is full.
                self._share.reply(self._connection)
            raise self._share.lost(error) from error
