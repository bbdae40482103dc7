"""A driver that is 60 ms from the cluster and cannot reach its pods, as a laptop is."""

import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import links
import live
import pods
import weights
import workloads
from contest import Contender, Run, contest
from copies import Tool, direction, nodeferry, peer_tools, race, whole_copy
from links import Link
from report import Line, against, duration, timing
from rig import Command, Rig
from workloads import MIB


def behind(link: Link, tool: Tool) -> Tool:
    return lambda source, copy: link.behind(tool(source, copy))


def tools(rig: Rig, link: Link, *peers: str) -> dict[str, Tool]:
    """nodeferry, then the named peers."""
    chosen = {"nodeferry": nodeferry(rig, "cp")} | {name: peer_tools(rig)[name] for name in peers}
    return {name: behind(link, tool) for name, tool in chosen.items()}


def checkpoint(rig: Rig, to_pod: bool) -> Iterator[Line]:
    with links.far() as link:
        # `rsync -az` has nothing to gain on these shards, and takes as long again.
        rivals = tools(rig, link, "kubectl cp", "rsync -aW")
        ours, *peers = race(rig, rivals, rig.checkpoint, to_pod, keep=False)
    yield against(f"Far: {rig.checkpoint_name}, {direction(to_pod)}", ours, peers, 2)


def small(rig: Rig, to_pod: bool) -> Iterator[Line]:
    with links.far() as link:
        ours, *peers = race(rig, tools(rig, link, "kubectl cp", "rsync -az"), rig.trials, to_pod)
    yield against(f"Far: {rig.trials_name}, {direction(to_pod)}", ours, peers, 1.8)


checkpoint_from_pod = partial(checkpoint, to_pod=False)
checkpoint_to_pod = partial(checkpoint, to_pod=True)
small_from_pod = partial(small, to_pod=False)
small_to_pod = partial(small, to_pod=True)


def one_file(rig: Rig) -> Iterator[Line]:
    file = rig.fresh()
    file.write_bytes(random.Random(7).randbytes(4096))

    def rsync(source: str, copy: str) -> Command:
        return ["rsync", "-az", "--blocking-io", "-e", rig.folder / "rsh", source, copy]

    with links.far() as link:
        rivals = tools(rig, link, "kubectl cp") | {"rsync -az": behind(link, rsync)}
        for to_pod in (False, True):
            ours, *peers = race(rig, rivals, file, to_pod)
            yield against(f"Far: one small file, {direction(to_pod)}", ours, peers, 1)


def exec_true(rig: Rig) -> Iterator[Line]:
    with links.far() as link:

        def run(program: str) -> Run:
            return Run(link.behind([program, "exec", pods.MAIN, "--", "true"]))

        ours = Contender("nodeferry", partial(run, rig.nodeferry), rig.peaks)
        kubectl = Contender("kubectl exec", partial(run, "kubectl"))
        contest(rig, [ours, kubectl], rounds=3 * rig.options.runs)
    yield against("Far: `exec POD -- true`", ours, [kubectl], 1)


def edit_latency(job: live.Job, file: Path) -> float:
    """Seconds from changing a file's first byte until the copy has the change."""
    text = file.read_bytes()
    text = bytes([text[0] ^ 1]) + text[1:]
    file.write_bytes(text)
    started = time.perf_counter()
    copy = job.copy / file.relative_to(job.source)
    live.wait_for(lambda: copy.read_bytes() == text)
    return time.perf_counter() - started


def rsync_of_a_change(rig: Rig, link: Link, job: live.Job, to_pod: bool) -> Contender:
    """One pass of the loop that a user would otherwise run."""
    source, copy = job.source, job.copy
    ends = (str(source), pods.on_main(rig, copy))
    ends = ends if to_pod else (pods.on_main(rig, source), str(copy))
    run = Run(link.behind(pods.rsync(rig, "-az", *ends)), partial(rig.check_same, source, copy))
    with next(source.glob("*/result.json")).open("a") as log:
        log.write('{"step": 801}\n')
    peer = Contender("one `rsync -az`", lambda: run)
    contest(rig, [peer], rounds=1)
    return peer


def changes(rig: Rig) -> Iterator[Line]:
    cases = [
        ("a line reaches the driver", False, "*/result.json", live.latency, 0.15),
        ("an edit reaches the pod", True, "*/artifacts/eval_00.json", edit_latency, 0.18),
    ]
    rng = random.Random(8)
    with links.far(megabits=200) as link:
        for work, to_pod, pattern, latency, limit in cases:
            job = live.Job(rig, to_pod)
            files = sorted(job.source.glob(pattern))
            samples = []
            with job.watching(link):
                os.sync()
                for _ in range(rig.scaled(20, least=5)):
                    # Long enough for the last pass to end, and out of step with any debounce.
                    time.sleep(rng.uniform(0.3, 0.6))
                    samples.append(latency(job, rng.choice(files)))
            peer = rsync_of_a_change(rig, link, job, to_pod)
            median = statistics.median(samples)
            p95 = sorted(samples)[math.ceil(0.95 * len(samples)) - 1]
            yield Line(
                f"Far, at 200 Mbit/s: {work}",
                f"{duration(median)} (95th percentile {duration(p95)})",
                f"{peer.name} {timing(peer)}",
                f"{peer.median / median:.2f}x",
                f"≤ {duration(limit)}",
                median <= limit,
            )


def metered(link: Link, prepare: Callable[[], Run], record: list[links.Traffic]) -> Run:
    return link.metered(prepare(), record)


def traffic_line(ours: list[links.Traffic], peer: str, theirs: list[links.Traffic]) -> Line:
    mine, other = (statistics.median(each.total for each in runs) for runs in (ours, theirs))
    shown = f"{mine / MIB:.1f} MiB", f"{peer} {other / MIB:.1f} MiB", f"{other / mine:.2f}x"
    return Line("The same, bytes over the driver's link", *shown)


def real_weights(rig: Rig) -> Iterator[Line]:
    source = rig.fresh()
    source.mkdir()
    weights.write(source / "model.safetensors", rig.options.scale)
    size = (source / "model.safetensors").stat().st_size
    with links.far(megabits=200) as link:
        traffic: dict[str, list[links.Traffic]] = {"nodeferry": [], "rsync -az": []}

        def contender(name: str, tool: Tool) -> Contender:
            copy = partial(whole_copy, rig, tool, source, to_pod=False, keep=False)
            return Contender(name, partial(metered, link, copy, traffic[name]))

        ours = contender("nodeferry", nodeferry(rig, "cp"))
        ours.peaks = rig.peaks
        rsync = contender("rsync -az", partial(pods.rsync, rig, "-az"))
        contest(rig, [ours, rsync])
    work = f"Far, at 200 Mbit/s: {size / MIB:.0f} MiB of bf16 weights, pod to driver"
    yield against(work, ours, [rsync], 1.1)
    yield traffic_line(traffic[ours.name], rsync.name, traffic[rsync.name])


class Steps:
    """A folder on the pod with `step-1`, and a `step-2` that can be taken out and put back."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.out = rig.fresh()
        self.out.mkdir()
        self.place = pods.on_main(rig, self.out)
        for shard in rig.copy_of(rig.checkpoint, self.out / "step-1").iterdir():
            # rsync would take two shards of one size and one second for the same.
            os.utime(shard, (time.time() - 3600,) * 2)
        workloads.train_last_layers(rig.copy_of(rig.checkpoint, self.out / "step-2"))

    def by_nodeferry(self) -> Run:
        """The first sync is not timed, so it need not cross the link."""
        copy, aside = self.rig.fresh(), self.rig.fresh()
        command = nodeferry(self.rig, "sync")(self.place, str(copy))
        (self.out / "step-2").rename(aside)
        self.rig.run(command)
        aside.rename(self.out / "step-2")
        return Run(command, partial(self.rig.check_and_remove, self.out, copy))

    def by_rsync(self, flags: str, folder: str = "") -> Run:
        copy = self.rig.fresh()
        copy.mkdir()
        self.rig.copy_of(self.out / "step-1", copy / "step-1")
        command = pods.rsync(self.rig, flags, self.place + folder, f"{copy}{folder}")
        return Run(command, partial(self.rig.check_and_remove, self.out, copy))


def frozen(rig: Rig) -> Iterator[Line]:
    steps = Steps(rig)
    runs: dict[str, Callable[[], Run]] = {
        "nodeferry": steps.by_nodeferry,
        "rsync -az --fuzzy": partial(steps.by_rsync, "-az --fuzzy"),
        "rsync --copy-dest": partial(steps.by_rsync, "-az --copy-dest=../step-1", "/step-2"),
    }
    traffic: dict[str, list[links.Traffic]] = {name: [] for name in runs}
    with links.far() as link:
        ours, fuzzy, told = (
            Contender(name, partial(metered, link, run, traffic[name]))
            for name, run in runs.items()
        )
        ours.peaks = rig.peaks
        contest(rig, [ours, fuzzy, told])
    work = f"Far: {rig.checkpoint_name} with 90% frozen layers, in a new folder"
    yield against(work, ours, [fuzzy], 6)
    yield against("The same, against an rsync that is told both folders", ours, [told], None)
    yield traffic_line(traffic[ours.name], told.name, traffic[told.name])
