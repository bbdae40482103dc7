"""Times commands in turn, round after round."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import memory
from rig import Command, Rig, failure


@dataclass(frozen=True)
class Run:
    command: Command
    #: Raises if the command's result is wrong.
    check: Callable[[], object] = lambda: None
    #: Reads the time that the command took by its own clock, if that is to count instead.
    own_seconds: Callable[[], float] | None = None


@dataclass
class Contender:
    name: str
    #: Does the set-up for one run, which is not timed.
    prepare: Callable[[], Run]
    #: Where its peak memory is kept. Only nodeferry has this.
    peaks: memory.Peaks | None = None
    #: Whether a target is stated against this very peer, so that it is repeated even if it is slow.
    named_by_target: bool = False
    seconds: list[float] = field(default_factory=list)
    #: Whether it sat out a round.
    rested: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def contest(
    rig: Rig,
    contenders: list[Contender],
    before_round: Callable[[], None] = lambda: None,
    rounds: int | None = None,
) -> None:
    """Fills in each contender's times."""
    for number in range(rounds or rig.options.runs):
        for each in contenders if number else []:
            each.rested = sum(each.seconds) >= rig.options.enough or outclassed(each, contenders)
        running = [each for each in contenders if not each.rested]
        if not running:
            break
        before_round()
        # Each takes its turn at going first.
        first = number % len(running)
        for contender in running[first:] + running[:first]:
            run = contender.prepare()
            seconds = timed(rig, run.command, contender.peaks, number == 0)
            contender.seconds.append(run.own_seconds() if run.own_seconds else seconds)
            run.check()
    for contender in contenders:
        times = " ".join(f"{seconds:.3f}" for seconds in contender.seconds)
        print(f"    {contender.name}: {times}", file=sys.stderr)


def outclassed(contender: Contender, contenders: list[Contender]) -> bool:
    """Whether it is a peer whose first run took over twice as long as another peer's."""
    if contender.peaks or contender.named_by_target:
        return False
    return contender.seconds[0] > 2 * min(each.seconds[0] for each in contenders if not each.peaks)


def timed(rig: Rig, command: Command, peaks: memory.Peaks | None, follow_agents: bool) -> float:
    # No command pays for writing back what the one before it left in the page cache.
    os.sync()
    with tempfile.TemporaryFile("w+", errors="replace") as log, contextlib.ExitStack() as stack:
        if peaks and follow_agents:
            stack.enter_context(memory.following_agents(rig.namespace, peaks))
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=rig.folder,
            env=rig.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            log.seek(0)
            raise failure(command, log.read())
    if peaks:
        peaks.host = max(peaks.host, usage.ru_maxrss * 1024)
    return seconds
