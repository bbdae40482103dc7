"""A `nodeferry serve` on loopback, a client for it, and load from wrk."""

import contextlib
import http.client
import json
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rig import BenchError, Rig

HERE = Path(__file__).resolve().parent


class Server:
    """A running server, and an operator's token for it."""

    def __init__(self, rig: Rig, folder: Path, process: subprocess.Popen[str]) -> None:
        self.rig, self.folder, self.proc = rig, folder, Path("/proc", str(process.pid))
        line = process.stdout.readline() if process.stdout else ""
        if not line:
            raise BenchError(f"serve did not start:\n{(folder / 'log').read_text()[-2000:]}")
        self.url: str = json.loads(line)["listening"]
        self.operator = self.token("--role", "operator")

    def token(self, *flags: str) -> str:
        create = ["token", "create", "--state", str(self.folder / "state"), *flags]
        return self.rig.run([self.rig.nodeferry, *create]).strip()

    def ask(self, token: str, method: str, path: str, body: object = b"") -> bytes:
        sent = body if isinstance(body, bytes) else json.dumps(body).encode()
        address = self.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
            connection.request(method, path, sent, {"Authorization": f"Bearer {token}"})
            reply = connection.getresponse()
            text = reply.read()
        if reply.status >= 300:
            raise BenchError(f"{method} {path} got {reply.status}: {text[:2000]!r}")
        return text

    def metric(self, name: str, tenant: str = "") -> float:
        """The sum of its series, over the tenants whose names begin with `tenant`."""
        text = self.ask(self.operator, "GET", "/metrics").decode()
        series = rf'^nodeferry_{name}{{tenant="{tenant}.*}} (\S+)$'
        return sum(map(float, re.findall(series, text, re.MULTILINE)))

    def memory(self, field: str = "VmRSS") -> int:
        lines = (self.proc / "status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))

    def open_files(self) -> int:
        return len(list((self.proc / "fd").iterdir()))


@contextlib.contextmanager
def serving(
    rig: Rig, tenants: Sequence[str], keys: Mapping[str, object] | None = None
) -> Iterator[Server]:
    """`keys` are every tenant's, in place of the grant of local nodes."""
    folder = rig.fresh()
    folder.mkdir()
    defaults = keys or {"grants": {"connect": {"local": True}}}
    terms = {"version": 1, "defaults": defaults, "tenants": {name: {} for name in tenants}}
    (folder / "tenants.yaml").write_text(json.dumps(terms))
    command = [rig.nodeferry, "serve", "--tenants", "tenants.yaml", "--state", "state"]
    command += ["--listen", "127.0.0.1:0"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, env=rig.environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            yield Server(rig, folder, process)
        finally:
            process.terminate()


@dataclass(frozen=True)
class Outcome:
    requests: int
    #: Refused, broken or timed out.
    failed: int
    seconds: float
    p99: float

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


class Load:
    """GETs of one path, with each token in turn. Each connection pauses between two."""

    def __init__(
        self,
        server: Server,
        path: str,
        tokens: Sequence[str],
        connections: int,
        seconds: int,
        pause_ms: int = 0,
    ) -> None:
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout", "600"]
        command += ["--script", str(HERE / "load.lua"), server.url + path]
        environment = server.rig.environment | {"TOKENS": " ".join(tokens), "PAUSE": str(pause_ms)}
        try:
            self._wrk = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
        except FileNotFoundError as error:
            raise BenchError("wrk is not installed") from error

    def wait(self) -> Outcome:
        output = self._wrk.communicate()[0]
        if self._wrk.returncode != 0:
            raise BenchError(f"wrk failed: {output!r}")
        return Outcome(**json.loads(output.splitlines()[-1]))

    def all_answered(self) -> Outcome:
        outcome = self.wait()
        if outcome.failed or not outcome.requests:
            raise BenchError(f"{outcome.failed} of {outcome.requests} requests failed")
        return outcome
