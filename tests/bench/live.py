"""A job under the `live` policy: how soon a line arrives, what idling costs, how fast a swap is."""

import contextlib
import json
import math
import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import memory
import pods
from links import Link
from report import Line, quicker_than
from rig import BenchError, Command, Rig


class Job:
    """The small files, flowing from the main pod to the driver or the other way."""

    def __init__(self, rig: Rig, to_pod: bool = False, source: Path | None = None) -> None:
        self.rig = rig
        self.to_pod = to_pod
        self.source = source or rig.copy_of(rig.trials)
        self.copy = rig.fresh()
        self.config = rig.fresh().with_suffix(".yaml")
        self.set_policy("live")

    def set_policy(self, plugin: str) -> None:
        places = {"from": pods.on_main(self.rig, self.source), "to": str(self.copy)}
        if self.to_pod:
            places = {"from": str(self.source), "to": pods.on_main(self.rig, self.copy)}
        provider = {"plugin": "kubernetes", "config": {"selector": f"group={pods.MAIN}"}}
        jobs = {"results": {**places, "policy": {"plugin": plugin}}}
        config = {"version": 1, "cluster": "bench", "provider": provider, "sync": jobs}
        self.config.with_suffix(".new").write_text(json.dumps(config))
        self.config.with_suffix(".new").replace(self.config)

    def command(self, *arguments: str) -> Command:
        return [self.rig.nodeferry, "-f", self.config, *arguments]

    @contextlib.contextmanager
    def watching(self, link: Link | None = None) -> Iterator[int]:
        """Yields the id of `nodeferry watch`, once the copy is whole."""
        with watch(self.rig, self.config, link) as host:
            wait_for(self.copy.exists)
            self.rig.run(self.command("flush"))
            yield host
        self.rig.check_same(self.source, self.copy)


@contextlib.contextmanager
def watch(rig: Rig, config: Path, link: Link | None = None) -> Iterator[int]:
    """Runs `nodeferry watch`, and yields its id once its jobs have started."""
    log = rig.fresh()
    command: Command = [rig.nodeferry, "-f", config, "watch", "--json"]
    if link:
        command = link.behind(command)
    with log.open("w") as output:
        process = subprocess.Popen(command, env=rig.environment, stdout=output, stderr=output)
    try:
        wait_for(lambda: '"watching"' in log.read_text())
        yield process.pid
    except BenchError as error:
        raise BenchError(f"{error}\n{log.read_text()[-2000:]}") from error
    finally:
        process.terminate()
        process.wait()


def wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError("a change did not arrive within a minute")
        time.sleep(0.002)


def latency(job: Job, log: Path) -> float:
    """Seconds from writing a line to `log` until the driver's copy has it."""
    with log.open("a") as file:
        file.write('{"step": 800}\n')
        started = time.perf_counter()
    size, copy = log.stat().st_size, job.copy / log.relative_to(job.source)
    wait_for(lambda: copy.stat().st_size == size)
    return time.perf_counter() - started


def cpu_seconds(processes: list[Path]) -> float:
    stats = [(process / "stat").read_text().rpartition(")")[2].split() for process in processes]
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def idle_load(rig: Rig, host: int) -> float:
    """The share of one core that the host and the agent use together."""
    agents = list(memory.agents(rig.namespace))
    if not agents:
        raise BenchError("the job has no agent")
    processes, seconds = [Path("/proc", str(host)), *agents], rig.scaled(20, least=2)
    # The last line's pass, and the look that confirms it, are not idling.
    time.sleep(3)
    before = cpu_seconds(processes)
    time.sleep(seconds)
    return (cpu_seconds(processes) - before) / seconds


def swap(job: Job, plugin: str) -> float:
    job.set_policy(plugin)
    reloaded = json.loads(job.rig.run(job.command("reload", "--json")))
    swapped = next(each for each in reloaded if each["job"])
    if swapped["plugin"] != plugin or swapped["swap_seconds"] is None:
        raise BenchError(f"the job did not swap to {plugin}: {swapped}")
    return float(swapped["swap_seconds"])


def live(rig: Rig) -> Iterator[Line]:
    job = Job(rig)
    logs = sorted(job.source.glob("*/result.json"))
    rng = random.Random(4)
    with job.watching() as host:
        os.sync()
        samples = []
        for _ in range(rig.scaled(100, least=10)):
            # Random gaps keep the lines from falling in step with the policy's debounce.
            time.sleep(rng.uniform(0, 0.2))
            samples.append(latency(job, rng.choice(logs)))
        p95 = sorted(samples)[math.ceil(0.95 * len(samples)) - 1]
        yield quicker_than("`live`: a line reaches the driver (95th percentile)", p95, 0.25)

        load = idle_load(rig, host)
        work = f"`live`: idle on {rig.trials_name}, host and agent"
        yield Line(work, f"{load:.2%} of a core", target="< 1%", met=load < 0.01)

        # The first swap compiles `periodic`.
        swaps = [swap(job, plugin) for plugin in ["periodic", "live"] * (3 * rig.options.runs)][1:]
        yield quicker_than("A swap to a compiled policy", statistics.median(swaps), 0.01)
