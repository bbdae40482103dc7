"""Checkpoints under a job that names no policy: committing a large one, and listing many."""

import json
import os
import pickle
import random
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pods
import uploads
from contest import Contender, Run, contest, timed
from live import wait_for, watch
from report import Line, duration, quicker_than
from rig import BenchError, Command, Rig
from workloads import MIB

GROUP = "ranks"
RANKS = 8
NAME = "step_1"


def write_config(rig: Rig, group: str, job: dict[str, str]) -> Path:
    provider = {"plugin": "kubernetes", "config": {"selector": f"group={group}"}}
    config = {"cluster": "bench", "provider": provider, "sync": {"results": job}}
    path = rig.fresh().with_suffix(".yaml")
    path.write_text(json.dumps(config))
    return path


def check_whole(rig: Rig, place: str | Path, count: int) -> None:
    listed = json.loads(rig.run([rig.nodeferry, "checkpoints", place, "--json"]))
    whole = sum(each["state"] == "whole" for each in listed)
    if whole != count:
        raise BenchError(f"{place} has {whole} whole checkpoints, and should have {count}")


class Sharded:
    """A checkpoint in the layout of PyTorch's DCP, with one shard on each pod."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.data = {f"rank-{rank}": rig.fresh() for rank in range(RANKS)}
        shards = [f"__{rank}_0.distcp" for rank in range(RANKS)]
        #: Each file and the folder of its pod, in the order of a save.
        self.files = list(zip(shards, self.data.values(), strict=True))
        rng = random.Random(5)
        for name, folder in self.files:
            (folder / "out").mkdir(parents=True)
            with (folder / name).open("wb") as file:
                for _ in range(rig.checkpoint_mib):
                    file.write(rng.randbytes(MIB // RANKS))
        (self.data["rank-0"] / ".metadata").write_bytes(pickle.dumps({"storage_data": shards}))
        self.files.append((".metadata", self.data["rank-0"]))

    def save(self) -> None:
        """Renames the files into place, so that a job has no head start on the first shards."""
        for name, folder in self.files:
            (folder / "out" / NAME).mkdir(exist_ok=True)
            # One that is older than its pod would count as left from an earlier attempt.
            (folder / name).touch()
            (folder / name).rename(folder / "out" / NAME / name)

    def check_and_reset(self, copy: Path) -> None:
        for name, folder in self.files:
            (folder / "out" / NAME / name).rename(folder / name)
            self.rig.check_same(folder / name, copy / NAME / name)
        for folder in self.data.values():
            (folder / "out" / NAME).rmdir()
        shutil.rmtree(copy)


def time_commit(rig: Rig, checkpoint: Sharded) -> float:
    copy = rig.fresh()
    config = write_config(rig, GROUP, {"from": "*:/data/out", "to": str(copy)})
    with watch(rig, config):
        rig.run([rig.nodeferry, "-f", config, "flush"])
        os.sync()
        checkpoint.save()
        started = time.perf_counter()
        wait_for(lambda: all((copy / NAME / name).exists() for name, _ in checkpoint.files))
        seconds = time.perf_counter() - started
    check_whole(rig, copy, 1)
    checkpoint.check_and_reset(copy)
    return seconds


def time_sync(rig: Rig, checkpoint: Sharded) -> float:
    copy = rig.fresh()
    checkpoint.save()
    command: Command = [rig.nodeferry, "sync", "-l", f"group={GROUP}", "*:/data/out", copy]
    seconds = timed(rig, command, peaks=None, follow_agents=False)
    checkpoint.check_and_reset(copy)
    return seconds


def commit(rig: Rig) -> Iterator[Line]:
    checkpoint = Sharded(rig)
    commits: list[float] = []
    syncs: list[float] = []
    turns = [(commits, time_commit), (syncs, time_sync)]
    try:
        pods.start(rig, GROUP, checkpoint.data)
        for _ in range(rig.options.runs):
            for times, measure in turns:
                times.append(measure(rig, checkpoint))
            turns.reverse()
    finally:
        pods.stop(rig, GROUP)
    for name, times in (("commit", commits), ("sync", syncs)):
        print(f"    {name}: {' '.join(f'{seconds:.3f}' for seconds in times)}", file=sys.stderr)
    ours = statistics.median(commits)
    plain = statistics.median(syncs)
    limit = 1.1 * plain + 1
    yield Line(
        f"Committing a {rig.checkpoint_name} from {RANKS} pods",
        duration(ours),
        f"`nodeferry sync` {duration(plain)}",
        f"{plain / ours:.2f}x",
        f"≤ {duration(limit)} (10% and 1 s more)",
        ours <= limit,
    )


def listing(rig: Rig) -> Iterator[Line]:
    count = rig.scaled(1000, least=10)
    source = rig.fresh()
    rng = random.Random(6)
    for step in range(1, count + 1):
        folder = source / f"checkpoint_{step:06d}"
        folder.mkdir(parents=True)
        (folder / "weights.bin").write_bytes(rng.randbytes(4096))
        (folder / ".done").touch()
    place = "s3://checkpoints/run"
    job = {"from": pods.on_main(rig, source), "to": str(rig.fresh()), "upload": place}
    config = write_config(rig, pods.MAIN, job)

    def from_new_machine() -> Run:
        """With a home of its own, the command has only the bucket to go by."""
        home = rig.fresh()
        home.mkdir()
        return Run(["env", f"HOME={home}", rig.nodeferry, "checkpoints", place])

    with uploads.minio(rig):
        rig.run(["rclone", "mkdir", "s3:checkpoints"])
        with watch(rig, config):
            rig.run([rig.nodeferry, "-f", config, "flush"])
        ours = Contender("nodeferry", from_new_machine, rig.peaks)
        contest(rig, [ours])
        check_whole(rig, place, count)
    yield quicker_than(f"Listing {count:,} checkpoints in a bucket", ours.median, 1)
