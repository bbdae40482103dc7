"""The table of results, in Markdown."""

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from contest import Contender
from memory import Peaks
from options import Options

MB = 1_000_000


@dataclass(frozen=True)
class Line:
    work: str
    ours: str
    peers: str = ""
    ratio: str = ""
    target: str = ""
    #: None where there is no target.
    met: bool | None = None


def duration(seconds: float) -> str:
    if seconds < 0.0009995:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def timing(contender: Contender) -> str:
    runs = f" ({count_runs(len(contender.seconds))})" if contender.rested else ""
    return duration(contender.median) + runs


def count_runs(runs: int) -> str:
    return "1 run" if runs == 1 else f"{runs} runs"


def against(work: str, ours: Contender, peers: list[Contender], target: float | None) -> Line:
    """Compares with the fastest of `peers`. `target` is the least ratio that will do."""
    ranked = sorted(peers, key=lambda peer: peer.median)
    listed = ", ".join(f"{peer.name} {timing(peer)}" for peer in ranked)
    ratio = ranked[0].median / ours.median
    wanted, met = ("", None) if target is None else (f"≥ {target:g}x", ratio >= target)
    return Line(work, timing(ours), listed, f"{ratio:.2f}x", wanted, met)


def quicker_than(work: str, seconds: float, limit: float) -> Line:
    return Line(work, duration(seconds), target=f"< {duration(limit)}", met=seconds < limit)


def smaller_than(work: str, size: int, megabytes: int) -> Line:
    return Line(work, f"{size / MB:.0f} MB", target=f"< {megabytes} MB", met=size < megabytes * MB)


def memory(peaks: Peaks) -> Iterator[Line]:
    if peaks.host:
        yield smaller_than("Peak memory of the host", peaks.host, 150)
    if peaks.agent:
        yield smaller_than("Peak memory of the agent", peaks.agent, 40)


def row(line: Line) -> str:
    met = {None: "", True: "yes", False: "**no**"}[line.met]
    return (
        "| " + " | ".join([line.work, line.ours, line.peers, line.ratio, line.target, met]) + " |"
    )


def table(lines: list[Line], options: Options, seconds: float) -> str:
    text = ["| Work | nodeferry | Peers | Ratio | Target | Met |", "|---|---|---|---|---|---|"]
    text += [*map(row, lines), ""]
    text.append(f"Medians of {count_runs(options.runs)}, except where fewer are noted.")
    text.append(f"Taken in {seconds / 60:.1f} minutes on {machine()}.")
    if options.scale != 1:
        text.append(f"The work was scaled by {options.scale:g}; the targets are for full size.")
    return "\n".join(text)


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores ({model[1] if model else platform.machine()}) and {gib:.0f} GiB"
