"""Slow links: a far one for the driver, and narrow ones for the driver and for pods."""

import contextlib
import hashlib
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from contest import Run
from rig import CACHE, BenchError, Command, Rig

SOURCE = Path(__file__).resolve().parent.parent / "far-link.rs"
#: The test cluster's node. The API server listens here, and pods can reach it.
NODE = "10.213.0.1"
TEST_NETWORKS = "10.212.0.0/14"
#: Holds the address of a driver behind far-link.
FAR_NETWORKS = "10.216.0.0/16"
ROUND_TRIP_MS = 60


@dataclass(frozen=True)
class Traffic:
    """The bytes of the packets that the driver sent and received."""

    sent: int
    received: int

    @property
    def total(self) -> int:
        return self.sent + self.received


@dataclass(frozen=True)
class Link:
    #: A process in the network namespace at the driver's end.
    pid: int
    #: Reads all traffic since the link came up.
    traffic: Callable[[], Traffic]

    def behind(self, command: Command) -> Command:
        return inside(self.pid, command)

    def metered(self, run: Run, record: list[Traffic]) -> Run:
        """Puts a run behind the link, and adds its traffic to `record` when it is checked."""
        before = self.traffic()

        def check() -> None:
            after = self.traffic()
            record.append(Traffic(after.sent - before.sent, after.received - before.received))
            run.check()

        return Run(self.behind(run.command), check)


def inside(pid: int, command: Command) -> Command:
    """nsenter becomes the command, so the process's id and peak memory are the command's."""
    return ["nsenter", "--net", "--target", str(pid), "--", *command]


def far_link_program() -> Path:
    """Compiles tests/far-link.rs, unless this version of it is in the cache."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    program = CACHE / f"far-link-{digest}"
    if not program.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = CACHE / f"far-link-{os.getpid()}.new"
        subprocess.run(["rustc", "-O", "--edition", "2024", "-o", unfinished, SOURCE], check=True)
        unfinished.replace(program)
    return program


@contextlib.contextmanager
def far(megabits: int = 1000, reachable: str = NODE) -> Iterator[Link]:
    """A link with a delay, across which only one address answers."""
    command: Command = [far_link_program(), str(ROUND_TRIP_MS), str(megabits), reachable]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as process:

        def traffic() -> Traffic:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"\n")
            counts = process.stdout.readline().split()
            if not counts:
                raise BenchError("far-link has ended")
            return Traffic(*map(int, counts))

        traffic()
        yield Link(process.pid, traffic)


@contextlib.contextmanager
def limited(rig: Rig, tc: Command, device: str, megabits: int) -> Iterator[None]:
    """Limits what a device sends. `tc` runs that program in the device's namespace."""
    bucket = ["tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "50ms"]
    rig.run([*tc, "qdisc", "replace", "dev", device, "root", *bucket])
    try:
        yield
    finally:
        rig.run([*tc, "qdisc", "delete", "dev", device, "root"])


@contextlib.contextmanager
def both_ends_limited(rig: Rig, pid: int, megabits: int) -> Iterator[Link]:
    """Limits each direction of the veth pair that is `eth0` to the process `pid`."""
    [inner] = json.loads(rig.run(inside(pid, ["ip", "-json", "link", "show", "eth0"])))
    ends = [(inside(pid, ["tc"]), "eth0"), (["tc"], socket.if_indextoname(inner["link_index"]))]

    def sent_by(tc: Command, device: str) -> int:
        shown = rig.run([*tc, "-json", "-statistics", "qdisc", "show", "dev", device, "root"])
        return int(json.loads(shown)[0]["bytes"])

    with limited(rig, *ends[0], megabits), limited(rig, *ends[1], megabits):
        yield Link(pid, lambda: Traffic(sent_by(*ends[0]), sent_by(*ends[1])))


@contextlib.contextmanager
def narrow_driver(rig: Rig, megabits: int) -> Iterator[Link]:
    """A link with no delay, across which all of the test cluster answers, pods included."""
    holder = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            raise BenchError("cannot make a network namespace for the driver")
        pid = process.pid
        device, network = f"driver{pid}", f"10.217.{pid % 256}"
        rig.run(f"ip link add {device} type veth peer name eth0 netns {pid}".split())
        try:
            rig.run(f"ip address add {network}.1/30 dev {device}".split())
            rig.run(f"ip link set {device} up".split())
            for words in (
                f"address add {network}.2/30 dev eth0",
                "link set lo up",
                "link set eth0 up",
                f"route add {TEST_NETWORKS} via {network}.1",
            ):
                rig.run(inside(pid, ["ip", *words.split()]))
            with both_ends_limited(rig, pid, megabits) as link:
                yield link
        finally:
            rig.run(["ip", "link", "delete", device])


@contextlib.contextmanager
def narrow_pods(rig: Rig, names: Iterable[str], megabits: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(both_ends_limited(rig, sandbox(rig, name), megabits))
        yield


def sandbox(rig: Rig, pod: str) -> int:
    """The id of the process that holds a pod's network namespace for as long as the pod lives."""
    network = rig.run(["kubectl", "exec", pod, "--", "readlink", "/proc/self/ns/net"]).strip()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            shares_it = os.readlink(process / "ns/net") == network
            if shares_it and (process / "comm").read_text() == "sleep\n":
                return int(process.name)
    raise BenchError(f"cannot find the network namespace of {pod}")
