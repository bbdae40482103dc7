"""One tenant that misuses every kind of route at once, with seeded choices."""

import contextlib
import random
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from rig import BenchError
from serving import HERE, Server

PROVIDERS = HERE.parents[1] / "providers"
TWICE = b'{"allOf":[{"properties":{"a":{"$ref":"#"}}},{"properties":{"a":{"$ref":"#"}}}]}'


class Misuser:
    def __init__(self, server: Server, token: str) -> None:
        self.server, self.token = server, token
        self.is_over = threading.Event()
        schema = (PROVIDERS / "node/kuberay/src/schema.json").read_bytes()
        component = (PROVIDERS / "components/kuberay.wasm").read_bytes()
        deep = component.replace(schema, TWICE.ljust(len(schema)))
        server.ask(token, "PUT", "/v1/plugins/deep", deep)
        server.ask(token, "PUT", "/v1/files?path=big", bytes(100 << 20))

    def attempt(self, method: str, path: str, body: object = b"", token: str = "") -> None:
        with contextlib.suppress(BenchError, OSError):
            self.server.ask(token or self.token, method, path, body)

    def dawdle(self, count: int, start: str, rest: str, choices: random.Random) -> None:
        """Begins that many requests, reads a little of any reply, and leaves them for a while."""
        host, port = self.server.url.removeprefix("http://").split(":")
        text = f"{start} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {self.token}\r\n{rest}"
        with contextlib.ExitStack() as streams:
            for _ in range(count):
                stream = streams.enter_context(socket.create_connection((host, int(port)), 5))
                with contextlib.suppress(OSError):
                    stream.sendall(text.encode())
                    stream.settimeout(0.001)
                    stream.recv(choices.randrange(1, 1 << 20))
            self.is_over.wait(choices.uniform(0.5, 2))

    def reads_slowly(self, choices: random.Random) -> None:
        self.dawdle(12, "GET /v1/files?path=big", "\r\n", choices)

    def sends_half_a_head(self, choices: random.Random) -> None:
        self.dawdle(200, "GET /v1/whoami", "x: " + "x" * 60_000, choices)

    def sends_half_a_body(self, choices: random.Random) -> None:
        rest = f"content-length: {1 << 20}\r\n\r\n" + " " * choices.randrange(1 << 19)
        self.dawdle(40, "PUT /v1/clusters/c", rest, choices)

    def sends_costly_configs(self, choices: random.Random) -> None:
        deep: object = 1
        for _ in range(choices.randrange(55)):
            deep = {"a": deep}
        for config in (deep, [0] * choices.randrange(15_000)):
            provider = {"plugin": "uploaded:deep", "config": config}
            self.attempt("PUT", "/v1/clusters/c", {"provider": provider})

    def uploads_and_deletes(self, _: random.Random) -> None:
        component = (PROVIDERS / "components/periodic.wasm").read_bytes()
        self.attempt("PUT", "/v1/plugins/passing", component)
        self.attempt("DELETE", "/v1/plugins/passing")

    def is_denied(self, choices: random.Random) -> None:
        self.attempt("GET", "/v1/tenants")
        self.attempt("GET", "/v1/whoami", token=f"nft_{choices.random()}")

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        def repeat(seed: int, deed: Callable[[random.Random], None]) -> None:
            choices = random.Random(seed)
            while not self.is_over.wait(0.02):
                deed(choices)

        deeds: list[Callable[[random.Random], None]] = [self.reads_slowly, self.is_denied]
        deeds += [self.sends_half_a_head, self.sends_half_a_body]
        deeds += [self.sends_costly_configs, self.uploads_and_deletes]
        with ThreadPoolExecutor(len(deeds)) as pool:
            ends = pool.map(repeat, range(len(deeds)), deeds)
            try:
                yield
            finally:
                self.is_over.set()
            list(ends)
