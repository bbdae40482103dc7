"""Stands before MinIO for one host and its pods, so that a run can have an outage of its own."""

import re
import socket
import threading
from contextlib import suppress

from cluster import NODE_ADDRESS

SERVED = re.compile(rb"HTTP/1.1 20[06] .*\r\netag:", re.IGNORECASE | re.DOTALL)


class Proxy:
    def __init__(self, server_port: int) -> None:
        self._server_port = server_port
        self._listener = socket.create_server((NODE_ADDRESS, 0))
        self.url = f"http://{NODE_ADDRESS}:{self._listener.getsockname()[1]}"
        self.is_down = False
        # Whether MinIO has stored or served a part for a pod. A pod has no key, so that was signed.
        self.has_served_a_pod = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            answers = threading.Thread(target=self._forward, args=[server, client], daemon=True)
            answers.start()
            self._forward(client, server)
            answers.join()

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        """Copies until either end closes or the outage begins, which cuts a request short."""
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            is_to_pod = target.getpeername()[0] not in (NODE_ADDRESS, "127.0.0.1")
            while (data := source.recv(1 << 16)) and not self.is_down:
                if is_to_pod and SERVED.match(data):
                    self.has_served_a_pod = True
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
