#!/usr/bin/env python3
"""The folders that sync is measured on. Seeded: every run writes the same bytes.

workloads.py trials DIR [N]      N trial folders (500) of 40 small text files each: 20,000 files
workloads.py append DIR          adds a line to the result.json of every fifth trial in DIR
workloads.py checkpoint DIR [M]  four shards of incompressible weights, M MiB in all (1024)
workloads.py finetune DIR        rewrites 5% of each shard in DIR in place, in 1 MiB runs
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

MIB = 1 << 20


def result_line(rng: random.Random, step: int) -> str:
    return json.dumps({"step": step, "loss": rng.random(), "accuracy": rng.random()}) + "\n"


def trials(root: Path, count: int = 500) -> None:
    rng = random.Random(1)
    for trial in range(count):
        folder = root / f"trial_{trial:05d}"
        (folder / "artifacts").mkdir(parents=True)
        (folder / "result.json").write_text("".join(result_line(rng, s) for s in range(800)))
        for name in range(39):
            text = "".join(result_line(rng, s) for s in range(rng.randint(5, 80)))
            (folder / "artifacts" / f"eval_{name:02d}.json").write_text(text)


def append(root: Path) -> None:
    rng = random.Random(2)
    for folder in sorted(root.iterdir())[::5]:
        with (folder / "result.json").open("a") as log:
            log.write(result_line(rng, 800))


def checkpoint(root: Path, mib: int = 1024, seed: int = 3) -> None:
    rng = random.Random(seed)
    root.mkdir(parents=True)
    for shard in range(4):
        with (root / f"model-{shard}.safetensors").open("wb") as file:
            for _ in range(mib // 4):
                file.write(rng.randbytes(MIB))


def finetune(root: Path) -> None:
    for shard in sorted(root.iterdir()):
        size = shard.stat().st_size // MIB
        with shard.open("r+b") as file:
            # Seeded by what is there, so that a second call changes the shard again.
            rng = random.Random(file.read(64))
            for run in [0, *rng.sample(range(1, size), max(size // 20 - 1, 0))]:
                file.seek(run * MIB)
                file.write(rng.randbytes(MIB))


def train_last_layers(root: Path) -> None:
    """Rewrites the last tenth of each shard, which starts at no block's edge."""
    rng = random.Random(9)
    for shard in sorted(root.iterdir()):
        size = shard.stat().st_size
        with shard.open("r+b") as file:
            file.seek(size - size // 10)
            file.write(rng.randbytes(size // 10))


if __name__ == "__main__":
    makers: dict[str, Callable[..., None]] = {
        f.__name__: f for f in (trials, append, checkpoint, finetune)
    }
    if len(sys.argv) < 3 or sys.argv[1] not in makers:
        sys.exit(__doc__)
    makers[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
