"""Checks the six promises through the commands, on the test cluster and a real MinIO."""

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.dont_write_bytecode = True

import peers  # noqa: E402
import readme  # noqa: E402
import seeded  # noqa: E402
from bucket import minio  # noqa: E402
from host import Rig  # noqa: E402
from promises import Broken  # noqa: E402
from run import Job, Report  # noqa: E402

HERE = Path(__file__).resolve().parent


def seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 tests/model", description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, required=True, help="the nodeferry program to check")
    add("--seeds", type=seed_range, nargs="+", help="as in `7 20-43` (default: 0-11, and README)")
    add("--peers", type=seed_range, nargs="+", help="seeds of copies to pods (default: 0)")
    add("--steps", type=int, default=30, help="operations for each seed (default: %(default)s)")
    add("--jobs", type=int, default=7, help="tests that run at once (default: %(default)s)")
    add("--keep-going", action="store_true", help="go on after a broken promise, and count them")
    add("--keep-files", action="store_true", help="leave the drivers' folders and MinIO's")
    add("--verbose", action="store_true", help="print the history of tests that pass too")
    return parser.parse_args()


def run_test(
    options: argparse.Namespace, title: str, play: Callable[[Report], None]
) -> tuple[bool, list[Broken]]:
    report = Report(options.keep_going)
    passed = False
    try:
        play(report)
        passed = not report.broken
    except Broken:
        pass  # The report has it.
    except Exception:
        report.log(traceback.format_exc())
    seconds = time.monotonic() - report.started
    lines = [f"{'ok' if passed else 'FAILED'}  {title}  {seconds:.0f} s"]
    if options.verbose or not passed:
        lines += report.history
    print("\n".join(lines) + "\n", end="", flush=True)
    return passed, report.broken


def run_tests(options: argparse.Namespace, rig: Rig) -> int:
    tests: dict[str, Callable[[Report], None]] = {}
    is_default = not options.seeds and not options.peers
    for seeds in [range(1)] if is_default else options.peers or []:
        for seed in seeds:
            tests[f"--peers {seed}"] = partial(peers.play, rig, seed=seed)
    for seeds in [range(12)] if is_default else options.seeds or []:
        for seed in seeds:
            title = f"--seeds {seed} --steps {options.steps} ({Job.of(seed)})"
            tests[title] = partial(seeded.play, rig, seed=seed, steps=options.steps)
    if is_default:
        tests["the README's job"] = partial(readme.play, rig)

    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(partial(run_test, options), tests, tests.values()))
    counts = Counter(each.promise.value for _, broken in results for each in broken)
    for promise, count in sorted(counts.items()):
        print(f"broken {count} times: {promise}")
    failed = sum(not passed for passed, _ in results)
    print(f"{len(results) - failed} passed, {failed} failed")
    return 1 if failed else 0


def main() -> int:
    options = parse_options()
    if "TESTBED" not in os.environ:
        testbed = str(HERE.parent / "kube-testbed")
        os.execv(testbed, [testbed, "run", sys.executable, str(HERE), *sys.argv[1:]])
    scratch = Path(tempfile.mkdtemp(prefix="model.", dir="/var/tmp"))
    try:
        with minio(scratch / "minio") as port:
            return run_tests(options, Rig(options.binary.resolve(), scratch, port))
    finally:
        if options.keep_files:
            print(f"The files are in {scratch}", file=sys.stderr)
        else:
            shutil.rmtree(scratch)


sys.exit(main())
