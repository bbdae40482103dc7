"""Starts what all seeds share, plays them, and prints the outcome."""

import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import kills
import warm
from bucket import minio
from frameworks import Failure
from host import Rig
from run import Report
from scenario import Scenario, framework_of, is_straight


def play(options, rig, seed):
    """Returns whether the seed passed, and how often each thing happened."""
    report = Report(keep_going=False)
    counts = Counter()
    passed = False
    try:
        with ExitStack() as cleanup:
            scenario = Scenario(rig, seed, report.log, counts, cleanup)
            scenario.start()
            kills.play(scenario, options.kills)
            scenario.finish()
        passed = True
    except Failure as failure:
        report.log(f"FAILURE {failure}")
    except Exception:
        report.log(traceback.format_exc())
    seconds = time.monotonic() - report.started
    job = framework_of(seed).name + ", straight to the bucket" * is_straight(seed)
    title = f"--seeds {seed} --kills {options.kills} ({job})"
    lines = [f"{'ok' if passed else 'FAILED'}  {title}  {seconds:.0f} s"]
    if options.verbose or not passed:
        lines += report.history
    print("\n".join(lines) + "\n", end="", flush=True)
    return passed, counts


def run(options):
    seeds = [seed for each in options.seeds for seed in each]
    scratch = Path(tempfile.mkdtemp(prefix="training.", dir="/var/tmp"))
    try:
        # The server is forked, so it starts before any thread does.
        with warm.server(scratch / "shared"), minio(scratch / "minio") as port:
            rig = Rig(options.binary.resolve(), scratch, port)
            with ThreadPoolExecutor(options.jobs) as pool:
                results = list(pool.map(partial(play, options, rig), seeds))
    finally:
        if options.keep_files:
            print(f"The files are in {scratch}", file=sys.stderr)
        else:
            shutil.rmtree(scratch)
    for what, count in sorted(sum((counts for _, counts in results), Counter()).items()):
        print(f"{count:6}  {what}")
    failed = sum(not passed for passed, _ in results)
    print(f"{len(results) - failed} passed, {failed} failed")
    return 1 if failed else 0
