"""Copies between pods and the driver."""

import dataclasses
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pods
import workloads
from contest import Contender, Run, contest
from memory import Peaks
from report import Line, against, smaller_than, timing
from rig import Command, Rig

#: Gives the command that copies one place to another.
Tool = Callable[[str, str], Command]
RSYNC_FLAGS = ("-az", "-aW")


def nodeferry(rig: Rig, *arguments: str) -> Tool:
    return lambda source, copy: [rig.nodeferry, *arguments, source, copy]


def rsyncs(rig: Rig) -> dict[str, Tool]:
    return {f"rsync {flags}": partial(pods.rsync, rig, flags) for flags in RSYNC_FLAGS}


def peer_tools(rig: Rig) -> dict[str, Tool]:
    return {"kubectl cp": lambda source, copy: ["kubectl", "cp", source, copy], **rsyncs(rig)}


def whole_copy(rig: Rig, tool: Tool, source: Path, to_pod: bool, keep: bool = True) -> Run:
    """A copy into a new folder.

    Many small files are kept until the row ends, since ext4 is slow to make files just after
    many were deleted. Large ones are not, since they would crowd the page cache.
    """
    copy = rig.fresh()

    def check() -> None:
        rig.check_same(source, copy)
        if not keep:
            shutil.rmtree(copy)

    if to_pod:
        return Run(tool(str(source), pods.on_main(rig, copy)), check)
    return Run(tool(pods.on_main(rig, source), str(copy)), check)


def race(
    rig: Rig, tools: dict[str, Tool], source: Path, to_pod: bool, keep: bool = True
) -> list[Contender]:
    """Times a whole copy by each tool. The first is nodeferry."""
    contenders = [
        Contender(name, partial(whole_copy, rig, tool, source, to_pod, keep))
        for name, tool in tools.items()
    ]
    contenders[0].peaks = rig.peaks
    contest(rig, contenders)
    return contenders


def small(rig: Rig, to_pod: bool) -> Iterator[Line]:
    def copy(tool: Tool) -> Callable[[], Run]:
        return partial(whole_copy, rig, tool, rig.trials, to_pod)

    ours = Contender("nodeferry", copy(nodeferry(rig, "cp")), rig.peaks)
    kubectl, *others = (Contender(name, copy(tool)) for name, tool in peer_tools(rig).items())
    kubectl.named_by_target = True
    contest(rig, [ours, kubectl, *others])
    work = f"{rig.trials_name}, {direction(to_pod)}"
    yield against(work, ours, [kubectl, *others], 2.5)
    yield against("The same, against `kubectl cp` alone", ours, [kubectl], 1)


def checkpoint(rig: Rig, to_pod: bool) -> Iterator[Line]:
    def copy(tool: Tool) -> Callable[[], Run]:
        return partial(whole_copy, rig, tool, rig.checkpoint, to_pod, keep=False)

    ours = Contender("nodeferry", copy(nodeferry(rig, "cp")), rig.peaks)
    by_exec = Contender("--route exec", copy(nodeferry(rig, "sync", "--route", "exec")), rig.peaks)
    peers = [Contender(name, copy(tool)) for name, tool in peer_tools(rig).items()]
    contest(rig, [ours, by_exec, *peers])
    yield against(f"{rig.checkpoint_name}, {direction(to_pod)}", ours, peers, 4 if to_pod else 5)
    yield against("The same with `--route exec`", by_exec, peers, 1)


def direction(to_pod: bool) -> str:
    return "driver to pod" if to_pod else "pod to driver"


small_from_pod = partial(small, to_pod=False)
small_to_pod = partial(small, to_pod=True)
checkpoint_from_pod = partial(checkpoint, to_pod=False)
checkpoint_to_pod = partial(checkpoint, to_pod=True)


def mirrors(rig: Rig, source: Path, seeded: bool) -> list[Contender]:
    """nodeferry, then its peers, each of which keeps a copy of its own up to date.

    If `seeded`, the peers' first copies are made by `cp -a`, which is quicker and, since rsync
    keeps no state, the same to them.
    """

    def mirror(name: str, tool: Tool, peaks: Peaks | None = None) -> Contender:
        copy = rig.copy_of(source) if seeded and not peaks else rig.fresh()
        command = tool(pods.on_main(rig, source), str(copy))
        rig.run(command)
        return Contender(name, lambda: Run(command, partial(rig.check_same, source, copy)), peaks)

    peers = [mirror(name, tool) for name, tool in rsyncs(rig).items()]
    return [mirror("nodeferry", nodeferry(rig, "sync"), rig.peaks), *peers]


#: Gives nodeferry and its peers, each with an up-to-date copy of a folder.
Mirrors = Callable[[Path], list[Contender]]


def small_changes(rig: Rig, work: str, mirror: Mirrors, target: float) -> Iterator[Line]:
    source = rig.copy_of(rig.trials)
    contenders = mirror(source)
    # A run this short is noisy, and costs little to repeat.
    rounds = 3 * rig.options.runs
    contest(rig, contenders, rounds=rounds)
    yield against(f"{work}, unchanged", contenders[0], contenders[1:], target)

    ours, *peers = (dataclasses.replace(each, seconds=[], rested=False) for each in contenders)
    contest(rig, [ours, *peers], partial(workloads.append, source), rounds)
    yield against(f"The same, {-(-rig.trial_count // 5)} logs appended to", ours, peers, target)


def large_changes(rig: Rig, work: str, mirror: Mirrors, target: float) -> Iterator[Line]:
    source = rig.copy_of(rig.checkpoint)

    def rewrite() -> None:
        # rsync would miss a change made in the same second as the last.
        time.sleep(1)
        workloads.finetune(source)

    ours, *peers = mirror(source)
    contest(rig, [ours, *peers], before_round=rewrite)
    yield against(f"{work}, 5% rewritten", ours, peers, target)


def incremental(rig: Rig) -> Iterator[Line]:
    return small_changes(rig, rig.trials_name, partial(mirrors, rig, seeded=False), 1.5)


def rewritten(rig: Rig) -> Iterator[Line]:
    return large_changes(rig, rig.checkpoint_name, partial(mirrors, rig, seeded=True), 1.5)


def fleet(rig: Rig) -> Iterator[Line]:
    count = rig.scaled(32, least=2)
    each = min(15, rig.trial_count // count)
    trials = iter(sorted(rig.trials.iterdir()))
    data = {f"worker-{number}": rig.fresh() for number in range(count)}
    expected = rig.fresh()
    expected.mkdir()
    for folder in data.values():
        folder.mkdir()
        share = [next(trials) for _ in range(each)]
        for copy in (folder, expected):
            rig.run(["cp", "-a", *share, copy])
    names = rig.fresh()
    names.write_text("\n".join(data))

    def gather(command: Callable[[str], Command]) -> Run:
        copy = rig.fresh()
        copy.mkdir()
        return Run(command(str(copy)), partial(rig.check_same, expected, copy))

    def eight_rsyncs(flags: str, copy: str) -> Command:
        return ["xargs", "-a", names, "-P8", "-I{}", *pods.rsync(rig, flags, "{}:/data", copy)]

    sync = partial(nodeferry(rig, "sync", "-l", "group=fleet"), "*:/data")
    ours = Contender("nodeferry", partial(gather, sync), rig.peaks)
    peers = [
        Contender(f"8 rsync {flags}", partial(gather, partial(eight_rsyncs, flags)))
        for flags in RSYNC_FLAGS
    ]
    try:
        pods.start(rig, "fleet", data)
        contest(rig, [ours, *peers])
    finally:
        pods.stop(rig, "fleet")
    yield against(f"{count} pods with {each} trials each", ours, peers, 2.3)


def scaling(rig: Rig) -> Iterator[Line]:
    many = rig.fresh()
    many.mkdir()
    for number in range(10):
        rig.copy_of(rig.trials, many / f"sweep-{number}")

    tool, peaks = nodeferry(rig, "cp"), Peaks()
    base = Contender("1x", partial(whole_copy, rig, tool, rig.trials, False), rig.peaks)
    tenfold = Contender("10x", partial(whole_copy, rig, tool, many, False), peaks)
    contest(rig, [base, tenfold])
    growth = tenfold.median / base.median
    yield Line(
        f"{rig.trial_count * 400:,} small files, pod to driver",
        timing(tenfold),
        f"itself on a tenth {timing(base)}",
        f"{growth:.1f}x as long",
        "≤ 12x",
        growth <= 12,
    )
    yield smaller_than("The same, peak memory of the host", peaks.host, 300)
