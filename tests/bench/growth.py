"""What a job costs the host as its logs, its nodes and its files grow."""

import json
import random
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import live
import memory
import workloads
from copies import direction
from report import Line, duration, smaller_than
from rig import BenchError, Command, Rig
from workloads import MIB

#: Each node has this many files before the flush that is measured.
EARLIER_FILES = 10


def bytes_read(pid: int) -> int:
    """By all of its threads, whether from the disk or the page cache."""
    counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counters["rchar"])


def long_log(rig: Rig) -> Iterator[Line]:
    for to_pod in (False, True):
        yield appended(rig, to_pod)


def appended(rig: Rig, to_pod: bool) -> Line:
    mib = rig.scaled(128, least=8)
    source = rig.fresh()
    source.mkdir()
    rng = random.Random(13)
    with (source / "train.log").open("w") as log:
        while log.tell() < mib * MIB:
            log.write("".join(workloads.result_line(rng, step) for step in range(1000)))
    job = live.Job(rig, to_pod, source)
    with job.watching() as host:
        # A file that changed within a second of being read is looked at again. The first copy's
        # second look is not counted, and each line's is.
        time.sleep(3)
        before = bytes_read(host)
        for _ in range(5):
            live.latency(job, source / "train.log")
            time.sleep(2)
        read = (bytes_read(host) - before) / MIB
    work = f"Five lines appended to a {mib} MiB log, {direction(to_pod)}: bytes that the host reads"
    return Line(work, f"{read:,.1f} MiB", target="< 10 MiB", met=read < 10)


def host_seconds(rig: Rig, host: int, command: Command) -> float:
    """The processor time that a command takes, together with the watch that it asks."""

    def used() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return live.cpu_seconds([Path("/proc", str(host))]) + children.ru_utime + children.ru_stime

    before = used()
    rig.run(command)
    return used() - before


def flush_seconds(rig: Rig, count: int) -> float:
    """The median processor time of a flush that brings one new file from each of `count` nodes."""
    copy, expected = rig.fresh(), rig.fresh()
    job = {"from": "*:out", "to": str(copy)}
    config = {
        "cluster": f"bench-{count}",
        "provider": {"plugin": "local"},
        "node_types": {"worker": {"count": count}},
        # Only a flush starts a pass, so all of the work is counted.
        "sync": {"results": job | {"policy": {"plugin": "periodic", "config": {"every": 3600}}}},
    }
    path = rig.fresh().with_suffix(".yaml")
    path.write_text(json.dumps(config))
    nodeferry: Command = [rig.nodeferry, "-f", path]

    def write(names: list[str]) -> None:
        """Each node writes its rank to these files, in a folder of its own name."""
        script = 'r=$NODEFERRY_RANK; mkdir -p out/$r && for n; do echo $r >"out/$r/$n"; done'
        rig.run([*nodeferry, "exec", "--all", "--", "sh", "-c", script, "sh", *names])
        for rank in range(count):
            (expected / str(rank)).mkdir(parents=True, exist_ok=True)
            for name in names:
                (expected / str(rank) / name).write_text(f"{rank}\n")
        # Else the next flush would compare these files by hash.
        time.sleep(1.1)

    seconds: list[float] = []
    try:
        rig.run([*nodeferry, "up"])
        write([f"earlier-{number}" for number in range(EARLIER_FILES)])
        with live.watch(rig, path) as host:
            rig.run([*nodeferry, "flush"])
            while len(seconds) < rig.options.runs and sum(seconds) < rig.options.enough:
                write([f"new-{len(seconds)}"])
                seconds.append(host_seconds(rig, host, [*nodeferry, "flush"]))
                rig.check_same(expected, copy)
    finally:
        # With no job, `down` has nothing to flush.
        path.write_text(json.dumps(config | {"sync": {}}))
        rig.run([*nodeferry, "down", "--force", "--yes"])
    print(f"    {count} nodes: {' '.join(f'{each:.3f}' for each in seconds)}", file=sys.stderr)
    return statistics.median(seconds)


def many_nodes(rig: Rig) -> Iterator[Line]:
    few, many = rig.scaled(300, least=6), rig.scaled(1000, least=20)
    base = flush_seconds(rig, few)
    grown = flush_seconds(rig, many)
    yield Line(
        f"A flush of one new file on each of {many:,} nodes: processor time",
        duration(grown),
        f"itself on {few} nodes {duration(base)}",
        f"{grown / base:.1f}x as much",
        "≤ 4x",
        grown <= 4 * base,
    )


def many_files(rig: Rig) -> Iterator[Line]:
    folders = rig.scaled(1000, least=2)
    source = rig.fresh()
    for number in range(folders):
        folder = source / f"trial_{number:05d}"
        folder.mkdir(parents=True)
        for name in range(1000):
            # Most are empty, since a disk can take many minutes to free a million blocks.
            text = b"" if name % 100 else b'{"trial": %d, "eval": %d}\n' % (number, name)
            (folder / f"eval_{name:04d}.json").write_bytes(text)
    job = live.Job(rig, source=source)
    with job.watching() as host:
        # The peak covers the first pass, a flush, and one change after them.
        live.latency(job, source / "trial_00000/eval_0000.json")
        peak = memory.high_water_mark(Path("/proc", str(host)))
        agent = max(map(memory.high_water_mark, memory.agents(rig.namespace)), default=0)
    if not (peak and agent):
        raise BenchError("the watch or its agent ended early")
    yield smaller_than(f"{folders * 1000:,} files under `watch`: peak memory", peak, 400)
    yield smaller_than("The same, the agent's", agent, 40)
