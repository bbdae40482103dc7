"""Stands between one host and MinIO, so that a run can have an outage of its own."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, server_port: int) -> None:
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.is_down = False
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
            while (data := source.recv(1 << 16)) and not self.is_down:
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
