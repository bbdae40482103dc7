"""Port forwarding, with one `exec` for each connection."""

from __future__ import annotations

import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ..errors import ConflictError

# A node that runs Ray has Python, which cannot be said of socat or nc.
_RELAY = """
import os, socket, sys, threading
try:
    peer = socket.create_connection(("localhost", int(sys.argv[1])))
except OSError as error:
    sys.exit("cannot forward to port %s of the node: %s" % (sys.argv[1], error))
def send():
    for data in iter(lambda: os.read(0, 65536), b""):
        peer.sendall(data)
    peer.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
for data in iter(lambda: peer.recv(65536), b""):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""
_PYTHON = ["sh", "-c", 'exec "$(command -v python3 || echo python)" "$@"', "sh"]


@contextmanager
def forward(
    local: int, remote: int, on_node: Callable[[Sequence[str]], list[str]]
) -> Iterator[None]:
    """`on_node` gives the command line that runs a program on the node, with its input."""
    try:
        listener = socket.create_server(("127.0.0.1", local))
    except OSError as error:
        raise ConflictError(f"cannot forward port {local}: {error}. Choose another") from error

    def relay(connection: socket.socket) -> None:
        with connection:
            command = on_node([*_PYTHON, "-c", _RELAY, str(remote)])
            subprocess.run(command, stdin=connection.fileno(), stdout=connection.fileno())

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
