"""Finds the agents among the machine's processes, and follows their peak memory."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

#: Set to the namespace in the benchmark's pods, to tell its agents from any others.
MARK = "BENCH_NAMESPACE"


@dataclass
class Peaks:
    """In bytes. Zero is not measured."""

    host: int = 0
    agent: int = 0


def agents(namespace: str) -> Iterator[Path]:
    """Yields their folders in /proc."""
    mark = f"{MARK}={namespace}\0".encode()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if "nodeferry-agent" in os.readlink(f"/proc/{pid}/exe"):
                process = Path("/proc", pid)
                if mark in (process / "environ").read_bytes():
                    yield process


def high_water_mark(process: Path) -> int:
    with contextlib.suppress(OSError):
        for line in (process / "status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0


@contextlib.contextmanager
def following_agents(namespace: str, peaks: Peaks) -> Iterator[None]:
    """An agent is not our child, so its high-water mark can be read only while it lives."""
    done = threading.Event()

    def follow() -> None:
        while not done.wait(0.025):
            peaks.agent = max([peaks.agent, *map(high_water_mark, agents(namespace))])

    follower = threading.Thread(target=follow)
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()
