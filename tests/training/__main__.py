"""Trains with real frameworks while pods and the host are killed, and loads every checkpoint."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
VARIABLES = {
    "PYTHONDONTWRITEBYTECODE": "1",
    # A process that has started OpenMP's threads cannot be forked.
    "OMP_NUM_THREADS": "1",
    # OpenMP would register each fork in the machine's /dev/shm, by an id that pods use twice.
    "KMP_INIT_AT_FORK": "FALSE",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_options():
    parser = argparse.ArgumentParser(prog="python3 tests/training", description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, required=True, help="the nodeferry program to check")
    add("--seeds", type=seed_range, nargs="+", default=[range(3)], help="as in `7 20-43` (0-2)")
    add("--kills", type=int, default=9, help="kills for each seed (default: %(default)s)")
    add("--jobs", type=int, default=3, help="seeds that run at once (default: %(default)s)")
    add("--keep-files", action="store_true", help="leave the drivers' folders and MinIO's")
    add("--verbose", action="store_true", help="print the history of seeds that pass too")
    return parser.parse_args()


def restart_in_environment():
    """Runs this program again, with the frameworks and in the test cluster's network."""
    installed = subprocess.run([HERE / "install"], check=True, stdout=subprocess.PIPE, text=True)
    command = [f"{installed.stdout.strip()}/bin/python", str(HERE), *sys.argv[1:]]
    if "TESTBED" not in os.environ:
        command = [str(HERE.parent / "kube-testbed"), "run", *command]
    os.execve(command[0], command, os.environ | VARIABLES | {"TRAINING_ENVIRONMENT": "1"})


def main():
    options = parse_options()
    if "TRAINING_ENVIRONMENT" not in os.environ:
        restart_in_environment()
    sys.path += [str(HERE.parent / "model"), str(HERE.parent / "python")]
    import suite

    return suite.run(options)


sys.exit(main())
