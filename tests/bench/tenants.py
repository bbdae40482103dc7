"""One server with a thousand tenants: its memory, its rate, its fairness, and a soak."""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from misuse import Misuser
from report import MB, Line, duration, smaller_than
from rig import BenchError, Rig
from serving import HERE, Load, Server, serving

COMPONENTS = HERE.parent / "plugins/components"
CLUSTER = "/v1/clusters/c"
#: The provider lists nothing for a job, and commits its deed for this.
LIST = f"{CLUSTER}/nodes?tag=bench=yes"
TAGS = [["bench", "yes"]]
IDLE_JOB = {"from": "*:out", "to": "./out/{node}", "policy": {"plugin": "live"}}
HOGS = {
    "glutton": {"gorge": 200},
    "flooder": {"gorge": 200},
    "rambler": {"throng": [20_000, TAGS]},
}
SOAK_ROUNDS = 10


@dataclass(frozen=True)
class Crowd:
    server: Server
    #: Tokens, as are the others.
    tenants: list[str]
    #: By name.
    hogs: dict[str, str]
    #: Has no cluster yet.
    spare: str


def hogging(server: Server, token: str, seconds: int, pause_ms: int = 160) -> Load:
    """Twice as many connections as a tenant may have calls, at the whole of its `request_rate`."""
    return Load(server, LIST, [token], 32, seconds, pause_ms)


@contextlib.contextmanager
def crowded(rig: Rig) -> Iterator[Crowd]:
    names = [f"tenant-{number}" for number in range(rig.scaled(1000, least=300))]
    component = (COMPONENTS / "rogue-provider.wasm").read_bytes()
    with serving(rig, [*names, *HOGS, "spare"]) as server:

        def token(tenant: str) -> str:
            return server.token("--tenant", tenant, "--role", "write")

        def move_in(tenant: str, deed: object) -> str:
            secret = token(tenant)
            server.ask(secret, "PUT", "/v1/plugins/own", component)
            provider = {"plugin": "uploaded:own", "config": {"do": deed, "when": "bench"}}
            server.ask(secret, "PUT", CLUSTER, {"provider": provider, "sync": {"out": IDLE_JOB}})
            return secret

        with ThreadPoolExecutor(4) as pool:
            tokens = list(pool.map(lambda name: move_in(name, {"throng": [3, TAGS]}), names))
        if len(json.loads(server.ask(tokens[-1], "GET", LIST))) != 3:
            raise BenchError("the provider does not list its nodes")
        hogs = {name: move_in(name, deed) for name, deed in HOGS.items()}
        yield Crowd(server, tokens, hogs, token("spare"))


def tenants(rig: Rig) -> Iterator[Line]:
    with crowded(rig) as crowd:
        yield throughput(crowd, rig.scaled(5, least=1), rig.options.runs)
        work = f"Server: peak memory with {len(crowd.tenants):,} tenants"
        yield smaller_than(work, crowd.server.memory("VmHWM"), 500)
        yield from fairness(crowd, rig.scaled(15, least=2))


def throughput(crowd: Crowd, seconds: int, runs: int) -> Line:
    server, ours, bare = crowd.server, [], []
    calls = server.metric("plugin_calls_total")
    for _ in range(runs):
        ours.append(Load(server, LIST, crowd.tenants, 32, seconds).all_answered())
        bare.append(Load(server, "/healthz", crowd.tenants, 32, seconds).all_answered())
    if server.metric("plugin_calls_total") - calls < sum(run.requests for run in ours):
        raise BenchError("not every request called the provider")
    rate, ceiling = (statistics.median(run.rate for run in each) for each in (ours, bare))
    return Line(
        "Server: requests that each call a provider",
        f"{rate:,.0f} a second",
        f"its own `/healthz` {ceiling:,.0f}",
        f"{rate / ceiling:.2f}x",
        "≥ 5,000",
        rate >= 5000,
    )


def fairness(crowd: Crowd, seconds: int) -> Iterator[Line]:
    server = crowd.server

    def p99() -> float:
        return Load(server, LIST, crowd.tenants[:1], 1, seconds, pause_ms=5).all_answered().p99

    quiet = p99()
    # First, since the others raise the peak by all the memory that their plugins may have.
    with Misuser(server, crowd.spare).at_work():
        noisy = p99()
    work = "Server: 99th percentile while another tenant misuses every route"
    yield Line(
        work, duration(noisy), f"quiet {duration(quiet)}", target="< 10 ms", met=noisy < 0.010
    )
    yield smaller_than("The same: peak memory", server.memory("VmHWM"), 500)

    most = max(3 * quiet, 0.010)
    # Each ends before its tenant has used up the processor time that it has saved.
    for work, name, pause_ms in [
        ("spins and allocates", "glutton", 160),
        ("does so and sends requests without pause", "flooder", 0),
        ("lists 20,000 nodes", "rambler", 160),
    ]:
        before = server.metric("plugin_cpu_seconds_total", name)
        hog = hogging(server, crowd.hogs[name], seconds + 1, pause_ms)
        noisy = p99()
        hog.wait()
        cores = (server.metric("plugin_cpu_seconds_total", name) - before) / (seconds + 1)
        if cores < 0.1:
            raise BenchError(f"the hog used only {cores:.2f} cores")
        yield Line(
            f"Server: 99th percentile while another tenant {work} ({cores:.2f} cores)",
            duration(noisy),
            f"quiet {duration(quiet)}",
            f"{noisy / quiet:.1f}x",
            f"≤ {duration(most)}",
            noisy <= most,
        )


def soak(rig: Rig) -> Iterator[Line]:
    seconds = max(1, round(rig.options.soak * min(1, rig.options.scale) / SOAK_ROUNDS))
    memory, files, requests, lives = [], [], 0, 0
    with crowded(rig) as crowd:
        server = crowd.server
        for _ in range(SOAK_ROUNDS):
            steady = Load(server, LIST, crowd.tenants, 16, seconds, pause_ms=5)
            hog = hogging(server, crowd.hogs["glutton"], seconds)
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                live_a_life(server, crowd.spare)
                lives += 1
                time.sleep(0.5)
            requests += steady.all_answered().requests + hog.wait().requests
            # For the hog's calls to end, and the connections to close.
            time.sleep(1)
            memory.append(server.memory())
            files.append(server.open_files())
            print(f"    {memory[-1] / MB:.0f} MB, {files[-1]} files", file=sys.stderr)
    work = f"{seconds * SOAK_ROUNDS} s, {requests:,} requests and {lives} clusters"
    # The first round is the warm-up. A median of three is proof against a call that was under way.
    early, late = statistics.median(memory[1:4]), statistics.median(memory[-3:])
    shown = f"{early / MB:.0f} MB, then {late / MB:.0f} MB"
    yield Line(f"Soak of {work}: memory", shown, target="≤ 5% more", met=late <= 1.05 * early)
    early, late = statistics.median(files[1:4]), statistics.median(files[-3:])
    yield Line("The same: open files", f"{early}, then {late}", target="no more", met=late <= early)


def live_a_life(server: Server, token: str) -> None:
    """Makes a cluster with a node, a plugin and a job, uses them, and deletes them."""

    def ask(method: str, path: str, body: object = b"") -> bytes:
        return server.ask(token, method, path, body)

    ask("PUT", "/v1/plugins/own", (COMPONENTS / "rogue-policy.wasm").read_bytes())
    types = {"worker": {"count": 1}}
    ask("PUT", CLUSTER, {"provider": {"plugin": "local"}, "node_types": types})
    node = json.loads(ask("POST", f"{CLUSTER}/up"))[0]["nodes"][0]["id"]
    ask("PUT", "/v1/files?path=work/in/data", bytes(range(256)) * 1024)
    ask("POST", f"{CLUSTER}/copies", {"from": "./work/in", "to": f"{node}:in"})
    for policy in ("uploaded:own", "live"):
        job = {"from": "*:out", "to": "./work/out", "policy": {"plugin": policy}}
        ask("PUT", f"{CLUSTER}/jobs/out", job)
    ask("POST", f"{CLUSTER}/nodes/{node}/exec", {"argv": ["cp", "-r", "in", "out"]})
    ask("POST", f"{CLUSTER}/down")
    if ask("GET", "/v1/files?path=work/out/data") != bytes(range(256)) * 1024:
        raise BenchError("the file that came back is not the one that was sent")
    for page in ("/", "/v1/events"):
        ask("GET", page)
    for path in (CLUSTER, "/v1/plugins/own", "/v1/files?path=work&recursive=true"):
        ask("DELETE", path)
    server.ask(server.operator, "GET", "/metrics")
